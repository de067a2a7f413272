//! Linux with glibc.

pub mod changed_pages;
pub mod clock;
pub mod memory;
pub mod tls;
pub mod tunables;

pub use clock::{exact_now_ns, now_ms};

/// Avoids `sysconf`, which would make 128 KiB more of glibc resident in a small program.
pub fn page_size() -> usize {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Mixes `AT_RANDOM` into `seed`. A seccomp filter could kill the process for calling `getrandom`.
pub fn randomize(seed: &mut usize) {
    // SAFETY: `AT_RANDOM` is 0, or the address of 16 bytes that live as long as the process.
    unsafe {
        let bytes = libc::getauxval(libc::AT_RANDOM) as usize;
        if bytes != 0 {
            let words = core::ptr::with_exposed_provenance::<[usize; 2]>(bytes).read_unaligned();
            // glibc's stack canary and pointer guard: the XOR keeps the base from revealing either.
            *seed ^= words[0] ^ words[1];
        }
    }
}
