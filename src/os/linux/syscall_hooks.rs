//! Interposes the system call wrappers that change the attributes of pool pages or enter a sandbox,
//! and forwards each call unchanged. The x86-64 and AArch64 ABIs pass the variadic arguments of
//! `mremap` and `prctl` like named ones.

use core::ffi::c_int;

use libc::off_t;
use tinymemmgr_runtime::{self as runtime, changed_pages, guard_pages};

use super::next;
use crate::malloc_api::Pointer;

/// Available since Linux 6.13.
const MADV_GUARD_INSTALL: c_int = 102;

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(address: Pointer, length: usize, protection: c_int) -> c_int {
    guard_pages::on_mprotect(address, protection);
    // SAFETY: the arguments go unchanged to the function that the program called.
    unsafe { next::MPROTECT.get()(address, length, protection) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(address: Pointer, length: usize, advice: c_int) -> c_int {
    if matches!(advice, libc::MADV_DONTFORK | libc::MADV_WIPEONFORK | MADV_GUARD_INSTALL) {
        changed_pages::on_change(address);
    }
    // SAFETY: the arguments go unchanged to the function that the program called.
    unsafe { next::MADVISE.get()(address, length, advice) }
}

#[unsafe(no_mangle)]
extern "C" fn mlockall(flags: c_int) -> c_int {
    runtime::on_mlockall();
    next::MLOCKALL.get()(flags)
}

macro_rules! define_mmap_hook {
    ($name:ident, $next:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            address: Pointer,
            length: usize,
            protection: c_int,
            flags: c_int,
            descriptor: c_int,
            offset: off_t,
        ) -> Pointer {
            if flags & libc::MAP_FIXED != 0 {
                changed_pages::on_change(address);
            }
            // SAFETY: the arguments go unchanged to the function that the program called.
            unsafe { next::$next.get()(address, length, protection, flags, descriptor, offset) }
        }
    };
}

define_mmap_hook!(mmap, MMAP);
define_mmap_hook!(mmap64, MMAP64);

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    address: Pointer,
    length: usize,
    new_length: usize,
    flags: c_int,
    new_address: Pointer,
) -> Pointer {
    if flags & libc::MREMAP_FIXED != 0 {
        changed_pages::on_change(new_address);
    }
    // SAFETY: the arguments go unchanged to the function that the program called.
    unsafe { next::MREMAP.get()(address, length, new_length, flags, new_address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(
    option: c_int,
    arg2: usize,
    arg3: usize,
    arg4: usize,
    arg5: usize,
) -> c_int {
    if matches!(option, libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_SECCOMP) {
        runtime::on_sandbox_entry();
    }
    // SAFETY: the arguments go unchanged to the function that the program called.
    unsafe { next::PRCTL.get()(option, arg2, arg3, arg4, arg5) }
}
