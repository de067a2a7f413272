//! The heap profile: a sample of the program's allocations, each with its call stack.
//!
//! A sampled block comes from the system's allocator, so its free takes a slow path too. Nothing here
//! waits for a lock or allocates.

#[cfg(any(test, target_os = "macos"))]
mod compact_unwind;
mod dwarf;
mod images;
mod live_samples;
mod readable;
mod sampler;
mod unwind_rule;
mod unwinder;

use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use spin::mutex::SpinMutex;
use tinymemmgr_protocol::profile::{Profile, SIZE_BINS, Sample};
use tinymemmgr_runtime::{Class, POOL, errno, now_ms};

pub use self::images::Image;
use self::live_samples::LiveSamples;
use self::unwinder::Unwinder;
use crate::path_buffer::PathBuffer;
use crate::telemetry::record;

const _: () = assert!(Class::MALLOC_COUNT + usize::BITS as usize <= SIZE_BINS);

/// The cost of a sample with cold caches: fixed, per frame, and per trigger that preceded it.
const SAMPLE_COST_NS: u64 = 1000;
const FRAME_COST_NS: u64 = 60;
const TRIGGER_COST_NS: u64 = 100;

/// All zeros is new.
struct Sampler {
    started_at_ms: AtomicU64,
    live: LiveSamples,
    unwinder: Unwinder,
}

impl Sampler {
    fn elapsed_ms(&self) -> u64 {
        now_ms().saturating_sub(self.started_at_ms.load(Relaxed))
    }
}

/// Null, or a mapping that is never unmapped (Release, then Acquire).
static SAMPLER: AtomicPtr<Sampler> = AtomicPtr::new(null_mut());

/// Starts sampling and returns `true` if the record has a profile.
pub fn start() -> bool {
    let sampler =
        record::profile().and_then(|_| record::map_memory(size_of::<Sampler>(), None).ok());
    SAMPLER.store(sampler.unwrap_or(null_mut()).cast(), Release);
    let Some((sampler, profile)) = get_state() else { return false };
    profile.started_at.store(record::get_unix_time_ns(), Relaxed);
    sampler.started_at_ms.store(now_ms(), Relaxed);
    unwinder::prepare();
    sampler.live.prefault();
    sampler.unwinder.prefault();
    readable::record_main_thread();
    sampler::enable();
    true
}

#[inline(always)]
pub fn is_on() -> bool {
    sampler::is_enabled()
}

/// Registers a module before any of its code runs. The loader's lock serializes the calls.
pub fn add_module(path: &[u8], image: Image) {
    static PATH: SpinMutex<PathBuffer> = SpinMutex::new(PathBuffer::EMPTY);
    if let Some((sampler, profile)) = get_state() {
        let mut buffer = PATH.try_lock();
        let absolute_path = buffer.as_mut().map(|buffer| &*buffer.set_absolute(path));
        #[cfg(target_os = "linux")]
        let module_count = profile.modules().count();
        let path = absolute_path.map_or(path, PathBuffer::as_bytes);
        let id = profile.add_module(path, image.identity, image.identity_offset());
        #[cfg(target_os = "linux")]
        if id > Some(module_count) && image.may_unload {
            absolute_path.and_then(PathBuffer::as_c_str).inspect(|path| keep_open(path));
        }
        sampler.unwinder.add(image, id.unwrap_or(0));
    }
}

/// Leaves a module's file open, so that the command can read it through `/proc` even if the program
/// deletes it right after `dlopen`.
#[cfg(target_os = "linux")]
fn keep_open(path: &core::ffi::CStr) {
    use crate::telemetry::MIN_SPARE_DESCRIPTOR;
    const MAX_OPEN_FILES: u64 = 64;
    static OPEN_FILE_COUNT: AtomicU64 = AtomicU64::new(0);
    if tinymemmgr_protocol::modules::is_system_library(path.to_bytes())
        || tinymemmgr_runtime::is_sandboxed()
        || OPEN_FILE_COUNT.fetch_add(1, Relaxed) >= MAX_OPEN_FILES
    {
        return;
    }
    // SAFETY: `path` is a C string. If `open` fails, the other calls fail with `EBADF`.
    unsafe {
        let file = libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC);
        libc::fcntl(file, libc::F_DUPFD_CLOEXEC, MIN_SPARE_DESCRIPTOR);
        libc::close(file);
    }
}

