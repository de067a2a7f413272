//! The library's initializer. Until it has run, every call is forwarded.

use tinymemmgr_protocol::record::State;
use tinymemmgr_protocol::settings::{MAX_CLASS_SIZE, Settings};
use tinymemmgr_runtime::output::print_warning;
use tinymemmgr_runtime::{self as runtime, CacheMode, Options, errno};

use crate::limits::{FILTERED_LIMITS, LIMITS};
use crate::os::{hooks, process};
use crate::telemetry::{counters, record, stats};
use crate::{environment, module_filter, profile};

#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
static INITIALIZER: unsafe extern "C" fn() = initialize;

/// # Safety
/// Must be called at most once, by the dynamic loader, before `main`.
unsafe extern "C" fn initialize() {
    let saved_errno = errno::get();
    let settings = environment::read_settings(print_warning);
    hooks::prepare();
    // SAFETY: this is the initializer, which runs once. The environment strings are writable, and
    // no other thread reads them yet.
    unsafe {
        let state = if settings.off { State::SwitchedOff } else { start_pool(&settings) };
        record::set_state(state);
        if let Some(record_directory) = settings.record {
            environment::get_library_path();
            record::open(record_directory, &settings);
        }
        if settings.counts_calls() {
            stats::prepare(settings.stats);
            counters::enable();
        }
        if settings.counts_calls() || settings.record.is_some() {
            hooks::register_fork_handler(on_fork_in_child);
            libc::atexit(on_exit);
        }
        if !settings.children {
            environment::remove_from_preload(process::get_environment());
        }
        if state == State::Ready {
            let is_sampled = profile::start();
            let limits = if settings.only.is_some() { &FILTERED_LIMITS } else { &LIMITS };
            limits.enable(&settings, is_sampled);
            settings.only.inspect(|&names| module_filter::enable(names, settings.record.is_some()));
            if is_sampled || settings.only.is_some() {
                hooks::modules::start_monitoring();
            }
        }
    }
    errno::set(saved_errno);
}

/// # Safety
/// Must be called at most once, from the initializer.
unsafe fn start_pool(settings: &Settings<'_>) -> State {
    #[cfg(target_os = "macos")]
    if hooks::has_heap_debugger() {
        return State::HeapDebugger;
    }
    if hooks::has_own_allocator() {
        return State::OwnAllocator;
    }
    let cache_mode = match (settings.check, settings.counts_calls()) {
        (true, _) => CacheMode::Checked,
        (false, true) => CacheMode::SlowPathOnly,
        (false, false) => CacheMode::Fast,
    };
    let Settings { huge_pages, release_delay_ms, .. } = *settings;
    let forwards_only_large =
        settings.max_size.is_none_or(|size| size >= MAX_CLASS_SIZE) && settings.only.is_none();
    // SAFETY: `initialize` is the only caller, and calls this once.
    let is_ready = unsafe {
        runtime::start(Options { cache_mode, huge_pages, release_delay_ms })
            && hooks::attach(forwards_only_large)
    };
    if is_ready { State::Ready } else { State::Refused }
}

extern "C" fn on_fork_in_child() {
    record::reopen_after_fork();
}

/// Writes the final statistics. Other threads may still be allocating, so nothing is torn down.
extern "C" fn on_exit() {
    profile::update_heap_size();
    record::update();
    record::mark_exited();
    stats::write();
}
