//! macOS: processes through libproc, and libmalloc's default zone.

pub mod sysctl;

use std::collections::HashSet;
use std::ffi::{OsString, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{mem, ptr};

use libc::pid_t;

use super::snapshot::{Snapshot, Usage};

const PROC_FLAG_INEXIT: u32 = 4;

unsafe extern "C" {
    fn malloc_zone_pressure_relief(zone: *mut libc::malloc_zone_t, goal: usize) -> usize;
}

/// Allocates through the default zone's `malloc` callback, bypassing the library.
pub extern "C" fn allocate_foreign(size: usize) -> *mut c_void {
    type Callback = extern "C" fn(*mut libc::malloc_zone_t, usize) -> *mut c_void;
    // SAFETY: the default zone is never destroyed, and its fourth word is the `malloc` callback.
    unsafe {
        let zone = libc::malloc_default_zone();
        zone.cast::<Callback>().add(3).read()(zone, size)
    }
}

pub fn release_free_memory() {
    // SAFETY: a null zone means all zones.
    unsafe { malloc_zone_pressure_relief(ptr::null_mut(), 0) };
}

pub fn get_system_build() -> String {
    let [version, build] = [c"kern.osproductversion", c"kern.osversion"].map(|name| {
        let value: [u8; 32] = sysctl::read(name).unwrap_or_default();
        String::from_utf8_lossy(&value).trim_end_matches('\0').to_owned()
    });
    format!("macOS {version} ({build})")
}

pub fn list_pids() -> HashSet<pid_t> {
    // SAFETY: with a null buffer, the call only returns the count.
    let pid_count = unsafe { libc::proc_listallpids(ptr::null_mut(), 0) };
    let mut pids: Vec<pid_t> = vec![0; pid_count.max(0) as usize + 64];
    let capacity = size_of_val(&pids[..]) as c_int;
    // SAFETY: the buffer has `capacity` bytes.
    let count = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), capacity) };
    pids.into_iter().take(count.max(0) as usize).collect()
}

/// Returns `None` once the process is exiting, since its memory is freed before it ends. The exit
/// flag is read last, so that it covers the other values.
pub fn take_snapshot(pid: pid_t) -> Option<Snapshot> {
    // SAFETY: zeros are valid for these structs, and each flavor matches its struct.
    let (task, usage, info) = unsafe {
        let task = read_info::<libc::proc_taskinfo>(pid, libc::PROC_PIDTASKINFO);
        let mut usage: libc::rusage_info_v4 = mem::zeroed();
        let status = libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V4, (&raw mut usage).cast());
        let usage = (status == 0).then_some(usage)?;
        (task, usage, read_info::<libc::proc_bsdinfo>(pid, libc::PROC_PIDTBSDINFO)?)
    };
    (info.pbi_status != libc::SZOMB && info.pbi_flags & PROC_FLAG_INEXIT == 0).then_some(())?;
    let name: Vec<u8> = info.pbi_comm.iter().map(|&c| c as u8).take_while(|&c| c != 0).collect();
    Some(Snapshot {
        name: String::from_utf8_lossy(&name).into_owned(),
        executable: get_executable(pid),
        parent: info.pbi_ppid as pid_t,
        usage: Usage {
            cpu: convert_ticks(usage.ri_user_time + usage.ri_system_time),
            system: convert_ticks(usage.ri_system_time),
            faults: task.map_or(0, |task| task.pti_faults.max(0) as u64),
        },
        bytes: usage.ri_phys_footprint,
        peak_bytes: usage.ri_lifetime_max_phys_footprint,
    })
}

/// # Safety
/// `T` is the C struct that `proc_pidinfo` writes for `flavor`.
unsafe fn read_info<T>(pid: pid_t, flavor: c_int) -> Option<T> {
    let (mut info, size) = (mem::MaybeUninit::<T>::zeroed(), size_of::<T>() as c_int);
    // SAFETY: the buffer has `size` bytes, and zeros are valid for a C struct.
    unsafe {
        (libc::proc_pidinfo(pid, flavor, 0, info.as_mut_ptr().cast(), size) > 0)
            .then(|| info.assume_init())
    }
}

fn get_executable(pid: pid_t) -> Option<PathBuf> {
    let mut path = vec![0_u8; libc::PROC_PIDPATHINFO_MAXSIZE as usize];
    // SAFETY: the pointer and length are `path`'s.
    let length = unsafe { libc::proc_pidpath(pid, path.as_mut_ptr().cast(), path.len() as u32) };
    path.truncate(length.max(0) as usize);
    (length > 0).then(|| OsString::from_vec(path).into())
}

/// `ru_maxrss` is the resident size, which differs from the footprint.
pub fn get_exact_peak_bytes(_: &libc::rusage) -> Option<u64> {
    None
}

pub fn get_max_resident_bytes(usage: &libc::rusage) -> u64 {
    usage.ru_maxrss as u64
}

/// Darwin has no `PR_SET_PDEATHSIG`, so the signal monitor kills the child instead.
pub fn set_parent_death_signal() {}

/// Converts hardware ticks. Under Rosetta, `mach_timebase_info` reports an Intel Mac's ticks, which
/// are 42 times shorter, so the rate comes from `hw.tbfrequency`.
fn convert_ticks(ticks: u64) -> Duration {
    static TICKS_PER_SECOND: LazyLock<u64> = LazyLock::new(|| {
        sysctl::read(c"hw.tbfrequency").filter(|&rate| rate != 0).unwrap_or(1_000_000_000)
    });
    Duration::from_secs_f64(ticks as f64 / *TICKS_PER_SECOND as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::time::{ClockId, clock_gettime};

    #[test]
    fn a_snapshots_cpu_time_is_in_the_clocks_unit() {
        let clock = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        while clock() < Duration::from_millis(100) {}
        let (before, found, after) = (clock(), take_snapshot(std::process::id() as pid_t), clock());
        assert!((before / 2..after * 2).contains(&found.unwrap().usage.cpu));
    }
}
