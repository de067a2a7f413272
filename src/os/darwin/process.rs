//! What the process knows about itself: its environment, its path and its embedded settings.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};

unsafe extern "C" {
    safe fn _NSGetEnviron() -> *const *const *const c_char;
    fn _NSGetExecutablePath(path: *mut c_char, size: *mut u32) -> c_int;
    safe fn _NSGetMachExecuteHeader() -> *const c_void;
    fn getsectiondata(
        header: *const c_void,
        segment: *const c_char,
        section: *const c_char,
        size: *mut c_ulong,
    ) -> *const u8;
    safe fn issetugid() -> c_int;
}

pub fn get_environment() -> *const *const c_char {
    // SAFETY: libSystem has set the variable before any other initializer runs.
    unsafe { _NSGetEnviron().read() }
}

/// The settings that the program carries, in a section, which outlasts stripping and signing.
pub fn get_embedded_settings() -> &'static [u8] {
    let (segment, section, mut size) = (c"__TEXT".as_ptr(), c"__tinymemmgr".as_ptr(), 0);
    // SAFETY: the header is the executable's, whose text stays mapped and unchanged.
    unsafe {
        let start = getsectiondata(_NSGetMachExecuteHeader(), segment, section, &raw mut size);
        if start.is_null() { &[] } else { core::slice::from_raw_parts(start, size as usize) }
    }
}

pub fn is_privileged() -> bool {
    issetugid() != 0
}

pub fn with_program_path(work: impl FnOnce(&[u8])) {
    let mut path = [0u8; 1024];
    // SAFETY: the pointer and length are `path`'s.
    unsafe { _NSGetExecutablePath(path.as_mut_ptr().cast(), &mut (path.len() as u32)) };
    work(CStr::from_bytes_until_nul(&path).unwrap_or_default().to_bytes());
}

// dyld gives the path that was started, without following links.
pub use with_program_path as with_starting_path;
