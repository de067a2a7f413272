//! The lifecycle of each thread's cache.
//!
//! A thread has two thread-local words. The *bins pointer* is the address of the bins for the fast
//! paths, or 0. The *thread state* packs the thread's [`Phase`], its stripe and `IN_POOL_FLAG`.

use core::ffi::c_void;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, compiler_fence};

use spin::Once;
use tinymemmgr_pool::{Bins, Block, Caller, Class, SlabOffset, Stripe, ThreadEntry};

use crate::os::tls;
use crate::{POOL, errno, guard_pages};

/// Whether threads have caches, and whether the fast paths use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheMode {
    Fast = 1,
    /// The bins pointer stays 0, so the caller can count every call on the slow path.
    SlowPathOnly,
    /// No caches: every call reaches the bitmaps, and free memory is poisoned.
    Checked,
}

/// A [`CacheMode`], or 0 until the pool and the TLS keys are ready (stored Release, loaded Acquire).
static CACHE_MODE: AtomicU8 = AtomicU8::new(0);
static COUNTDOWN_HOOK: Once<fn(&Bins, i32)> = Once::new();
/// The `pthread_self` of the thread that started the pool.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The number of allocations that failed because they interrupted a slow path on the same thread.
pub(crate) static NESTED_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// Calls before a thread gets a cache, so that threads that rarely allocate use no metadata.
const CALLS_WITHOUT_CACHE: usize = 48;

// The thread state's fields. A `ThreadEntry` is 64-byte-aligned, so bits 0..6 are free for two.
const IN_POOL_FLAG: usize = 1;
const STRIPE_SHIFT: u32 = 1;
const PHASE_SHIFT: u32 = 6;
const FINISHED: usize = CALLS_WITHOUT_CACHE + 2;
const _: () = assert!(Stripe::COUNT << STRIPE_SHIFT <= 1 << PHASE_SHIFT);

#[derive(Clone, Copy)]
enum Phase {
    /// The number of calls so far, plus 1.
    Uncached(usize),
    Cached(&'static ThreadEntry),
    /// Our TLS destructor has run. Calls from later destructors go directly to the slabs.
    Finished,
}

struct ThreadState {
    phase: Phase,
    stripe: Stripe,
}

impl ThreadState {
    #[inline(always)]
    fn from_word(word: usize) -> Self {
        let stripe = Stripe::new(word >> STRIPE_SHIFT);
        let phase = match word >> PHASE_SHIFT {
            0 => {
                let stripe = Stripe::new(THREAD_COUNT.fetch_add(1, Relaxed));
                return Self { phase: Phase::Uncached(1), stripe };
            }
            call_count @ ..FINISHED => Phase::Uncached(call_count),
            FINISHED => Phase::Finished,
            // SAFETY: `to_word` stored any other value from a `&'static ThreadEntry`.
            shifted_address => Phase::Cached(unsafe {
                &*core::ptr::with_exposed_provenance(shifted_address << PHASE_SHIFT)
            }),
        };
        Self { phase, stripe }
    }

    #[inline(always)]
    fn to_word(&self) -> usize {
        self.stripe.index() << STRIPE_SHIFT
            | match self.phase {
                Phase::Uncached(call_count) => call_count << PHASE_SHIFT,
                Phase::Finished => FINISHED << PHASE_SHIFT,
                Phase::Cached(entry) => core::ptr::from_ref(entry).expose_provenance(),
            }
    }

    #[inline(always)]
    fn caller(&self) -> Caller {
        let thread_entry = if let Phase::Cached(entry) = self.phase { Some(entry) } else { None };
        Caller { thread_entry, stripe: self.stripe }
    }

    /// Counts `weight` calls, registers the thread after `CALLS_WITHOUT_CACHE`, and returns its `Caller`.
    #[inline(always)]
    fn count_calls(&mut self, weight: usize) -> Caller {
        if let Phase::Uncached(call_count) = self.phase {
            let call_count = call_count + weight;
            self.phase =
                if call_count >= FINISHED { self.register() } else { Phase::Uncached(call_count) };
        }
        self.caller()
    }

