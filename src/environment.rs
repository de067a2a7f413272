//! Reads the settings from the environment, and edits this library's entry in the preload variable.

use core::ffi::{CStr, c_char};
use core::fmt::Arguments;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use tinymemmgr_protocol::preload::{LOADER, is_copy_of};
use tinymemmgr_protocol::settings::{Expected, PREFIX, Settings};

use crate::os::process;

/// Iterates over the `NAME=value` strings of `environment`.
///
/// # Safety
/// `environment` is null or a null-terminated array of C strings, all of which outlive `'a`.
pub unsafe fn iter_entries<'a>(
    environment: *const *const c_char,
) -> impl Iterator<Item = &'a CStr> {
    // SAFETY: `index` never passes the array's null terminator, and each entry is a C string.
    (0..).map_while(move |index| unsafe {
        let entry = (!environment.is_null()).then(|| environment.add(index).read())?;
        (!entry.is_null()).then(|| CStr::from_ptr(entry))
    })
}

/// Returns the executable's embedded settings, overridden by the environment, and warns of each
/// invalid one. The result borrows from the environment, so only the initializer may use it.
pub fn read_settings(print_warning: fn(Arguments<'_>)) -> Settings<'static> {
    let mut settings = Settings::DEFAULT;
    apply_lines(&mut settings, process::get_embedded_settings(), print_warning);
    // The invoking user must not control which files a setuid program writes.
    if !process::is_privileged() {
        // SAFETY: `environ` is null-terminated, and is not modified during initialization.
        for entry in unsafe { iter_entries(process::get_environment()) } {
            apply_entry(&mut settings, entry.to_bytes(), print_warning);
        }
    }
    settings
}

/// Applies one `TINYMEMMGR_NAME=value` entry, and ignores any other variable.
fn apply_entry<'a>(settings: &mut Settings<'a>, entry: &'a [u8], print_warning: fn(Arguments<'_>)) {
    let Some(entry) = entry.strip_prefix(PREFIX.as_bytes()) else { return };
    let mut parts = entry.splitn(2, |&byte| byte == b'=');
    let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if let Err(Expected(expected)) = settings.apply(name, value) {
        let (name, excerpt) = (name.escape_ascii(), value[..value.len().min(60)].escape_ascii());
        print_warning(format_args!("ignoring {PREFIX}{name}={excerpt}: expected {expected}"));
    }
}

/// Applies one setting per line of `text`. Blank lines and `#` comments are skipped.
fn apply_lines<'a>(settings: &mut Settings<'a>, text: &'a [u8], print_warning: fn(Arguments<'_>)) {
    let lines = text.split(|byte| matches!(byte, b'\n' | b'\0')).map(<[u8]>::trim_ascii);
    for line in lines.filter(|line| !matches!(line.first(), None | Some(b'#'))) {
        let after_name = line.iter().find(|&&byte| !byte.is_ascii_uppercase() && byte != b'_');
        if line.starts_with(PREFIX.as_bytes()) && after_name == Some(&b'=') {
            apply_entry(settings, line, print_warning);
        } else {
            let excerpt = line[..line.len().min(60)].escape_ascii();
            print_warning(format_args!(
                "ignoring the line \"{excerpt}\": expected {PREFIX}NAME=value"
            ));
        }
    }
}

/// Returns the value of `entry` if it is `LD_PRELOAD` or `DYLD_INSERT_LIBRARIES`.
pub fn get_preload_list(entry: &CStr) -> Option<&[u8]> {
    LOADER.list_in(entry.to_bytes())
}

/// Whether the preload variable in `environment` lists this library.
///
/// # Safety
/// As for [`iter_entries`].
pub unsafe fn preloads_library(environment: *const *const c_char) -> bool {
    // SAFETY: `environment` is null or a null-terminated array of C strings that outlive this call.
    let lists = unsafe { iter_entries(environment) }.filter_map(get_preload_list);
    lists.flat_map(|list| LOADER.entries(list)).any(|entry| is_copy_of(entry, get_library_path()))
}

