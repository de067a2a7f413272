//! The fill pattern that detects writes after free.

/// Repeated, it is neither a valid pointer nor a likely integer.
const POISON: u8 = 0xdf;

/// # Safety
/// The `bytes` bytes at `start` are mapped pool memory outside any live block.
pub unsafe fn fill(start: *mut u8, bytes: usize) {
    // SAFETY: the range is writable, and no live block overlaps it.
    unsafe { start.write_bytes(POISON, bytes) }
}

/// # Safety
/// `block` has `size` readable bytes, and no other thread writes to them.
pub unsafe fn is_intact(block: *const u8, size: usize) -> bool {
    // SAFETY: `block` has `size` readable bytes, and no concurrent writer.
    unsafe { core::slice::from_raw_parts(block, size) }.iter().all(|&byte| byte == POISON)
}
