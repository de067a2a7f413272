//! What `TINYMEMMGR_STATS` writes at exit.

use core::ffi::c_int;
use core::fmt::{self, Write};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicU64};

use spin::Once;
use spin::mutex::SpinMutex;
use tinymemmgr_protocol::record::{Record, State};
use tinymemmgr_protocol::settings::Stats;
use tinymemmgr_runtime::output::{Output, print_warning};
use tinymemmgr_runtime::{Class, POOL, alloc, errno};

use crate::path_buffer::PathBuffer;
use crate::telemetry::{MIN_SPARE_DESCRIPTOR, record};

/// Unset unless JSON is requested.
static JSON_PATH: Once<PathBuffer> = Once::new();
/// A copy of stderr, which many programs close before they exit, or -1 unless a summary is requested.
static SUMMARY_DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static SUMMARY_INODE: AtomicU64 = AtomicU64::new(0);

/// Only start-up calls this.
pub fn prepare(stats: Stats<'_>) {
    match stats {
        Stats::Off => {}
        Stats::Summary => {
            // SAFETY: duplicating a descriptor touches no memory.
            let copy = unsafe {
                libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, MIN_SPARE_DESCRIPTOR)
            };
            let descriptor = copy.max(libc::STDERR_FILENO);
            SUMMARY_INODE.store(get_inode(descriptor).unwrap_or(0), Relaxed);
            SUMMARY_DESCRIPTOR.store(descriptor, Relaxed);
        }
        Stats::Json(path) => _ = JSON_PATH.call_once(|| PathBuffer::absolute(path)),
    }
}

/// A closed pipe or a limit on files' sizes fails a write, and does not end the program.
pub fn write() {
    if SUMMARY_DESCRIPTOR.load(Relaxed) < 0 && !JSON_PATH.is_completed() {
        return;
    }
    // SAFETY: zeros are a valid `sigaction`, and each signal gets back the action that it had.
    unsafe {
        let ignore = libc::sigaction { sa_sigaction: libc::SIG_IGN, ..core::mem::zeroed() };
        let mut saved = [libc::SIGPIPE, libc::SIGXFSZ].map(|signal| (signal, ignore));
        saved.iter_mut().for_each(|(signal, old)| _ = libc::sigaction(*signal, &ignore, old));
        write_outputs();
        saved.iter().for_each(|(signal, old)| _ = libc::sigaction(*signal, old, null_mut()));
    }
}

fn write_outputs() {
    let record = record::current();
    let descriptor = SUMMARY_DESCRIPTOR.load(Relaxed);
    if descriptor >= 0 {
        // The program may have closed our copy, and opened a file of its own under that number.
        let is_ours = get_inode(descriptor) == Some(SUMMARY_INODE.load(Relaxed));
        let mut out = Output::new(if is_ours { descriptor } else { libc::STDERR_FILENO });
        let _ = write_summary(&mut out, record);
    }
    if let Some(pattern) = JSON_PATH.get().map(PathBuffer::as_bytes)
        && let Err(error) = write_json(pattern, record)
    {
        // SAFETY: `strerror` returns a C string.
        let reason = unsafe { core::ffi::CStr::from_ptr(libc::strerror(error)) }.to_bytes();
        let (path, reason) = (pattern.escape_ascii(), reason.escape_ascii());
        print_warning(format_args!("cannot write TINYMEMMGR_STATS={path}: {reason}"));
    }
}

fn write_summary(out: &mut Output, record: &Record) -> fmt::Result {
    writeln!(out, "tinymemmgr: process {}", get_pid())?;
    if let Some(reason) = record.state().and_then(State::get_off_reason) {
        writeln!(out, "  not pooled: {reason}")?;
    }
    for (name, value) in get_totals(record) {
        writeln!(out, "  {name:<22}{value:>14}")?;
    }
    Ok(())
}

