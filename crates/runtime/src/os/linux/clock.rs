//! Reads clocks through the vDSO. A program may replace `clock_gettime` with code that locks and allocates.

use core::ffi::{CStr, c_int};
use core::ptr::with_exposed_provenance;

use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym, clockid_t, timespec};
use spin::Once;

const NAME: &CStr =
    if cfg!(target_arch = "x86_64") { c"__vdso_clock_gettime" } else { c"__kernel_clock_gettime" };
const SHT_DYNSYM: u32 = 11;

type ClockGettime = unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int;

static CLOCK_GETTIME: Once<Option<ClockGettime>> = Once::new();

/// Called at start-up. Until then, and in a process without a vDSO, clocks are read by a system call.
pub fn initialize() {
    CLOCK_GETTIME.call_once(find_clock_gettime);
}

#[inline]
pub fn now_ms() -> u64 {
    read_clock_ns(libc::CLOCK_MONOTONIC_COARSE) / 1_000_000
}

/// With some clock sources this takes a system call, which a sandbox may forbid. The coarse clock never
/// does, and lags by at most 10 ms.
pub fn exact_now_ns() -> u64 {
    let is_sandboxed = super::memory::is_sandboxed();
    read_clock_ns(if is_sandboxed { libc::CLOCK_MONOTONIC_COARSE } else { libc::CLOCK_MONOTONIC })
}

#[inline]
fn read_clock_ns(clock: clockid_t) -> u64 {
    let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe {
        match CLOCK_GETTIME.get() {
            Some(Some(clock_gettime)) => _ = clock_gettime(clock, &raw mut time),
            _ => _ = libc::syscall(libc::SYS_clock_gettime, clock as usize, &raw mut time),
        }
    }
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn find_clock_gettime() -> Option<ClockGettime> {
    // SAFETY: the kernel maps the vDSO's whole ELF file, section headers included, at `base`.
    unsafe {
        let base = libc::getauxval(libc::AT_SYSINFO_EHDR) as usize;
        let get_pointer = |offset: u64| with_exposed_provenance::<u8>(base + offset as usize);
        let header = get_pointer(0).cast::<Elf64_Ehdr>().as_ref()?;
        let sections: &[Elf64_Shdr] =
            core::slice::from_raw_parts(get_pointer(header.e_shoff).cast(), header.e_shnum.into());
        let table = sections.iter().find(|section| section.sh_type == SHT_DYNSYM)?;
        let names = get_pointer(sections.get(table.sh_link as usize)?.sh_offset);
        let count = table.sh_size as usize / size_of::<Elf64_Sym>();
        let symbols: &[Elf64_Sym] =
            core::slice::from_raw_parts(get_pointer(table.sh_offset).cast(), count);
        let symbol = symbols
            .iter()
            .find(|symbol| CStr::from_ptr(names.add(symbol.st_name as usize).cast()) == NAME)?;
        let function = get_pointer(symbol.st_value - table.sh_addr + table.sh_offset);
        Some(core::mem::transmute::<*const u8, ClockGettime>(function))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vdso_clock_agrees_with_system_call() {
        let before = exact_now_ns();
        initialize();
        assert!(matches!(CLOCK_GETTIME.get(), Some(Some(_))));
        assert!((before..before + 60_000_000_000).contains(&exact_now_ns()));
    }
}
