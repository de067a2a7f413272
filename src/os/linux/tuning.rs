//! Applies glibc's allocator settings, from `mallopt` and the environment, to the pool as well.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{M_MMAP_MAX, M_MMAP_THRESHOLD, M_TOP_PAD, M_TRIM_THRESHOLD};
use tinymemmgr_runtime::{POOL, read_malloc_tunable};

use super::next;
use crate::limits;

/// Each parameter with its tunable and its variable. Setting any of them fixes the mmap threshold.
const PARAMETERS: [(c_int, &str, &CStr); 4] = [
    (M_TRIM_THRESHOLD, "trim_threshold", c"MALLOC_TRIM_THRESHOLD_"),
    (M_TOP_PAD, "top_pad", c"MALLOC_TOP_PAD_"),
    (M_MMAP_THRESHOLD, "mmap_threshold", c"MALLOC_MMAP_THRESHOLD_"),
    (M_MMAP_MAX, "mmap_max", c"MALLOC_MMAP_MAX_"),
];

static TRIM_THRESHOLD: AtomicUsize = AtomicUsize::new(0);
static TOP_PAD: AtomicUsize = AtomicUsize::new(0);
static IS_MMAP_DISABLED: AtomicBool = AtomicBool::new(false);

/// Has an effect only once, since another library's initializer may call `mallopt` before ours runs.
pub fn apply_environment() {
    static IS_APPLIED: AtomicBool = AtomicBool::new(false);
    if !IS_APPLIED.swap(true, Relaxed) {
        for (parameter, tunable, variable) in PARAMETERS {
            read_malloc_tunable(tunable, Some(variable)).inspect(|&value| apply(parameter, value));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn mallopt(parameter: c_int, value: c_int) -> c_int {
    apply_environment();
    let result = next::MALLOPT.get()(parameter, value);
    if result != 0 {
        // glibc sign-extends too, so -1 means no limit.
        apply(parameter, value as usize);
    }
    result
}

fn apply(parameter: c_int, value: usize) {
    match parameter {
        M_TRIM_THRESHOLD => TRIM_THRESHOLD.store(value, Relaxed),
        M_TOP_PAD => TOP_PAD.store(value, Relaxed),
        M_MMAP_MAX => IS_MMAP_DISABLED.store(value == 0, Relaxed),
        M_MMAP_THRESHOLD => {}
        _ => return,
    }
    POOL.set_retained_bytes(TRIM_THRESHOLD.load(Relaxed).max(TOP_PAD.load(Relaxed)));
    let threshold = IS_MMAP_DISABLED.load(Relaxed).then_some(usize::MAX);
    limits::fix_mmap_threshold(threshold.or((parameter == M_MMAP_THRESHOLD).then_some(value)));
}
