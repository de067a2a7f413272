//! Visits each object at startup and after each `dlopen`, to register it with the heap profiler and
//! to rebind its allocation imports if `TINYMEMMGR_ONLY` names it.

use core::ops::ControlFlow;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use tinymemmgr_runtime::errno;

use super::elf::{self, Object};
use super::rebind::{Definitions, rebind_module};
use super::symbol::is_this_library;
use crate::module_filter::MatchedModule;
use crate::os::process;
use crate::profile;

/// The loader's load count at the last scan (Release, then Acquire), or 0 if monitoring is off.
static LAST_LOAD_COUNT: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// Must be called at most once, from the initializer.
pub unsafe fn start_monitoring() {
    scan_new_objects(0);
}

/// glibc's `crti.o` makes every library call this weak symbol after relocation and before its
/// constructors. A program that is built for `gprof` has its own definition, which takes precedence.
///
/// Interposing `dlopen` would report new objects too late, and change whose search path it uses.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    let last_load_count = LAST_LOAD_COUNT.load(Acquire);
    if last_load_count != 0 {
        errno::preserve(|| scan_new_objects(last_load_count));
    }
}

#[cold]
#[inline(never)]
fn scan_new_objects(last_load_count: u64) {
    let definitions = if last_load_count == 0 { Definitions::First } else { Definitions::All };
    // The outer iteration holds the loader's lock, so the list is the same in both inner ones.
    elf::for_each_object(|executable| {
        let mut object_count = 0;
        elf::for_all_objects(|_| object_count += 1);
        let mut skip_count =
            object_count - object_count.min(executable.load_count - last_load_count);
        elf::for_all_objects(|object| match skip_count.checked_sub(1) {
            Some(remaining_count) => skip_count = remaining_count,
            None => with_path(object, |path| {
                let may_unload = !is_this_library(object) && object.base != executable.base;
                if profile::is_on()
                    && let Some(image) = object.describe_image(may_unload)
                {
                    profile::add_module(path, image);
                }
                if !is_this_library(object)
                    && let Some(module) = MatchedModule::for_path(path)
                {
                    rebind_module(object, &module, definitions);
                }
            }),
        });
        LAST_LOAD_COUNT.store(executable.load_count, Release);
        ControlFlow::Break(())
    });
}

/// Passes the object's path to `callback`. The loader's name for the executable is empty.
fn with_path(object: Object, callback: impl FnOnce(&[u8])) {
    match object.path() {
        [] => process::with_program_path(callback),
        path => callback(path),
    }
}
