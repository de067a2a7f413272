//! Selects allocations at random, each with a probability in proportion to its size.
//!
//! A tiny block is selected in two steps, so that the fast path pays nothing. The thread's countdown
//! is shortened to end at a *trigger*, which every pop has the same probability of being. That call
//! then draws by its size. Any other call is on a slow path already, and draws at once.

use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use oorandom::Rand32;
use tinymemmgr_runtime::{self as runtime, Bins, Class, now_ms};

const MIN_INTERVAL: u64 = 16 << 10;
const MAX_INTERVAL: u64 = 64 << 20;
/// Sampling may take one part in this many of one processor's time.
const OVERHEAD_DIVISOR: u64 = 400;
/// The interval doubles for each such period by which [`OVERHEAD_DEADLINE_NS`] lies ahead.
const DOUBLING_PERIOD_NS: u64 = 600_000_000;
/// The interval is at least the heap's size over this, which bounds the number of live samples.
const SAMPLES_PER_HEAP: u64 = 8 << 10;

/// The mean bytes between samples: a power of two, or 0 while sampling is off.
static INTERVAL: AtomicU64 = AtomicU64::new(0);
/// The time at which the overhead so far will be within its budget.
static OVERHEAD_DEADLINE_NS: AtomicU64 = AtomicU64::new(0);
/// Seeds each thread's generator, and serves threads without bins. It starts from a constant, so
/// that runs are repeatable. Threads that race on it merely draw the same number.
static SHARED_RNG_STATE: AtomicU64 = AtomicU64::new(Rand32::DEFAULT_INC);

/// Kept in [`Bins::sampler_state`]. All zeros is a new thread's.
#[repr(C)]
pub struct ThreadState {
    /// The pops from the end of the countdown to the trigger.
    pops_after_countdown: Cell<i32>,
    /// The interval for which the trigger was drawn.
    interval: Cell<u32>,
    rng_state: Cell<u64>,
    /// The thread's stack is readable from this address up.
    pub lowest_probed_address: Cell<usize>,
}

impl ThreadState {
    pub fn from_bins(bins: &Bins) -> &Self {
        let words: &[Cell<u64>; size_of::<Self>() / 8] = &bins.sampler_state;
        // SAFETY: the sizes and alignments are equal, and both types are cells of plain integers.
        unsafe { &*core::ptr::from_ref(words).cast() }
    }

    /// Negative if the last pop was the trigger.
    fn pops_until_trigger(&self, countdown: i32) -> i32 {
        countdown.max(-1) + self.pops_after_countdown.get()
    }
}

pub fn enable() {
    INTERVAL.store(MIN_INTERVAL, Relaxed);
    runtime::set_countdown_hook(schedule_trigger);
}

#[inline(always)]
pub fn is_enabled() -> bool {
    INTERVAL.load(Relaxed) != 0
}

/// Returns the interval if the call is selected. Its probability was `min(size / interval, 1)`.
/// `has_tried_cache` says that the call made exactly one pop of a tiny block.
#[inline(never)]
pub fn select(size: usize, has_tried_cache: bool) -> Option<u64> {
    let bins = runtime::current_bins();
    let is_selected = |interval: u64| u64::from(draw_random(bins)) & (interval - 1) < size as u64;
    let Some(bins) = bins.filter(|_| has_tried_cache) else {
        return Some(INTERVAL.load(Relaxed)).filter(|&interval| is_selected(interval));
    };
    let (state, countdown) = (ThreadState::from_bins(bins), bins.countdown.get());
    let interval = state.interval.get().into();
    (state.pops_until_trigger(countdown) < 0 && is_selected(Class::MAX_TINY_SIZE as u64)).then(
        || {
            // A sampled block bypasses the pool's slow path, and so the hook.
            schedule_trigger(bins, countdown);
            interval
        },
    )
}

pub fn add_overhead(cost_ns: u64) {
    let deadline = OVERHEAD_DEADLINE_NS.load(Relaxed).max(now_ms() * 1_000_000);
    OVERHEAD_DEADLINE_NS.store(deadline + cost_ns * OVERHEAD_DIVISOR, Relaxed);
}

/// Sets the interval from the overhead so far, for a heap of `live_bytes`.
pub fn update_interval(live_bytes: u64) {
    let excess_ns = OVERHEAD_DEADLINE_NS.load(Relaxed).saturating_sub(now_ms() * 1_000_000);
    let interval = MIN_INTERVAL << (excess_ns / DOUBLING_PERIOD_NS).min(32);
    let interval = 1 << interval.max(live_bytes / SAMPLES_PER_HEAP).min(MAX_INTERVAL).ilog2();
    if interval != INTERVAL.load(Relaxed) {
        INTERVAL.store(interval, Relaxed);
    }
}

/// Ends the countdown, which a slow path may have reset from `old_countdown`, no later than the
/// trigger. Draws a new trigger if the last has fired, or was drawn for a longer interval.
fn schedule_trigger(bins: &Bins, old_countdown: i32) {
    let (state, interval) = (ThreadState::from_bins(bins), INTERVAL.load(Relaxed) as u32);
    let mut pop_count = state.pops_until_trigger(old_countdown);
    if pop_count < 0 || !(1..=interval).contains(&state.interval.get()) {
        // A geometric distribution: one trigger per `interval` bytes of the largest tiny blocks.
        let uniform = (f64::from(draw_random(Some(bins))) + 1.0) / (1u64 << 32) as f64;
        let probability = Class::MAX_TINY_SIZE as f64 / f64::from(interval);
        pop_count = (libm::log(uniform) / libm::log1p(-probability)) as i32;
        state.interval.set(interval);
    }
    bins.countdown.update(|countdown| countdown.clamp(0, pop_count));
    state.pops_after_countdown.set(pop_count - bins.countdown.get());
}

fn draw_random(bins: Option<&Bins>) -> u32 {
    let state = bins.map(|bins| &ThreadState::from_bins(bins).rng_state);
    let seed = match state.map(Cell::get) {
        None => SHARED_RNG_STATE.load(Relaxed),
        Some(0) => u64::from(draw_random(None)) << 32 | u64::from(draw_random(None)),
        Some(seed) => seed,
    };
    let mut rng = Rand32::from_state((seed, Rand32::DEFAULT_INC | 1));
    let number = rng.rand_u32();
    match state {
        Some(state) => state.set(rng.state().0),
        None => SHARED_RNG_STATE.store(rng.state().0, Relaxed),
    }
    number
}
