//! The size limits that select a request's path. Every limit is 0 until initialization, and stays 0
//! if the pool is disabled.
//!
//! On Linux the pool replaces glibc's heap, and leaves glibc the blocks that it would map separately:
//! those grow by `mremap`, and lose any guard page when freed. So by default the limit follows glibc's
//! *mmap threshold*, which starts at 128 KiB and rises to the size of each mapped block that is freed.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use tinymemmgr_protocol::settings::{MAX_CLASS_SIZE, MAX_SIZE_LIMIT, Settings};
use tinymemmgr_runtime::Class;
use tinymemmgr_runtime::forwarded::{MAX_OVERHEAD, MIN_MAPPING_SIZE};

/// Apple's allocator zeroes blocks up to this size.
pub const MAX_ZEROED_SIZE: usize = 1024;

/// `(threshold, alignment)`, in descending order: every Apple allocator gives that alignment to
/// sizes above the threshold. Above 32 KiB the alignment is one page.
const ALIGNMENTS: &[(usize, usize)] = if cfg!(target_os = "macos") {
    &[(32 << 10, 16 << 10), (2 << 10, 512), (1 << 10, 256)]
} else {
    &[]
};

const _: () = assert!(MAX_CLASS_SIZE == Class::MAX_SIZE);

/// glibc adds the alignment and this many bytes to an aligned request, before it applies the threshold.
const ALIGNED_OVERHEAD: usize = 32;

static MMAP_THRESHOLD: AtomicUsize = AtomicUsize::new(MIN_MAPPING_SIZE);
static IS_THRESHOLD_FIXED: AtomicBool = AtomicBool::new(false);

/// Called when the program frees a forwarded block that glibc would map with `mapping_size` bytes.
#[inline(always)]
pub fn raise_mmap_threshold(mapping_size: usize) {
    if (MMAP_THRESHOLD.load(Relaxed) + 1..=MAX_SIZE_LIMIT).contains(&mapping_size)
        && !IS_THRESHOLD_FIXED.load(Relaxed)
    {
        set_mmap_threshold(mapping_size);
    }
}

/// Stops the threshold from rising, at `threshold` or else at its current value.
#[cfg(target_os = "linux")]
pub fn fix_mmap_threshold(threshold: Option<usize>) {
    IS_THRESHOLD_FIXED.store(true, Relaxed);
    threshold.into_iter().for_each(set_mmap_threshold);
}

#[cold]
fn set_mmap_threshold(threshold: usize) {
    MMAP_THRESHOLD.store(
        threshold.clamp(Class::MAX_TINY_SIZE + MAX_OVERHEAD, MAX_SIZE_LIMIT + MAX_OVERHEAD),
        Relaxed,
    );
    for limits in [&LIMITS, &FILTERED_LIMITS]
        .into_iter()
        .filter(|limits| limits.follows_threshold.load(Relaxed))
    {
        limits.set_max_size(MMAP_THRESHOLD.load(Relaxed) - MAX_OVERHEAD);
    }
}

/// Returns the alignment that the system's `malloc` guarantees for `size`.
#[inline(always)]
pub fn get_malloc_alignment(size: usize) -> usize {
    let mut thresholds = ALIGNMENTS.iter();
    thresholds.find(|&&(threshold, _)| size > threshold).map_or(16, |&(_, alignment)| alignment)
}

/// Returns whether every platform accepts `alignment`.
#[inline(always)]
pub fn is_valid_alignment(alignment: usize) -> bool {
    alignment >= size_of::<usize>() && alignment & (alignment - 1) == 0
}

/// An exclusive upper bound on sizes. Invariant: it is at most `Class::MAX_SIZE + 1`.
pub struct SizeLimit(AtomicUsize);

impl SizeLimit {
    #[inline(always)]
    pub fn get_class(&self, size: usize) -> Option<Class> {
        let class =
            || Class::for_size((size.saturating_sub(1) | (get_malloc_alignment(size) - 1)) + 1);
        // SAFETY: `size <= Class::MAX_SIZE` by the invariant. That maximum is a multiple of every
        // alignment, so the rounded size has a class too.
        let class = self.contains(size).then(|| unsafe { class().unwrap_unchecked() })?;
        // On macOS a padded block would be less aligned than Apple's.
        Some(if cfg!(target_os = "linux") { class.to_padded() } else { class })
    }

