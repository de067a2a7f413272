//! Decides which threads do background work, and when.
//!
//! - Busy threads advance the scan, as do threads whose frees it has yet to release. If there are
//!   none, the main thread does, which never runs an audio callback.
//! - A thread that *unloads* advises the OS of idle pages at once, since the program may then sleep.
//! - A thread that raises the *peak* of the process releases as many idle pages, of any age.

use core::cell::Cell;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::chunk::{CHUNK_SIZE, REUSE_WINDOW_MS, SearchKey};
use crate::heap::HeapContext;
use crate::meter::Meter;
use crate::os::{Advice, Os};
use crate::purge::PurgePolicy;
use crate::registry::{BUCKET_COUNT, Registry};
use crate::scan::Scan;
use crate::time::{SharedTime, Time};

/// The work that a thread may do for each KiB that it unloads, or adds to the peak.
const LIMIT_NS_PER_KIB: usize = 150;
/// A thread compares the process with its peak each time that it has grown it by this much.
const GROWTH_STEP_BYTES: usize = 256 << 10;
/// The idle bytes that an unload, or a large request, leaves to age.
const IDLE_SLACK_BYTES: usize = 8 << 20;
/// A thread's countdown is set to end after about this time. It is busy if that takes as many pops.
const TICK_MS: i32 = 32;
/// The longest countdown: normally, and while the thread is needed for a scan.
const MAX_TICK_POPS: i32 = 2048;
const MAX_SCANNING_TICK_POPS: i32 = 64;

/// Zero-initialized. Threads race on every field, which at worst repeats or postpones some work.
pub struct Maintenance {
    pub scan: Scan,
    /// The size of the program's large blocks in other allocators, which counts towards the peak.
    pub external_bytes: AtomicUsize,
    /// The maximum of the committed and external bytes.
    pub process_peak: AtomicUsize,
    /// The maximum of the held bytes, which decays at each scan.
    recent_peak: AtomicUsize,
    /// When work that visits all caches, or all chunks, was last done outside a scan.
    sweep_time: SharedTime,
    next_chunk: AtomicUsize,
}

impl Maintenance {
    /// Does the calling thread's share of the work, and resets its `countdown` of pops, if it has one.
    pub fn run(
        &self,
        context: HeapContext<'_, impl Os>,
        registry: &Registry,
        countdown: Option<&Cell<i32>>,
    ) {
        let (meter, now) = (context.meter, context.now);
        let delay_ms = context.heap.pages.arena.os.config().release_delay_ms;
        let scan_time = self.scan.complete_time.get();
        if meter.seen_scan_time.replace(scan_time) != scan_time {
            // The scan has caught up with this thread's frees, or with all but a recent unload.
            let is_released = (REUSE_WINDOW_MS as i32..i32::MAX)
                .contains(&scan_time.since(meter.unload_time.get()));
            meter.is_unloading.update(|is_unloading| is_unloading && !is_released);
            meter.net_freed_bytes.update(|net| net.min(0));
        }
        if meter.net_freed_bytes.get() <= -(CHUNK_SIZE as isize)
            || meter.vacated_bytes.get() >= CHUNK_SIZE
        {
            self.follow_heap_size(context, registry, delay_ms.is_none());
        }
        let has_grown = meter.grown_bytes.get() >= GROWTH_STEP_BYTES;
        if has_grown {
            self.limit_peak(context, meter.grown_bytes.take(), PurgePolicy::Cold);
        }
        // A scan would be too slow for such a delay.
        if let Some(ms @ ..=500) = delay_ms
            && (self.sweep_time.replace(now) != now || ms == 0)
        {
            context.flush_cached_block();
            context.purge_all(PurgePolicy::IdleFor(ms));
        }
        let is_busy = countdown.is_some_and(|countdown| measure_rate(meter, countdown, now));
        let is_responsible = meter.is_unloading.get()
            || delay_ms.is_some()
            || meter.is_main_thread.get() && self.scan.is_overdue(now);
        let mut can_continue = false;
        if (is_busy || has_grown || is_responsible) && self.scan.is_due(now) {
            if !self.scan.is_running() {
                let held_bytes = context.heap.get_held_bytes();
                self.recent_peak
                    .update(Relaxed, Relaxed, |peak| peak - peak.saturating_sub(held_bytes) / 4);
            }
            let policy = delay_ms.map_or(PurgePolicy::Adaptive, PurgePolicy::IdleFor);
            can_continue = self.scan.advance(context, registry, policy);
        }
        let max_pops = if is_responsible && can_continue { 0 } else { MAX_SCANNING_TICK_POPS };
        if let Some(countdown) = countdown.filter(|countdown| countdown.get() > max_pops)
            && (is_responsible || self.scan.is_running())
        {
            countdown.set(max_pops);
            meter.last_tick.set((max_pops, now));
        }
    }

    pub fn record_external_growth(&self, context: HeapContext<'_, impl Os>, bytes: usize) {
        if bytes > CHUNK_SIZE {
            self.limit_peak(context, bytes, PurgePolicy::All);
        }
        context.meter.record_growth(bytes.min(CHUNK_SIZE));
    }

