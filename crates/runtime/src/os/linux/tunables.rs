//! glibc's settings in the environment.

use core::ffi::CStr;
use core::ptr::null_mut;

/// Returns the number that `GLIBC_TUNABLES` gives `glibc.malloc.<name>`, or else that of `variable`.
pub fn read_malloc_tunable(name: &str, variable: Option<&CStr>) -> Option<usize> {
    // SAFETY: the name is a C string, and so is the result unless it is null.
    let read_variable = |name: &CStr| unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes())
    };
    let mut settings =
        read_variable(c"GLIBC_TUNABLES").unwrap_or_default().rsplit(|&byte| byte == b':');
    let value = settings
        .find_map(|setting| {
            setting
                .strip_prefix(b"glibc.malloc.")?
                .strip_prefix(name.as_bytes())?
                .strip_prefix(b"=")
        })
        .or_else(|| read_variable(variable?))
        .filter(|value| !value.is_empty())?;
    // SAFETY: `value` is part of a C string.
    Some(unsafe { libc::strtoul(value.as_ptr().cast(), null_mut(), 0) } as usize)
}
