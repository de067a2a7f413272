//! Properties of the current process: its environment, executable path and embedded settings.

use core::ffi::c_char;

pub fn get_environment() -> *const *const c_char {
    unsafe extern "C" {
        static environ: *const *const c_char;
    }
    // SAFETY: only glibc's initializer and `setenv` write `environ`, not concurrently with this.
    unsafe { environ }
}

/// Returns the executable's `tinymemmgr_settings` string. The weak reference to that symbol makes
/// the linker export it from any program that links this library.
pub fn get_embedded_settings() -> &'static [u8] {
    unsafe extern "C" {
        static tinymemmgr_settings_address: *const c_char;
    }
    // SAFETY: the loader has set the address, to null or to the program's constant string.
    unsafe {
        let start = tinymemmgr_settings_address;
        if start.is_null() { &[] } else { core::ffi::CStr::from_ptr(start).to_bytes() }
    }
}

// Stable Rust has no weak references.
core::arch::global_asm!(
    ".weak tinymemmgr_settings",
    ".globl tinymemmgr_settings_address",
    ".hidden tinymemmgr_settings_address",
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    "tinymemmgr_settings_address: .quad tinymemmgr_settings",
    ".popsection",
);

pub fn is_privileged() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

pub fn with_program_path(callback: impl FnOnce(&[u8])) {
    let mut path = [0u8; 1024];
    // SAFETY: `path` is writable for `path.len()` bytes.
    let length =
        unsafe { libc::readlink(c"/proc/self/exe".as_ptr(), path.as_mut_ptr().cast(), path.len()) };
    callback(&path[..length.max(0) as usize]);
}

/// Passes `callback` the path given to `exec`, before symbolic links and `#!` lines were resolved.
pub fn with_starting_path(callback: impl FnOnce(&[u8])) {
    // SAFETY: `AT_EXECFN` is 0, or a C string on the initial stack.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        callback(if path.is_null() { &[] } else { core::ffi::CStr::from_ptr(path).to_bytes() });
    }
}
