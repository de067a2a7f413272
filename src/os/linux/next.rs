//! The functions that the program would call without this library: glibc's, or those of a library
//! that is loaded later.

use core::ffi::{c_char, c_int};

use super::symbol::declare_functions;
use crate::malloc_api::Pointer;

pub type StringArray = *const *const c_char;
type MmapFunction =
    unsafe extern "C" fn(Pointer, usize, c_int, c_int, c_int, libc::off_t) -> Pointer;

declare_functions! {
    Next:
    MALLOC = c"malloc": extern "C" fn(usize) -> Pointer;
    CALLOC = c"calloc": extern "C" fn(usize, usize) -> Pointer;
    REALLOC = c"realloc": unsafe extern "C" fn(Pointer, usize) -> Pointer;
    FREE = c"free": unsafe extern "C" fn(Pointer);
    USABLE_SIZE = c"malloc_usable_size": unsafe extern "C" fn(Pointer) -> usize;
    MEMALIGN = c"memalign": extern "C" fn(usize, usize) -> Pointer;
    ALIGNED_ALLOC = c"aligned_alloc": extern "C" fn(usize, usize) -> Pointer;
    POSIX_MEMALIGN = c"posix_memalign": unsafe extern "C" fn(*mut Pointer, usize, usize) -> c_int;
    VALLOC = c"valloc": extern "C" fn(usize) -> Pointer;
    PVALLOC = c"pvalloc": extern "C" fn(usize) -> Pointer;
    MPROTECT = c"mprotect": unsafe extern "C" fn(Pointer, usize, c_int) -> c_int;
    MADVISE = c"madvise": unsafe extern "C" fn(Pointer, usize, c_int) -> c_int;
    MLOCKALL = c"mlockall": extern "C" fn(c_int) -> c_int;
    MREMAP = c"mremap": unsafe extern "C" fn(Pointer, usize, usize, c_int, ...) -> Pointer;
    MMAP = c"mmap": MmapFunction;
    MMAP64 = c"mmap64": MmapFunction;
    PRCTL = c"prctl": unsafe extern "C" fn(c_int, ...) -> c_int;
    MALLOPT = c"mallopt": extern "C" fn(c_int, c_int) -> c_int;
    REGISTER_ATFORK = c"__register_atfork": extern "C" fn(usize, usize, unsafe extern "C" fn(), usize) -> c_int;
    MALLOC_TRIM = c"malloc_trim": extern "C" fn(usize) -> c_int;
    MALLOC_STATS = c"malloc_stats": extern "C" fn();
    MALLOC_INFO = c"malloc_info": unsafe extern "C" fn(c_int, *mut libc::FILE) -> c_int;
    MALLINFO = c"mallinfo": extern "C" fn() -> libc::mallinfo;
    MALLINFO2 = c"mallinfo2": extern "C" fn() -> libc::mallinfo2;
    EXECVE = c"execve": unsafe extern "C" fn(*const c_char, StringArray, StringArray) -> c_int;
    EXECV = c"execv": unsafe extern "C" fn(*const c_char, StringArray) -> c_int;
    EXECVP = c"execvp": unsafe extern "C" fn(*const c_char, StringArray) -> c_int;
    EXECVPE = c"execvpe": unsafe extern "C" fn(*const c_char, StringArray, StringArray) -> c_int;
    LIBC_REALLOC = c"__libc_realloc": unsafe extern "C" fn(Pointer, usize) -> Pointer;
    LIBC_FREE = c"__libc_free": unsafe extern "C" fn(Pointer);
}

/// glibc implements `reallocarray` and `free_sized` with the first `realloc` and `free` in the
/// lookup order, which may be the program's own. This library's exports must do the same.
pub mod default_scope {
    use super::{Pointer, declare_functions};

    declare_functions! {
        Default:
        REALLOC = c"realloc": unsafe extern "C" fn(Pointer, usize) -> Pointer;
        FREE = c"free": unsafe extern "C" fn(Pointer);
    }
}

/// glibc's own allocator, even if another one precedes it in the lookup order.
pub mod glibc {
    use super::{Pointer, declare_functions};

    declare_functions! {
        Glibc:
        MALLOC = c"malloc": extern "C" fn(usize) -> Pointer;
        CALLOC = c"calloc": extern "C" fn(usize, usize) -> Pointer;
        REALLOC = c"realloc": unsafe extern "C" fn(Pointer, usize) -> Pointer;
        FREE = c"free": unsafe extern "C" fn(Pointer);
        USABLE_SIZE = c"malloc_usable_size": unsafe extern "C" fn(Pointer) -> usize;
    }
}
