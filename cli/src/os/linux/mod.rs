//! Linux: processes in `/proc`, and glibc's allocator.

use std::collections::HashSet;
use std::ffi::{CStr, c_int, c_void};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use libc::pid_t;

use super::snapshot::{Snapshot, Usage};

unsafe extern "C" {
    /// Allocates from glibc directly, bypassing the library.
    #[link_name = "__libc_malloc"]
    pub safe fn allocate_foreign(size: usize) -> *mut c_void;
    safe fn malloc_trim(pad: usize) -> c_int;
}

pub fn release_free_memory() {
    malloc_trim(0);
}

pub fn get_system_build() -> String {
    // SAFETY: glibc returns a static C string.
    let glibc = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    let names = rustix::system::uname();
    let [release, build, glibc] =
        [names.release(), names.version(), glibc].map(CStr::to_string_lossy);
    format!("Linux {release} ({build}), glibc {glibc}")
}

pub fn list_pids() -> HashSet<pid_t> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Returns `None` once the process has released its address space.
pub fn take_snapshot(pid: pid_t) -> Option<Snapshot> {
    let status = Status::read(&pid.to_string())?;
    Some(Snapshot {
        name: status.get_field("Name:")?.to_owned(),
        executable: get_executable(pid),
        parent: status.get_field("PPid:")?.parse().ok()?,
        usage: get_usage(pid)?,
        bytes: status.get_bytes("VmRSS:")?,
        peak_bytes: status.get_bytes("VmHWM:")?,
    })
}

/// Returns `ru_maxrss`, the exact peak of the largest reaped process. It includes the pages that
/// `fork` copied from this process, so a value under twice that size is discarded.
pub fn get_exact_peak_bytes(usage: &libc::rusage) -> Option<u64> {
    let forked_bytes = Status::read("self")?.get_bytes("RssAnon:")?;
    Some(get_max_resident_bytes(usage)).filter(|&peak| peak > 2 * forked_bytes)
}

pub fn get_max_resident_bytes(usage: &libc::rusage) -> u64 {
    usage.ru_maxrss as u64 * 1024
}

/// Makes the kernel kill the calling process when its parent dies.
pub fn set_parent_death_signal() {
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

fn get_executable(pid: pid_t) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    // The kernel adds a suffix to the name of a file that has been deleted.
    (!path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")).then_some(path)
}

fn get_usage(pid: pid_t) -> Option<Usage> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the name, in parentheses, and may hold any byte.
    let from_third = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let field = |column: usize| from_third.split_whitespace().nth(column - 3)?.parse::<u64>().ok();
    let (minor_faults, major_faults, system_ticks) = (field(10)?, field(12)?, field(15)?);
    let system = Duration::from_secs(system_ticks) / rustix::param::clock_ticks_per_second() as u32;
    Some(Usage { cpu: get_cpu_time(pid)?, system, faults: minor_faults + major_faults })
}

fn get_cpu_time(pid: pid_t) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: `clock` and `time` are valid out-pointers.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

struct Status(String);

impl Status {
    fn read(process: &str) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{process}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn get_field(&self, label: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(label)).map(str::trim)
    }

    fn get_bytes(&self, label: &str) -> Option<u64> {
        Some(self.get_field(label)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    }
}
