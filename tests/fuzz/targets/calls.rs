//! Fuzzes the injected library's C functions with arbitrary sizes and alignments, on several threads.

#![no_main]
// Otherwise the compiler elides some calls, and assumes the results of others.
#![no_builtins]

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice, thread};

const SLOT_COUNT: usize = 64;
/// No OS can allocate this. Every request above [`MAX_VALID_SIZE`] is at least this large.
const IMPOSSIBLE_SIZE: usize = 1 << 62;
const MAX_VALID_SIZE: usize = 1 << 22;
const MAX_BURST_BYTES: usize = 1 << 20;

type OwnsFn = extern "C" fn(*const c_void) -> c_int;

static OWNS: LazyLock<OwnsFn> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the symbol has the type `OwnsFn`.
    let owns: Option<OwnsFn> = unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"tinymemmgr_injected_owns".as_ptr()))
    };
    owns.expect("the library is not injected")
});

/// A live block, whose every usable byte is `fill_byte`.
struct Block {
    start: *mut c_void,
    size: usize,
    fill_byte: u8,
}

// SAFETY: any thread may use and free a block.
unsafe impl Send for Block {}

impl Block {
    /// Checks an allocation's result, which must start with `prefix` (count, byte), and fills it.
    fn check_and_fill(start: *mut c_void, request: Request, prefix: (usize, u8)) -> Option<Self> {
        let Request { size, alignment, fill_byte } = request;
        assert_eq!(start.is_null(), size > MAX_VALID_SIZE, "{size} bytes at {start:p}");
        if start.is_null() {
            return None;
        }
        // SAFETY: `start` is a live block.
        let block = Self { start, size: unsafe { libc::malloc_usable_size(start) }, fill_byte };
        assert!(block.size >= size && start.addr().is_multiple_of(alignment.max(16)));
        assert!(block.starts_with(prefix), "{size} bytes at {start:p} have the wrong contents");
        // SAFETY: the block has `malloc_usable_size` writable bytes.
        unsafe { start.cast::<u8>().write_bytes(fill_byte, block.size) };
        Some(block)
    }

    fn allocate(request: Request) -> Option<Self> {
        // SAFETY: `malloc` has no preconditions.
        let start = unsafe { libc::malloc(request.size) };
        assert!(OWNS(start) == 1 || request.size >= 127 << 10, "{} bytes", request.size);
        Self::check_and_fill(start, request, (0, 0))
    }

    fn resize(self, request: Request) -> Option<Self> {
        // SAFETY: the block is live, and `self` is forgotten unless the call fails.
        let start = unsafe { libc::realloc(self.start, request.size) };
        if start.is_null() && request.size > MAX_VALID_SIZE {
            return Some(self);
        }
        let preserved_prefix = (self.size.min(request.size), self.fill_byte);
        std::mem::forget(self);
        if request.size == 0 {
            assert!(start.is_null(), "glibc frees a block that is resized to 0");
            return None;
        }
        Self::check_and_fill(start, request, preserved_prefix)
    }

    fn starts_with(&self, (count, value): (usize, u8)) -> bool {
        // SAFETY: the block is live, and callers pass a `count` of initialized bytes.
        let bytes = unsafe { slice::from_raw_parts(self.start.cast::<u8>(), count) };
        bytes.is_empty() || bytes[0] == value && bytes[1..] == bytes[..count - 1]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        assert!(self.starts_with((self.size, self.fill_byte)), "{:p} is corrupted", self.start);
        // SAFETY: the block is live, and `self` is its only handle.
        unsafe { libc::free(self.start) };
    }
}

#[derive(Clone, Copy)]
struct Request {
    size: usize,
    alignment: usize,
    fill_byte: u8,
}

fn run_steps(steps: &[[u8; 5]], slots: &mut [Vec<Block>; SLOT_COUNT]) {
    for &[kind, slot, low, high, extra] in steps {
        let operand = usize::from(u16::from_le_bytes([low, high]));
        let size = match kind >> 4 {
            0..8 => operand % 200,
            8..12 => operand % 9000,
            12 => operand,
            13 => (operand * (MAX_VALID_SIZE >> 16)) >> (extra % 5),
            14 => IMPOSSIBLE_SIZE + operand,
            _ => usize::MAX - operand,
        };
        let plain = Request { size, alignment: 1, fill_byte: kind ^ slot ^ low };
        let aligned = Request { alignment: 8 << (extra % 16), ..plain };
        let blocks = &mut slots[usize::from(slot) % SLOT_COUNT];
        // SAFETY: these C functions accept any size and alignment, and `out` is writable.
        let block = unsafe {
            match kind % 16 {
                0 | 1 => Block::allocate(plain),
                2 => {
                    let count = usize::from(extra % 8) + 1;
                    let total = (size / count) * count;
                    assert!(libc::calloc(size | IMPOSSIBLE_SIZE, 4 * count).is_null());
                    let request = Request { size: total, ..plain };
                    Block::check_and_fill(libc::calloc(count, size / count), request, (total, 0))
                }
                3..6 => blocks.pop().and_then(|block| block.resize(plain)),
                6 => Block::check_and_fill(libc::realloc(ptr::null_mut(), size), plain, (0, 0)),
                7 => {
                    Block::check_and_fill(libc::memalign(aligned.alignment, size), aligned, (0, 0))
                }
                8 => Block::check_and_fill(
                    libc::aligned_alloc(aligned.alignment, size),
                    aligned,
                    (0, 0),
                ),
                9 => {
                    let mut out = ptr::null_mut();
                    let invalid_alignment = aligned.alignment + 4;
                    assert_eq!(
                        libc::posix_memalign(&raw mut out, invalid_alignment, size),
                        libc::EINVAL
                    );
                    let status = libc::posix_memalign(&raw mut out, aligned.alignment, size);
                    assert_eq!(status, if out.is_null() { libc::ENOMEM } else { 0 });
                    Block::check_and_fill(out, aligned, (0, 0))
                }
                10 => {
                    let count = (usize::from(extra) * 8).min(MAX_BURST_BYTES / size.max(1));
                    blocks.extend((0..count).filter_map(|_| Block::allocate(plain)));
                    None
                }
                11 => {
                    libc::malloc_trim(0);
                    None
                }
                12 => {
                    let mut indices = 0..;
                    blocks.retain(|_| indices.next().unwrap_or(0) % (operand + 1) == 1);
                    None
                }
                _ => {
                    blocks.truncate(blocks.len().saturating_sub(usize::from(extra) + 1));
                    None
                }
            }
        };
        blocks.extend(block);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut slots = [const { Vec::new() }; SLOT_COUNT];
    // A step of five 0xff bytes moves the blocks from the main thread to a new thread, or back.
    for (batch_index, steps) in bytes.as_chunks().0.split(|step| *step == [u8::MAX; 5]).enumerate()
    {
        if batch_index % 2 == 0 {
            run_steps(steps, &mut slots);
        } else {
            thread::scope(|scope| _ = scope.spawn(|| run_steps(steps, &mut slots)));
        }
    }
});