    #[cold]
    fn register(&self) -> Phase {
        if CACHE_MODE.load(Acquire) == CacheMode::Checked as u8 {
            return Phase::Finished;
        }
        // SAFETY: `pthread_self` is non-zero, and unique among live threads.
        let register = || unsafe { POOL.register_thread(get_thread_id(), self.stripe) };
        let entry = errno::preserve(tls::register_exit_handler).then(register).flatten();
        if get_thread_id() == MAIN_THREAD.load(Relaxed) {
            POOL.set_main_thread(Caller { thread_entry: entry, stripe: self.stripe });
        }
        entry.map_or(Phase::Uncached(1), Phase::Cached)
    }
}

/// The fast path of allocation. On `None`, call [`allocate`].
#[inline(always)]
pub fn allocate_cached(class: Class) -> Option<Block> {
    current_bins()?.pop(class)
}

/// The fast path of freeing. On `false`, call [`free`].
///
/// # Safety
/// `slab_offset` is the pool's lookup of `block`, and `block` is not used after this call.
#[inline(always)]
pub(crate) unsafe fn free_cached(block: Block, slab_offset: SlabOffset) -> bool {
    // SAFETY: the bins belong to `POOL`, `slab_offset` is its lookup, and `block` is not used again.
    unsafe { current_bins().is_some_and(|bins| bins.push(block, slab_offset)) }
}

/// Returns a block and whether it is known to be zeroed, or `None` if the pool is not started or out of
/// memory, or if the call is reentrant.
#[inline(always)]
pub(crate) fn allocate(class: Class) -> Option<(Block, bool)> {
    let allocate = |thread: &mut ThreadState| {
        let caller = thread.count_calls(1);
        if CACHE_MODE.load(Relaxed) == CacheMode::SlowPathOnly as u8 {
            // No fast path has counted this pop, and maintenance measures the thread's rate by them.
            caller.bins().inspect(|bins| bins.countdown.update(|countdown| countdown - 1));
        }
        POOL.allocate(class, caller)
    };
    enter_pool(allocate).unwrap_or_else(|| {
        NESTED_ALLOCATIONS.fetch_add((CACHE_MODE.load(Relaxed) != 0).into(), Relaxed);
        None
    })
}

/// The slow path of freeing. Aborts if it detects a double or invalid free.
///
/// # Safety
/// `block` is an address in the pool, and is not used after this call.
#[inline(never)]
pub unsafe fn free(block: Block) {
    guard_pages::restore_if_watched(block);
    // SAFETY: `block` is in the pool, and exactly one of the two calls frees it.
    unsafe {
        enter_pool(|thread| POOL.free(block, thread.count_calls(1)))
            .unwrap_or_else(|| POOL.free_reentrant(block))
    }
}

/// Flushes all blocks in the calling thread's cache.
pub fn empty_cache() {
    with_caller(|caller| POOL.empty_cache(caller));
}

/// Returns `None` if the pool is not started, or if the call is reentrant.
pub(crate) fn with_caller<R>(operation: impl FnOnce(Caller) -> R) -> Option<R> {
    enter_pool(|thread| operation(thread.caller()))
}

/// [`with_caller`] for a large request. It registers the thread, whose meter lies in its cache.
#[inline(always)]
pub(crate) fn with_cache<R>(operation: impl FnOnce(Caller) -> R) -> Option<R> {
    enter_pool(|thread| operation(thread.count_calls(FINISHED)))
}

/// Calls `hook` at the end of every slow path, with the thread's bins and the value that their
/// countdown had at its start. The hook may shorten the countdown.
pub fn set_countdown_hook(hook: fn(&Bins, i32)) {
    COUNTDOWN_HOOK.call_once(|| hook);
}

pub(crate) fn enable(cache_mode: CacheMode) -> bool {
    MAIN_THREAD.store(get_thread_id(), Relaxed);
    let is_ready = tls::create_keys(on_exit);
    if is_ready {
        CACHE_MODE.store(cache_mode as u8, Release);
    }
    is_ready
}

/// The calling thread's bins, unless it has none or is inside the pool.
#[inline(always)]
pub fn current_bins() -> Option<&'static Bins> {
    // SAFETY: the bins pointer is 0, or the address of this thread's live bins.
    unsafe { core::ptr::with_exposed_provenance::<Bins>(tls::get_bins_pointer()).as_ref() }
}

/// Runs `operation` with the bins pointer cleared and `IN_POOL_FLAG` set, so that a reentrant call from
/// a signal handler or hook gets `None` and never sees inconsistent bins.
#[inline(always)]
fn enter_pool<R>(operation: impl FnOnce(&mut ThreadState) -> R) -> Option<R> {
    let cache_mode = CACHE_MODE.load(Acquire);
    if cache_mode == 0 {
        return None;
    }
    let state = tls::get_thread_state();
    if state & IN_POOL_FLAG != 0 {
        return None;
    }
    tls::set_thread_state(state | IN_POOL_FLAG);
    tls::set_bins_pointer(0);
    compiler_fence(SeqCst);
    // A handler that ran just before the flag was set may have registered this thread. `state` then
    // overwrites that entry's address, and the next registration inherits the entry.
    let mut thread = ThreadState::from_word(state);
    let old_countdown = thread.caller().bins().map_or(-1, |bins| bins.countdown.get());
    let result = operation(&mut thread);
    if let Some((hook, bins)) = COUNTDOWN_HOOK.get().zip(thread.caller().bins()) {
        hook(bins, old_countdown);
    }
    compiler_fence(SeqCst);
    if let (Phase::Cached(entry), true) = (thread.phase, cache_mode == CacheMode::Fast as u8) {
        tls::set_bins_pointer(core::ptr::from_ref(entry.bins()).expose_provenance());
    }
    tls::set_thread_state(thread.to_word());
    Some(result)
}

fn get_thread_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

unsafe extern "C" fn on_exit(value: *mut c_void) {
    tls::restore_thread_state(value);
    enter_pool(|thread| {
        let caller = thread.caller();
        thread.phase = Phase::Finished;
        // SAFETY: in `Phase::Finished` the thread never uses its entry or bins again.
        caller.thread_entry.inspect(|_| unsafe { POOL.unregister_thread(caller) });
    });
}