/// An allocation that was selected as a sample.
pub struct SampleDecision {
    interval: u64,
}

/// `has_tried_cache` says that the call has asked the thread's cache for a tiny block.
#[inline(always)]
pub fn decide_sample(size: usize, has_tried_cache: bool) -> Option<SampleDecision> {
    let select = || sampler::select(size.max(Sample::MIN_SIZE as usize), has_tried_cache);
    is_on().then(select)?.map(|interval| SampleDecision { interval })
}

impl SampleDecision {
    /// `is_pooled` says that the pool serves such requests.
    #[inline(never)]
    pub fn record(self, block: *mut c_void, size: usize, is_pooled: bool) {
        let Some((sampler, profile)) = get_state() else { return };
        let (stack, depth) = errno::preserve(|| {
            sampler
                .unwinder
                .with_callers(|frames| (profile.intern_stack(frames, is_pooled), frames.len()))
        });
        let (size_bin, max_size) = Class::for_size(size).map_or_else(
            || (Class::MALLOC_COUNT + (size - 1).ilog2() as usize, size.next_power_of_two()),
            |class| (class.index(), class.size()),
        );
        let size = size as u64;
        let sample = Sample { stack, size_bin: size_bin as u8, size, interval: self.interval };
        profile.record_allocation(sample, max_size as u64);
        // The previous block at this address may have been freed without passing through this
        // library.
        remove_sample(block);
        if sampler.live.insert(block.addr(), sample) {
            set_live(sampler, profile, sample, true);
        }
        let trigger_count = Class::MAX_TINY_SIZE as u64 / size.max(Sample::MIN_SIZE);
        sampler::add_overhead(
            SAMPLE_COST_NS + depth as u64 * FRAME_COST_NS + trigger_count * TRIGGER_COST_NS,
        );
    }
}

/// Call it before `block` is freed to the system's allocator. Returns `block`.
#[inline(always)]
pub fn record_free(block: *mut c_void) -> *mut c_void {
    if is_on() {
        remove_sample(block);
    }
    block
}

/// Whether `block` is a sample that the pool would otherwise have served.
pub fn is_sampled_block(block: *const c_void) -> bool {
    get_state().is_some_and(|(sampler, profile)| {
        sampler.live.get(block.addr()).is_some_and(|sample| profile.is_pooled(sample.stack.into()))
    })
}

/// Updates the elapsed time and the heap's size, at most once per clock tick.
#[inline(always)]
pub fn update_heap_size() {
    if is_on()
        && let Some((sampler, profile)) = get_state()
    {
        let elapsed_ms = sampler.elapsed_ms();
        if elapsed_ms > profile.elapsed_ms.load(Relaxed) {
            update_totals(profile, elapsed_ms);
            record::update();
        }
    }
}

#[inline(never)]
fn remove_sample(block: *mut c_void) {
    if let Some((sampler, profile)) = get_state()
        && let Some(sample) = sampler.live.remove(block.addr())
    {
        set_live(sampler, profile, sample, false);
    }
}

fn set_live(sampler: &Sampler, profile: &Profile, sample: Sample, is_live: bool) {
    let elapsed_ms = sampler.elapsed_ms();
    profile.set_live(sample, is_live, elapsed_ms);
    update_totals(profile, elapsed_ms);
}

#[inline(never)]
fn update_totals(profile: &Profile, elapsed_ms: u64) {
    profile.elapsed_ms.store(elapsed_ms, Relaxed);
    profile.update_heap_size(POOL.usage().held_bytes, elapsed_ms);
    sampler::update_interval(profile.get_stats(&profile.total).live_bytes);
}

fn get_state() -> Option<(&'static Sampler, &'static Profile)> {
    // SAFETY: `SAMPLER` is null, or points to a mapping that is never unmapped.
    unsafe { SAMPLER.load(Acquire).as_ref() }.zip(record::profile())
}