    /// Reacts to a thread that has allocated or freed about 1 MiB.
    #[cold]
    fn follow_heap_size(
        &self,
        context: HeapContext<'_, impl Os>,
        registry: &Registry,
        is_adaptive: bool,
    ) {
        let (meter, held_bytes) = (context.meter, context.heap.get_held_bytes());
        let (net_freed, vacated) = (meter.net_freed_bytes.get(), meter.vacated_bytes.take());
        let shrinkage = self.recent_peak.fetch_max(held_bytes, Relaxed).saturating_sub(held_bytes);
        registry.budgets.set_heap_size(held_bytes);
        if net_freed.unsigned_abs() >= CHUNK_SIZE {
            meter.net_freed_bytes.set(0);
        }
        if net_freed >= CHUNK_SIZE as isize {
            meter.is_unloading.set(true);
            meter.unload_time.set(context.now);
        }
        let slack = IDLE_SLACK_BYTES.max(self.scan.retained_bytes.load(Relaxed));
        if is_adaptive && meter.is_unloading.get() && shrinkage > slack {
            self.advise_unloaded(context, registry, vacated, slack);
        }
    }

    /// Releases idle pages while the process is above its peak. Another
    /// allocator would have reused those pages for the thread's growth, so their age does not matter.
    #[cold]
    fn limit_peak(
        &self,
        context: HeapContext<'_, impl Os>,
        grown_bytes: usize,
        policy: PurgePolicy,
    ) {
        let heap = context.heap;
        let is_adaptive = heap.pages.arena.os.config().release_delay_ms.is_none();
        // After an unload, a small temporary buffer is no reason to discard the blocks just freed.
        let allowance = (heap.get_idle_bytes() / 32).min(2 * CHUNK_SIZE);
        let get_total = || {
            let committed_bytes = heap.get_committed_bytes().saturating_sub(allowance);
            committed_bytes.saturating_add(self.external_bytes.load(Relaxed))
        };
        let peak = self.process_peak.load(Relaxed);
        // The recorded peak lags by up to one step, which is no reason to release anything.
        if is_adaptive && get_total() > peak + GROWTH_STEP_BYTES {
            context.flush_cached_block();
            let held_bytes = heap.get_held_bytes();
            // Large requests leave gaps, which the next ones are likely to fill.
            let slack = match policy {
                _ if grown_bytes <= CHUNK_SIZE => (held_bytes / 32).max(2 * GROWTH_STEP_BYTES),
                PurgePolicy::Cold => (held_bytes / 8).max(IDLE_SLACK_BYTES),
                _ => IDLE_SLACK_BYTES,
            };
            let slack = slack.max(self.scan.retained_bytes.load(Relaxed));
            let is_needed = || {
                get_total() > peak && heap.get_committed_bytes() > held_bytes.saturating_add(slack)
            };
            self.purge_while(context, policy, grown_bytes, is_needed);
            self.process_peak.fetch_max(get_total(), Relaxed);
        }
    }

    fn advise_unloaded(
        &self,
        context: HeapContext<'_, impl Os>,
        registry: &Registry,
        vacated_bytes: usize,
        slack: usize,
    ) {
        context.flush_cached_block();
        context.unmap_if_scarce(PurgePolicy::Advise);
        let (pages, max_dirty) =
            (&context.heap.pages, context.heap.get_held_bytes().saturating_add(slack));
        if pages.arena.os.config().advice == Advice::Ignored {
            return;
        }
        let advised_bytes = pages.footprint.advised.load(Relaxed);
        self.purge_while(context, PurgePolicy::Advise, vacated_bytes, || {
            pages.footprint.dirty.load(Relaxed) > max_dirty
        });
        // No scan may follow, and each block in the cache of a blocked thread can pin a page.
        if pages.footprint.advised.load(Relaxed) > advised_bytes
            && self.sweep_time.replace(context.now) != context.now
        {
            context.meter.run_limited(isize::MAX as usize, || {
                (0..BUCKET_COUNT)
                    .for_each(|bucket| _ = registry.collect(bucket, context.now, context));
            });
        }
    }

    /// Purges marked chunks in rotation, each at most once, within a limit in proportion to `bytes`.
    fn purge_while(
        &self,
        context: HeapContext<'_, impl Os>,
        policy: PurgePolicy,
        bytes: usize,
        is_needed: impl Fn() -> bool,
    ) {
        if !is_needed() {
            return;
        }
        let first = self.next_chunk.load(Relaxed);
        let find_chunks =
            |start| context.heap.pages.arena.find_chunks(SearchKey::Marked(policy.pass()), start);
        let chunks =
            find_chunks(first).chain(find_chunks(0).take_while(|chunk| chunk.index < first));
        context.meter.run_limited((bytes >> 10) * LIMIT_NS_PER_KIB, || {
            for chunk in chunks.take_while(|_| !context.meter.is_exhausted() && is_needed()) {
                self.next_chunk.store(chunk.index + 1, Relaxed);
                context.purge(chunk, policy);
            }
        });
    }
}

/// If `countdown` has ended, restarts it for the thread's rate, and returns whether the thread is busy.
#[inline(always)]
fn measure_rate(meter: &Meter, countdown: &Cell<i32>, now: Time) -> bool {
    let (old_pops, tick_time) = meter.last_tick.get();
    countdown.get() <= 0 && {
        let pops = (old_pops + 1) * TICK_MS / now.since(tick_time).max(1);
        countdown.set(pops.min(4 * old_pops + 3).min(MAX_TICK_POPS));
        meter.last_tick.set((countdown.get(), now));
        pops.min(old_pops) >= TICK_MS
    }
}
