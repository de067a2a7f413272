//! Replacements for the system calls by which a program can put a guard page into a block.

use core::ffi::c_int;

use mach2::kern_return::kern_return_t;
use mach2::port::mach_port_t;
use tinymemmgr_runtime::guard_pages;

use crate::malloc_api::Pointer;

define_table_symbols!(mprotect, vm_protect);

unsafe extern "C" fn mprotect(start: Pointer, bytes: usize, protection: c_int) -> c_int {
    guard_pages::on_mprotect(start, protection);
    // SAFETY: the caller's arguments are passed unchanged to the function that it called.
    unsafe { libc::mprotect(start, bytes, protection) }
}

/// In a 64-bit process `vm_protect` is `mach_vm_protect`. `VM_PROT_*` equals `PROT_*`.
unsafe extern "C" fn vm_protect(
    task: mach_port_t,
    start: Pointer,
    bytes: u64,
    sets_maximum: mach2::boolean::boolean_t,
    protection: c_int,
) -> kern_return_t {
    guard_pages::on_mprotect(start, protection);
    // SAFETY: the caller's arguments are passed unchanged to the function that it called.
    unsafe {
        mach2::vm::mach_vm_protect(task, start.addr() as u64, bytes, sets_maximum, protection)
    }
}