static IS_REMOVED_FROM_PRELOAD: AtomicBool = AtomicBool::new(false);

/// False once [`remove_from_preload`] has run.
pub fn is_inherited_by_children() -> bool {
    !IS_REMOVED_FROM_PRELOAD.load(Relaxed)
}

/// Removes this library from the preload variable, so that child processes do not load it. The
/// string is edited in place, because some runtimes find the auxiliary vector by reading past the
/// array's end.
///
/// # Safety
/// As for [`iter_entries`]; the strings are writable, and no other thread reads them.
pub unsafe fn remove_from_preload(environment: *const *const c_char) {
    IS_REMOVED_FROM_PRELOAD.store(true, Relaxed);
    // SAFETY: `environment` is null or a null-terminated array of C strings that outlive this call.
    for entry in unsafe { iter_entries(environment) } {
        let Some(list_length) = get_preload_list(entry).map(<[u8]>::len) else { continue };
        let (start, length) = (entry.as_ptr().cast_mut().cast(), entry.count_bytes());
        // SAFETY: the `length` bytes are writable and unshared, and `entry` is not used again.
        let bytes: &mut [u8] = unsafe { core::slice::from_raw_parts_mut(start, length) };
        let (name, list) = bytes.split_at_mut(length - list_length);
        let kept_length = LOADER.remove(list, get_library_path());
        list[kept_length..].fill(0);
        if kept_length == 0 {
            // macOS 11 parses an empty list as one empty path, so rename the variable.
            name[0] = b'_';
        }
    }
}

/// Returns the path from which this library was loaded. The first call, during initialization,
/// caches it: `dladdr` takes a loader lock, which can stay locked in the child of a `fork`.
pub fn get_library_path() -> &'static [u8] {
    /// Null, or the loader's string, which was written before any code of this library ran.
    static PATH: AtomicPtr<c_char> = AtomicPtr::new(core::ptr::null_mut());
    // SAFETY: this library is never unloaded, so the loader's C string for it stays valid.
    unsafe {
        if PATH.load(Relaxed).is_null() {
            let mut info: libc::Dl_info = core::mem::zeroed();
            let is_found = libc::dladdr(get_library_path as *const _, &raw mut info) != 0;
            let path = Some(info.dli_fname).filter(|path| is_found && !path.is_null());
            PATH.store(path.unwrap_or(c"".as_ptr()).cast_mut(), Relaxed);
        }
        CStr::from_ptr(PATH.load(Relaxed)).to_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use std::cell::RefCell;
    use std::string::{String, ToString};
    use std::vec::Vec;

    fn parse_settings(text: &[u8]) -> (Settings<'_>, Vec<String>) {
        std::thread_local!(static WARNINGS: RefCell<Vec<String>> = RefCell::default());
        let mut settings = Settings::DEFAULT;
        let print_warning = |line: Arguments<'_>| {
            WARNINGS.with_borrow_mut(|warnings| warnings.push(line.to_string()))
        };
        apply_lines(&mut settings, text, print_warning);
        (settings, WARNINGS.take())
    }

    #[test]
    fn embedded_settings_may_have_comments_and_padding() {
        let (settings, warnings) =
            parse_settings(b"# Ours\r\n\n TINYMEMMGR_MAX_SIZE=64\r\nTINYMEMMGR_CHECK=1\0\0");
        assert_eq!((settings.max_size, settings.check, warnings.len()), (Some(64), true, 0));
    }

    #[test]
    fn each_invalid_line_is_reported_and_ignored() {
        let (settings, warnings) =
            parse_settings(b"OFF=1\nTINYMEMMGR_OFF = 1\nTINYMEMMGR_OFF=maybe");
        assert!(!settings.off);
        assert_eq!(warnings.len(), 3);
        assert!(warnings[2].starts_with("ignoring TINYMEMMGR_OFF=maybe: expected"));
    }
}
