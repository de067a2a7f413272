//! The `malloc` API as a program sees it, and the library's ownership probe.

use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;

use anyhow::{Context, Result, ensure};

pub type Pointer = *mut c_void;

#[derive(Clone, Copy)]
pub struct Heap {
    /// `None` in a run without the library.
    owns: Option<extern "C" fn(Pointer) -> c_int>,
}

impl Heap {
    pub fn find(has_library: bool) -> Result<Self> {
        // SAFETY: the library exports the probe as `int (const void *)`, which is `owns`'s type.
        let probe = || unsafe { load_function(libc::RTLD_DEFAULT, c"tinymemmgr_injected_owns") };
        let owns = has_library.then(probe).transpose();
        Ok(Self { owns: owns.ok().context("the pool is not in the process")? })
    }

    pub fn has_pool(self) -> bool {
        self.owns.is_some()
    }

    /// Fails unless `is_pooled` says whether the pool owns `block`, which `source` returned.
    pub fn check_owner(self, is_pooled: bool, block: Pointer, source: &str) -> Result<Pointer> {
        ensure!(!block.is_null(), "{source} returned null");
        let owner = if is_pooled { "is not" } else { "is" };
        let is_right = self.owns.is_none_or(|owns| (owns(block) != 0) == is_pooled);
        ensure!(is_right, "a block from {source} {owner} the pool's");
        Ok(black_box(block))
    }

    pub fn malloc_pooled(self, size: usize) -> Result<Pointer> {
        self.check_owner(true, malloc(size), "malloc")
    }
}

/// A block in which every byte is the same, until it is freed.
pub struct FilledBlock {
    pub start: Pointer,
    size: usize,
    byte: u8,
}

// SAFETY: any thread may use and free a block.
unsafe impl Send for FilledBlock {}

impl FilledBlock {
    pub fn new(size: usize, byte: u8) -> Result<Self> {
        // SAFETY: `malloc` returns null or a new block of `size` bytes.
        unsafe { Self::adopt(malloc(size), size, byte) }
    }

    /// # Safety
    /// `start` is null, or a block of at least `size` bytes that nothing else uses and `free` accepts.
    pub unsafe fn adopt(start: Pointer, size: usize, byte: u8) -> Result<Self> {
        ensure!(!start.is_null(), "allocating {size} bytes returned null");
        // SAFETY: `start` is a non-null, exclusively owned block of `size` bytes.
        unsafe { start.write_bytes(byte, size) };
        Ok(Self { start: black_box(start), size, byte })
    }

    /// Fills at most 64 KiB of the new block, so that a large one is not faulted in.
    pub fn resize(self, size: usize) -> Result<Self> {
        // SAFETY: the block is live, and the result has both the kept bytes and the new size.
        unsafe {
            let start = black_box(libc::realloc(self.start, size));
            ensure!(!start.is_null(), "realloc returned null");
            ensure!(
                is_filled_with(start, size.min(self.size), self.byte),
                "realloc lost a block's bytes"
            );
            Self::adopt(start, size.min(64 << 10), self.byte)
        }
    }

    pub fn free(self) -> Result<()> {
        // SAFETY: the block is live, and this is its only handle.
        unsafe {
            ensure!(
                is_filled_with(self.start, self.size, self.byte),
                "a live block was overwritten"
            );
            libc::free(self.start);
        }
        Ok(())
    }
}

/// # Safety
/// `start` is valid for reads of `size` bytes.
pub unsafe fn is_filled_with(start: Pointer, size: usize, byte: u8) -> bool {
    // SAFETY: `start` is valid for reads of `size` bytes.
    let bytes = unsafe { std::slice::from_raw_parts(black_box(start).cast::<u8>(), size) };
    bytes.is_empty() || (bytes[0] == byte && bytes[1..] == bytes[..size - 1])
}

/// The compiler knows `malloc`, and would otherwise drop a call or assume its result.
fn malloc(size: usize) -> Pointer {
    // SAFETY: `malloc` has no preconditions.
    black_box(unsafe { libc::malloc(size) })
}

/// # Safety
/// `library` is a valid `dlsym` handle, and `F` is the function pointer type of `name`.
pub unsafe fn load_function<F>(library: Pointer, name: &CStr) -> Result<F> {
    // SAFETY: `library` is a valid handle, and a non-null address is a function of type `F`.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        ensure!(!address.is_null(), "there is no {}", name.to_string_lossy());
        Ok(std::mem::transmute_copy(&address))
    }
}