    #[inline(always)]
    pub fn contains(&self, size: usize) -> bool {
        size < self.0.load(Relaxed)
    }

    fn set_max_size(&self, size: usize) {
        self.0.store(size.min(Class::MAX_SIZE) + 1, Relaxed);
    }
}

/// The size range `1..=limit`. Invariant: the limit is at most `Class::MAX_TINY_SIZE`.
pub struct TinySizeLimit(AtomicUsize);

impl TinySizeLimit {
    #[inline(always)]
    pub fn get_class(&self, size: usize) -> Option<Class> {
        // SAFETY: `size` is in `1..=Class::MAX_TINY_SIZE` by the invariant.
        self.contains(size).then(|| unsafe { Class::for_tiny_size(size).unwrap_unchecked() })
    }

    #[inline(always)]
    pub fn contains(&self, size: usize) -> bool {
        size.wrapping_sub(1) < self.0.load(Relaxed)
    }

    fn set_max_size(&self, size: usize) {
        self.0.store(size.min(Class::MAX_TINY_SIZE), Relaxed);
    }
}

/// Aligned so that the fast paths read one cache line, which is rarely written.
#[repr(align(64))]
pub struct Limits {
    /// Sizes that the pool serves from a size class.
    pub pooled: SizeLimit,
    /// Equals `tiny` if `malloc` zeroes blocks, and is 0 otherwise.
    pub zeroed: TinySizeLimit,
    /// Equals `tiny` if `malloc` does not zero blocks, else 0. It saves `malloc` a branch.
    pub unzeroed: TinySizeLimit,
    /// Pooled sizes that `calloc` zeroes inline.
    pub tiny: TinySizeLimit,
    /// The fast path's limit for sizes above `tiny`: `pooled`, or 0 if the profiler is enabled.
    pub medium: SizeLimit,
    /// Whether `realloc` takes its slow path even if the block can be resized in place.
    pub forces_slow_realloc: AtomicBool,
    /// Whether `realloc` always moves a block, so that the pool can check the old one as it is freed.
    pub forces_realloc_move: AtomicBool,
    /// Whether `medium` stays 0.
    is_sampled: AtomicBool,
    follows_threshold: AtomicBool,
    serves_large_blocks: AtomicBool,
    /// The maximum size with or without a class.
    max_size: AtomicUsize,
}

/// The limits of the interposed entry points.
pub static LIMITS: Limits = Limits::disabled();
/// The limits of the modules that `TINYMEMMGR_ONLY` names. At most one of the two sets is enabled.
pub static FILTERED_LIMITS: Limits = Limits::disabled();

/// Forwards every later request to the system allocator.
#[cfg(target_os = "macos")]
pub fn disable_all() {
    for limits in [&LIMITS, &FILTERED_LIMITS] {
        let max_sizes = [
            &limits.pooled.0,
            &limits.medium.0,
            &limits.zeroed.0,
            &limits.unzeroed.0,
            &limits.tiny.0,
        ];
        max_sizes.iter().for_each(|max_size| max_size.store(0, Relaxed));
    }
}

impl Limits {
    const fn disabled() -> Self {
        Self {
            pooled: SizeLimit(AtomicUsize::new(0)),
            zeroed: TinySizeLimit(AtomicUsize::new(0)),
            unzeroed: TinySizeLimit(AtomicUsize::new(0)),
            tiny: TinySizeLimit(AtomicUsize::new(0)),
            medium: SizeLimit(AtomicUsize::new(0)),
            forces_slow_realloc: AtomicBool::new(false),
            forces_realloc_move: AtomicBool::new(false),
            is_sampled: AtomicBool::new(false),
            follows_threshold: AtomicBool::new(false),
            serves_large_blocks: AtomicBool::new(false),
            max_size: AtomicUsize::new(0),
        }
    }

    /// Whether `malloc` zeroes a pooled block of `size` bytes. `size` may be 0.
    #[inline(always)]
    pub fn should_zero(&self, size: usize) -> bool {
        self.zeroed.contains(size.max(1))
    }

