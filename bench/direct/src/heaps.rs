//! Each interface as a [`Heap`]. Those that take an alignment are asked for a pointer's.

use std::alloc::{GlobalAlloc, Layout};

use tinymemmgr_workloads::heap::Heap;

const ALIGNMENT: usize = align_of::<usize>();

unsafe extern "C" {
    pub safe fn tinymemmgr_owns(address: *const u8) -> i32;
    safe fn tinymemmgr_alloc(size: usize, alignment: usize) -> *mut u8;
    fn tinymemmgr_free(block: *mut u8);
    safe fn pooled_new(size: usize) -> *mut u8;
    fn pooled_delete(block: *mut u8);
    #[link_name = "_Znwm"]
    safe fn runtime_new(size: usize) -> *mut u8;
    #[link_name = "_ZdlPv"]
    fn runtime_delete(block: *mut u8);
}

macro_rules! heap {
    ($name:ident, |$size:ident| $allocate:expr, |$block:ident| $free:expr) => {
        pub struct $name;

        // SAFETY: each interface below returns null or `size` exclusive, pointer-aligned bytes.
        unsafe impl Heap for $name {
            #[inline(always)]
            fn allocate($size: usize) -> *mut u8 {
                $allocate
            }

            #[inline(always)]
            unsafe fn free($block: *mut u8, $size: usize) {
                let _size = $size;
                // SAFETY: the block came from `allocate`, with that size.
                unsafe { $free }
            }
        }
    };
    ($name:ident, $allocator:expr) => {
        heap!(
            $name,
            // SAFETY: the workloads' sizes are small, and never 0.
            |size| unsafe { $allocator.alloc(Layout::from_size_align_unchecked(size, ALIGNMENT)) },
            |block| $allocator.dealloc(block, Layout::from_size_align_unchecked(size, ALIGNMENT))
        );
    };
}

heap!(C, |size| tinymemmgr_alloc(size, ALIGNMENT), |block| tinymemmgr_free(block));
heap!(Pooled, |size| pooled_new(size), |block| pooled_delete(block));
heap!(New, |size| runtime_new(size), |block| runtime_delete(block));
heap!(Rust, tinymemmgr_alloc::TinyMemMgr);
heap!(Mimalloc, mimalloc::MiMalloc);
heap!(Snmalloc, snmalloc_rs::SnMalloc);
