//! Removes this library from the `DYLD_INSERT_LIBRARIES` of a child that cannot load it. dyld kills a
//! process whose inserted library is missing or lacks its architecture, and Apple's programs are
//! arm64e, which stable Rust cannot build.
//!
//! `system`, `popen`, `posix_spawnp` and the other `exec` functions are in libsystem_c, and call
//! libsystem_kernel's `execve` and `posix_spawn` through the interpose table. Those may be called
//! in a signal handler or after `vfork`, so nothing here uses `malloc`.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null_mut;
use core::slice;

use tinymemmgr_protocol::preload::{LOADER, SEPARATOR, is_copy_of};
use tinymemmgr_runtime::{errno, process};

use crate::environment::{get_library_path, get_preload_list, iter_entries};
use crate::os::formats::slices::ArchSet;
use crate::telemetry::exec::{Attempt, with_exec_recorded};

define_table_symbols!(execve, posix_spawn);

type CStringArray = *const *const c_char;

const MAX_PATH_LENGTH: usize = libc::PATH_MAX as usize;

unsafe extern "C" {
    fn posix_spawnattr_getbinpref_np(
        attributes: *const libc::posix_spawnattr_t,
        capacity: usize,
        preferences: *mut c_int,
        count: *mut usize,
    ) -> c_int;
}

unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: CStringArray,
    environment: CStringArray,
) -> c_int {
    // SAFETY: as `execve` requires, `path` is a C string and both arrays are null-terminated.
    let result = unsafe {
        let exec = |new| with_exec_recorded(path, new, || libc::execve(path, arguments, new));
        with_child_environment(path, false, environment, exec)
    };
    result.unwrap_or(-1)
}

unsafe extern "C" fn posix_spawn(
    pid: *mut libc::pid_t,
    path: *const c_char,
    actions: *const libc::posix_spawn_file_actions_t,
    attributes: *const libc::posix_spawnattr_t,
    arguments: CStringArray,
    environment: CStringArray,
) -> c_int {
    // SAFETY: the arguments are valid for `posix_spawn`. With null `attributes`, the query fails
    // and leaves `preferred_cpu` at 0.
    unsafe {
        let (mut preferred_cpu, mut count) = (0, 0);
        posix_spawnattr_getbinpref_np(attributes, 1, &raw mut preferred_cpu, &raw mut count);
        let spawn = |new: CStringArray| {
            let (attempt, mut unused_pid) = (Attempt::begin(|| 0, path, new), 0);
            let pid = if pid.is_null() { &raw mut unused_pid } else { pid };
            let error =
                libc::posix_spawn(pid, path, actions, attributes, arguments.cast(), new.cast());
            match attempt {
                Some(attempt) if error == 0 => attempt.started_as(pid.read()),
                Some(attempt) => attempt.failed(),
                None => {}
            }
            error
        };
        with_child_environment(path, preferred_cpu != 0, environment, spawn).unwrap_or(libc::ENOMEM)
    }
}

/// Calls `launch` with the environment that the program at `path` inherits. Returns `None` if
/// there is no memory for a copy of it.
///
/// # Safety
/// `path` is a C string, and `environment` is null or a null-terminated array of C strings.
unsafe fn with_child_environment(
    path: *const c_char,
    has_preference: bool,
    environment: CStringArray,
    launch: impl FnOnce(CStringArray) -> c_int,
) -> Option<c_int> {
    // SAFETY: `environment` is null or a null-terminated array of C strings.
    let variables = || unsafe { iter_entries(environment) };
    if !variables().any(|entry| get_preload_list(entry).is_some()) {
        return Some(launch(environment));
    }
    let library_path = get_library_path();
    let get_capacity = |entry: &CStr| {
        get_preload_list(entry).map_or(0, |_| entry.count_bytes() + library_path.len() + 2)
    };
    let (pointer_count, byte_count) =
        (variables().count() + 1, variables().map(get_capacity).sum());
    with_temporary_buffers(pointer_count, byte_count, |array, mut text| {
        errno::preserve(|| {
            // SAFETY: `path` is a C string.
            let candidates = unsafe { ArchSet::from_file(path) }
                .get_candidates(has_preference, process::is_native);
            let kept = variables().filter_map(|entry| match get_preload_list(entry) {
                Some(list) => {
                    let copy = text.split_off_mut(..get_capacity(entry))?;
                    write_variable(list, library_path, candidates, copy)
                        .then_some(copy.as_ptr().cast())
                }
                None => Some(entry.as_ptr()),
            });
            array.iter_mut().zip(kept).for_each(|(slot, entry)| *slot = entry);
        });
        launch(array.as_ptr())
    })
}