    /// Returns whether a request is within the maximum size, which may also apply to its alignment.
    #[inline(always)]
    pub fn is_within_max_size(&self, size: usize, alignment: usize) -> bool {
        let is_padded = alignment > 16 && self.follows_threshold.load(Relaxed);
        let padding = if is_padded { alignment.saturating_add(ALIGNED_OVERHEAD) } else { 0 };
        size.saturating_add(padding) <= self.max_size.load(Relaxed)
    }

    /// Returns whether the pool serves a request as a large block, which has no class.
    #[inline(always)]
    pub fn is_large(&self, size: usize, alignment: usize) -> bool {
        cfg!(target_os = "linux")
            && (size > Class::MAX_SIZE || alignment > Class::MAX_ALIGNMENT)
            && self.serves_large_blocks.load(Relaxed)
            && self.is_within_max_size(size, alignment)
            && is_valid_alignment(alignment)
            && alignment <= MAX_SIZE_LIMIT
    }

    /// Routes later requests of up to `settings.max_size` bytes to the pool.
    pub fn enable(&self, settings: &Settings<'_>, is_sampled: bool) {
        let follows_threshold = cfg!(target_os = "linux") && settings.max_size.is_none();
        let default_size = if follows_threshold {
            MMAP_THRESHOLD.load(Relaxed) - MAX_OVERHEAD
        } else {
            MAX_SIZE_LIMIT
        };
        let max_size = settings.max_size.unwrap_or(default_size);
        if max_size == 0 {
            return;
        }
        let max_tiny_size = max_size.min(MAX_ZEROED_SIZE);
        self.follows_threshold.store(follows_threshold, Relaxed);
        self.is_sampled.store(is_sampled, Relaxed);
        // Checked mode has no checks for large blocks, whereas glibc has some.
        self.serves_large_blocks
            .store((follows_threshold || max_size > Class::MAX_SIZE) && !settings.check, Relaxed);
        self.forces_realloc_move.store(settings.check, Relaxed);
        self.forces_slow_realloc.store(settings.check || is_sampled, Relaxed);
        if settings.zero {
            self.zeroed.set_max_size(max_tiny_size);
        } else {
            self.unzeroed.set_max_size(max_tiny_size);
        }
        self.tiny.set_max_size(max_tiny_size);
        self.set_max_size(max_size);
    }

    fn set_max_size(&self, size: usize) {
        self.pooled.set_max_size(size);
        if !self.is_sampled.load(Relaxed) {
            self.medium.set_max_size(size);
        }
        self.max_size.store(size, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_limits(max_size: usize, zero: bool, is_sampled: bool) -> Limits {
        let limits = Limits::disabled();
        limits
            .enable(&Settings { max_size: Some(max_size), zero, ..Settings::DEFAULT }, is_sampled);
        limits
    }

    #[test]
    fn max_size_zero_disables_pooling() {
        let limits = create_limits(0, true, false);
        assert!(!limits.pooled.contains(0) && !limits.tiny.contains(1) && !limits.should_zero(0));
    }

    #[test]
    fn every_pooled_size_maps_to_a_large_enough_aligned_class() {
        let limits = create_limits(MAX_CLASS_SIZE, false, false);
        for size in 0..=MAX_CLASS_SIZE {
            let block_size = limits.pooled.get_class(size).unwrap().size();
            assert!(
                block_size >= size && block_size.is_multiple_of(get_malloc_alignment(size)),
                "{size}"
            );
        }
        assert!(limits.pooled.get_class(MAX_CLASS_SIZE + 1).is_none());
    }

    #[test]
    fn zeroing_covers_sizes_from_zero_to_its_limit() {
        let (on, off) = (create_limits(4096, true, false), create_limits(4096, false, false));
        let sizes = [0, 1, MAX_ZEROED_SIZE, MAX_ZEROED_SIZE + 1];
        assert_eq!(sizes.map(|size| on.should_zero(size)), [true, true, true, false]);
        assert_eq!(sizes.map(|size| off.should_zero(size)), [false; 4]);
        assert!(off.unzeroed.contains(1) && !on.unzeroed.contains(1));
    }

    #[test]
    fn sampling_disables_the_medium_fast_path() {
        let (unsampled, sampled) =
            (create_limits(4096, false, false), create_limits(4096, false, true));
        assert!(unsampled.medium.contains(4096) && !unsampled.medium.contains(4097));
        assert!(sampled.pooled.contains(4096) && !sampled.medium.contains(4096));
    }
}
