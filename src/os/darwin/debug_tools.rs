//! Detects Apple's heap debugging tools. They observe libmalloc's zones and do not load a third
//! party's zone enumerator, so with the pool on they would miss every small block.

use core::ffi::CStr;

use tinymemmgr_protocol::preload::{LOADER, is_copy_of};

use super::libmalloc;
use super::zone::Callbacks;
use crate::environment::{get_preload_list, iter_entries};
use crate::os::process;

/// Prefixes of the environment entries that make libmalloc log or check blocks.
const VARIABLES: [&str; 8] = [
    "MallocStackLogging=",
    "MallocStackLoggingNoCompact=",
    "MallocSimpleStackLogging=",
    "MallocScribble=",
    "MallocGuardEdges=",
    "MallocCheckHeapStart=",
    "MallocTracing=",
    "MallocProbGuard=1",
];
/// What Guard Malloc, Instruments' Allocations and `leaks --atExit` insert.
const LIBRARIES: [&str; 3] = ["libgmalloc.dylib", "liboainject.dylib", "libLeaksAtExit.dylib"];
/// libmalloc unsets the variable that enables this zone before any initializer runs.
const SANITIZER_ZONE_NAME: &CStr = c"SanitizerMallocZone";

/// Only the initializer calls this, so no other thread changes the environment.
pub fn has_heap_debugger() -> bool {
    let is_tool = |path| LIBRARIES.iter().any(|name| is_copy_of(path, name.as_bytes()));
    // SAFETY: the process's environment is a null-terminated array of C strings.
    let is_in_environment = unsafe { iter_entries(process::get_environment()) }.any(|entry| {
        VARIABLES.iter().any(|prefix| entry.to_bytes().starts_with(prefix.as_bytes()))
            || get_preload_list(entry).is_some_and(|list| LOADER.entries(list).any(is_tool))
    });
    // SAFETY: a registered zone is live, and its name is null or a C string.
    let is_sanitizer_zone = |zone: libmalloc::Zone| unsafe {
        let name = (*zone.0.cast::<Callbacks>()).name;
        !name.is_null() && CStr::from_ptr(name) == SANITIZER_ZONE_NAME
    };
    is_in_environment || libmalloc::get_first_zone().is_some_and(is_sanitizer_zone)
}
