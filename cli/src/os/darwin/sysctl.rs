//! The values that macOS's kernel gives by name.

use std::ffi::CStr;

/// `T` is an integer or an array of them. `None` if there is no such name, or `T` is too small.
pub fn read<T: Default>(name: &CStr) -> Option<T> {
    let (mut value, mut size) = (T::default(), size_of::<T>());
    let (out, no_new_value) = ((&raw mut value).cast(), std::ptr::null_mut());
    // SAFETY: `value` has `size` bytes, and any bytes are valid integers.
    let status = unsafe { libc::sysctlbyname(name.as_ptr(), out, &mut size, no_new_value, 0) };
    (status == 0).then_some(value)
}