/// Appends `pattern` to `path`, with each `%p` replaced by `pid`.
fn expand_pattern(path: &mut PathBuffer, mut pattern: &[u8], pid: u64) {
    while let [first, rest @ ..] = pattern {
        pattern = match pattern.strip_prefix(b"%p") {
            Some(rest) => {
                path.push_number(pid);
                rest
            }
            None => {
                path.push(&[*first]);
                rest
            }
        };
    }
}

/// The error is an `errno`.
fn write_json(pattern: &[u8], record: &Record) -> Result<(), c_int> {
    static PATH: SpinMutex<PathBuffer> = SpinMutex::new(PathBuffer::EMPTY);
    let mut path = PATH.try_lock().ok_or(libc::EBUSY)?;
    expand_pattern(path.clear(), pattern, get_pid());
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC | libc::O_CLOEXEC;
    // SAFETY: the path is a C string.
    let file =
        unsafe { libc::open(path.as_c_str().ok_or(libc::ENAMETOOLONG)?.as_ptr(), flags, 0o666) };
    if file < 0 {
        return Err(errno::get());
    }
    let result = format_json(&mut Output::new(file), record).map_err(|_| errno::get());
    // SAFETY: `file` is open, and is not used again.
    unsafe { libc::close(file) };
    result
}

fn format_json(out: &mut Output, record: &Record) -> fmt::Result {
    writeln!(out, "{{\n  \"pid\": {},", get_pid())?;
    if let Some(reason) = record.state().and_then(State::get_off_reason) {
        writeln!(out, "  \"off_reason\": \"{reason}\",")?;
    }
    for (name, value) in get_totals(record) {
        writeln!(out, "  \"{name}\": {value},")?;
    }
    write!(out, "  \"classes\": [")?;
    let mut separator = "";
    for (class, entry) in Class::all().zip(&record.classes[1..]) {
        let allocations = entry.pooled_allocations.load(Relaxed);
        if allocations > 0 {
            write!(
                out,
                "{separator}\n    {{\"size\": {}, \"pooled_allocations\": {allocations}, \
                 \"live_bytes\": {}, \"peak_bytes\": {}, \"released_bytes\": {}}}",
                class.size(),
                entry.live_bytes.load(Relaxed),
                entry.peak_bytes.load(Relaxed),
                POOL.released_bytes(Some(class)),
            )?;
            separator = ",";
        }
    }
    writeln!(out, "\n  ]\n}}")?;
    out.flush()
}

fn get_totals(record: &Record) -> [(&'static str, u64); 10] {
    [
        ("pooled_allocations", record.pooled_allocations()),
        ("forwarded_allocations", record.forwarded_allocations.load(Relaxed)),
        ("contended_allocations", alloc::contended_allocations()),
        ("foreign_frees", record.foreign_frees.load(Relaxed)),
        ("live_bytes", record.live_bytes.load(Relaxed)),
        ("peak_bytes", record.peak_bytes.load(Relaxed)),
        ("released_bytes", record.released_bytes.load(Relaxed)),
        ("advised_bytes", POOL.advised_bytes() as u64),
        ("resident_bytes", record.resident_bytes.load(Relaxed)),
        ("peak_resident_bytes", record.peak_resident_bytes.load(Relaxed)),
    ]
}

fn get_pid() -> u64 {
    // SAFETY: `getpid` has no preconditions.
    unsafe { libc::getpid() as u64 }
}

fn get_inode(descriptor: c_int) -> Option<u64> {
    // SAFETY: `status` is plain data, and writable.
    unsafe {
        let mut status: libc::stat = core::mem::zeroed();
        (libc::fstat(descriptor, &raw mut status) == 0).then_some(status.st_ino)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_percent_p_becomes_the_process_id() {
        for (pattern, expected) in [("/%p/a-%p.json", "/42/a-42.json"), ("%%p%q%", "%42%q%")] {
            let mut path = PathBuffer::EMPTY;
            expand_pattern(&mut path, pattern.as_bytes(), 42);
            assert_eq!(path.as_bytes(), expected.as_bytes());
        }
    }
}