/// Writes the child's variable into the zeroed `out`, and returns whether it lists any library.
/// This library's entry is kept only if it has each slice of `candidates`. It is made absolute, since
/// the child may have another working directory or `@executable_path`.
fn write_variable(list: &[u8], library_path: &[u8], candidates: ArchSet, out: &mut [u8]) -> bool {
    let mut is_listed = false;
    let kept = LOADER.entries(list).filter_map(|entry| {
        if !is_this_library(entry, library_path) {
            return Some(entry);
        }
        let library = if entry.starts_with(b"/") { entry } else { library_path };
        // SAFETY: `with_c_path` passes a C string.
        let slices = with_c_path(library, |path| unsafe { ArchSet::from_file(path) })?;
        let is_kept = !is_listed && LOADER.can_list(library) && slices.is_loadable_in(candidates);
        is_listed |= is_kept;
        is_kept.then_some(library)
    });
    let name = LOADER.variable.as_bytes();
    out[..name.len()].copy_from_slice(name);
    let mut length = name.len();
    for library in kept {
        out[length] = if length == name.len() { b'=' } else { SEPARATOR };
        out[length + 1..][..library.len()].copy_from_slice(library);
        length += 1 + library.len();
    }
    length > name.len()
}

/// Whether `entry` has the file name of `library_path`, or the same device and inode.
fn is_this_library(entry: &[u8], library_path: &[u8]) -> bool {
    let get_file_id = |path| {
        // SAFETY: `with_c_path` passes a C string, and any bytes are a valid `stat`.
        with_c_path(path, |path| unsafe {
            let mut status: libc::stat = core::mem::zeroed();
            (libc::stat(path, &raw mut status) == 0).then_some((status.st_dev, status.st_ino))
        })?
    };
    is_copy_of(entry, library_path)
        || get_file_id(entry).is_some_and(|id| get_file_id(library_path) == Some(id))
}

fn with_c_path<R>(path: &[u8], callback: impl FnOnce(*const c_char) -> R) -> Option<R> {
    let mut copy = [0u8; MAX_PATH_LENGTH];
    copy[..MAX_PATH_LENGTH - 1].get_mut(..path.len())?.copy_from_slice(path);
    Some(callback(copy.as_ptr().cast()))
}

/// Calls `callback` with `pointer_count` null pointers and `byte_count` zero bytes. Up to 4 KiB are
/// on the stack: on macOS 11, a mapping made between `vfork` and `execve` stays in the parent.
fn with_temporary_buffers<R>(
    pointer_count: usize,
    byte_count: usize,
    callback: impl FnOnce(&mut [*const c_char], &mut [u8]) -> R,
) -> Option<R> {
    let mut stack = [0usize; 512];
    let size = pointer_count * size_of::<*const c_char>() + byte_count;
    let is_mapped = size > size_of_val(&stack);
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: `start` points to `size` zeroed, aligned bytes that only `callback` uses.
    unsafe {
        let start = if is_mapped {
            libc::mmap(null_mut(), size, protection, flags, -1, 0)
        } else {
            stack.as_mut_ptr().cast()
        };
        if start == libc::MAP_FAILED {
            return None;
        }
        let array = start.cast::<*const c_char>();
        let text = slice::from_raw_parts_mut(array.add(pointer_count).cast(), byte_count);
        let result = callback(slice::from_raw_parts_mut(array, pointer_count), text);
        if is_mapped {
            errno::preserve(|| libc::munmap(start, size));
        }
        Some(result)
    }
}
