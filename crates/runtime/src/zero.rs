//! Zeroes small blocks without a function call.

#[cfg(target_arch = "aarch64")]
use core::arch::aarch64::uint8x16_t as Vector;
#[cfg(target_arch = "x86_64")]
use core::arch::x86_64::__m128i as Vector;

use tinymemmgr_pool::{Block, UNIT_SIZE, zero_pages};

const VECTOR_SIZE: usize = size_of::<Vector>();

/// Beyond this size, `memset` is faster than [`fill`].
const MAX_INLINE_SIZE: usize = 1024;

/// Zeroes a block of any class, by [`fill`], `memset` or [`zero_pages`].
///
/// # Safety
/// `block` has `size` writable bytes, `size > 0`, and it is 16-byte-aligned if `size % 16 == 0`.
#[inline(always)]
pub(crate) unsafe fn zero_block(block: Block, size: usize) {
    let is_inline = size <= MAX_INLINE_SIZE && size.is_multiple_of(VECTOR_SIZE);
    // SAFETY: `block` has `size` writable bytes, and is 16-byte-aligned in the first and last cases.
    unsafe {
        match size {
            _ if is_inline => fill(block, size),
            ..=UNIT_SIZE => block.write_bytes(0, size),
            _ => zero_pages(block.as_ptr(), size),
        }
    }
}

/// # Safety
/// `block` is 16-byte-aligned and has `size` writable bytes, a non-zero multiple of 16.
#[inline(always)]
pub unsafe fn fill(block: Block, size: usize) {
    // SAFETY: every offset below is a multiple of 16 that is at most `last`. The store is volatile
    // so that the loop does not become a call to `memset`.
    let store =
        |offset| unsafe { block.add(offset).cast::<Vector>().write_volatile(core::mem::zeroed()) };
    let last = size - VECTOR_SIZE;
    if size <= 4 * VECTOR_SIZE {
        // For sizes below 64, some of the four offsets coincide.
        let second = (size / 2) & VECTOR_SIZE | (size / 4) & VECTOR_SIZE;
        [0, second, last - second, last].into_iter().for_each(store);
    } else if size <= 8 * VECTOR_SIZE {
        (0..4).for_each(|index| store(index * VECTOR_SIZE));
        (0..4).for_each(|index| store(last - index * VECTOR_SIZE));
    } else {
        let mut offset = 0;
        while offset + 8 * VECTOR_SIZE <= last {
            (0..8).for_each(|index| store(offset + index * VECTOR_SIZE));
            offset += 8 * VECTOR_SIZE;
        }
        (0..8).for_each(|index| store(last - index * VECTOR_SIZE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fill_zeroes_only_the_block() {
        for vector_count in 1..=64 {
            let mut memory = [u128::MAX; 66];
            // SAFETY: the block lies within `memory`.
            unsafe {
                fill(core::ptr::NonNull::from(&mut memory[1..]).cast(), vector_count * VECTOR_SIZE)
            };
            for (index, &vector) in memory.iter().enumerate() {
                assert_eq!(vector, if (1..=vector_count).contains(&index) { 0 } else { u128::MAX });
            }
        }
    }
}
