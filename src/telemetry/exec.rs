//! Records the programs that this process executes. One that does not load the library leaves no
//! record, and the launcher would otherwise take its shell for the game.
//!
//! This may run in a signal handler, after a `vfork` or in a sandbox, so it only writes to a file
//! that is already mapped.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_protocol::record::{Exec, is_system_tool};

use crate::environment;
use crate::telemetry::record;

/// A program that is about to start.
pub struct Attempt {
    exec: &'static Exec,
    /// For a child, the counter to decrement if the attempt fails.
    count: Option<&'static core::sync::atomic::AtomicU64>,
}

impl Attempt {
    /// `pid` is the process that will run the program, or 0 if that is not known yet.
    ///
    /// # Safety
    /// `path` is null or a C string, and `variables` is as for [`environment::iter_entries`].
    pub unsafe fn begin(
        pid: impl FnOnce() -> libc::pid_t,
        path: *const c_char,
        variables: *const *const c_char,
    ) -> Option<Self> {
        let record = record::nearest_file().filter(|_| !path.is_null())?;
        // SAFETY: `path` is a C string, and `variables` is a valid environment array.
        let (path, keeps_library) =
            unsafe { (CStr::from_ptr(path).to_bytes(), environment::preloads_library(variables)) };
        let pid = pid() as u64;
        let attempt = if pid == record.pid.load(Relaxed) {
            Self { exec: &record.successor, count: None }
        } else if !environment::is_inherited_by_children()
            || (keeps_library && is_system_tool(path))
        {
            return None;
        } else {
            let index = record.children_started.fetch_add(1, Relaxed) as usize;
            let exec = &record.children[index % record.children.len()];
            Self { exec, count: Some(&record.children_started) }
        };
        attempt.exec.pid.store(0, Relaxed);
        attempt.exec.program.set(path);
        attempt.exec.keeps_library.store(keeps_library.into(), Relaxed);
        attempt.exec.at.store(record::get_unix_time_ns(), Relaxed);
        attempt.exec.pid.store(pid, Relaxed);
        Some(attempt)
    }

    #[cfg(target_os = "macos")]
    pub fn started_as(self, pid: libc::pid_t) {
        self.exec.pid.store(pid as u64, Relaxed);
    }

    /// A `PATH` search fails many times, and must not evict the earlier children's entries.
    pub fn failed(self) {
        self.exec.pid.store(0, Relaxed);
        self.count.inspect(|count| _ = count.fetch_sub(1, Relaxed));
    }
}

/// Records the program, and calls `exec`, which returns only if it fails.
///
/// # Safety
/// As for [`Attempt::begin`].
pub unsafe fn with_exec_recorded<R>(
    path: *const c_char,
    variables: *const *const c_char,
    exec: impl FnOnce() -> R,
) -> R {
    // SAFETY: `path` and `variables` meet `begin`'s contract, and `getpid` has no preconditions.
    let attempt = unsafe { Attempt::begin(|| libc::getpid(), path, variables) };
    let result = exec();
    attempt.into_iter().for_each(Attempt::failed);
    result
}
