//! Blocks, thread destructors and fork handlers outlive a `dlclose`, so this code must stay mapped.

use core::ffi::c_void;

/// Marks the shared library that contains this code `RTLD_NODELETE`.
pub fn prevent_unload() {
    let Some(image) = find_image(prevent_unload as *const c_void) else { return };
    if is_executable(&image) {
        return;
    }
    let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: `dli_fname` is the loader's C string, and `RTLD_NOLOAD` runs no initializer.
    unsafe { libc::dlopen(image.dli_fname, flags) };
}

fn find_image(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: all-zero is a valid `Dl_info`, and `dladdr` does not dereference `address`.
    unsafe {
        let mut image = core::mem::zeroed();
        (libc::dladdr(address, &raw mut image) != 0).then_some(image)
    }
}

#[cfg(target_os = "linux")]
fn is_executable(image: &libc::Dl_info) -> bool {
    // SAFETY: `getauxval` has no preconditions.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) };
    find_image(core::ptr::without_provenance(entry as usize))
        .is_some_and(|program| program.dli_fbase == image.dli_fbase)
}

#[cfg(target_os = "macos")]
fn is_executable(image: &libc::Dl_info) -> bool {
    unsafe extern "C" {
        safe fn _NSGetMachExecuteHeader() -> *mut c_void;
    }
    image.dli_fbase == _NSGetMachExecuteHeader()
}
