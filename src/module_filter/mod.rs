//! Implements `TINYMEMMGR_ONLY`: pools the allocations of selected modules by rebinding their
//! imports of the allocation functions. `os::hooks::modules` enumerates the modules and their
//! imports.

mod replacements;

use core::sync::atomic::Ordering::Relaxed;

use spin::Once;
use tinymemmgr_protocol::modules::{Names, UNMATCHED, file_name};
use tinymemmgr_protocol::settings::PREFIX;
use tinymemmgr_runtime::output::print_warning;

#[cfg(target_os = "linux")]
pub(crate) use self::replacements::replace;
pub use self::replacements::{FUNCTIONS, OPERATORS, Replacement};
use crate::os::process;
use crate::path_buffer::PathBuffer;
use crate::telemetry::record;

/// The value of `TINYMEMMGR_ONLY`. Unset if every module is pooled.
static MODULE_NAMES: Once<PathBuffer> = Once::new();

/// Stores the module names. The initializer calls this before it starts to monitor modules.
#[cold]
pub fn enable(Names(list): Names<'_>, has_record: bool) {
    record::current().pools_only_some.store(1, Relaxed);
    MODULE_NAMES.call_once(|| PathBuffer::new(list));
    // With a record, its reader reports the names that no process of the run matched.
    if !has_record {
        // SAFETY: this library is never unloaded, so the handler stays valid until exit.
        unsafe { libc::atexit(report_unmatched) };
    }
}

/// A module whose imports are to be rebound, with a bit mask of the names that match its path.
pub struct MatchedModule(u64);

impl MatchedModule {
    pub fn for_path(path: &[u8]) -> Option<Self> {
        Some(get_module_names().matching(path)).filter(|&names| names != 0).map(Self)
    }

    /// Records that an import of the module was rebound, so its names are not reported as unmatched.
    pub fn record_match(&self) {
        record::current().matched_names.fetch_or(self.0, Relaxed);
    }
}

fn get_module_names() -> Names<'static> {
    Names(MODULE_NAMES.get().map_or(&[], PathBuffer::as_bytes))
}

extern "C" fn report_unmatched() {
    for name in get_module_names().outside(record::current().matched_names.load(Relaxed)) {
        process::with_program_path(|path| {
            let (name, program) = (name.escape_ascii(), file_name(path).escape_ascii());
            print_warning(format_args!("{PREFIX}ONLY: in {program}, {name} {UNMATCHED}"));
        });
    }
}
