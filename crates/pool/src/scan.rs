//! The scan, which collects every cache and releases the pages that have aged, in resumable steps.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::chunk::{PurgePass, SearchKey};
use crate::heap::HeapContext;
use crate::os::Os;
use crate::purge::PurgePolicy;
use crate::registry::{BUCKET_COUNT, Registry};
use crate::time::{SharedTime, Time};

const PERIOD_MS: i32 = 256;
/// A call starts no further step after this much work. A step is at most one chunk.
const CALL_LIMIT_NS: usize = 60_000;
/// A thread's limit in any 16 ms.
const FRAME_LIMIT_NS: usize = 1_200_000;

// The positions: none, each registry bucket, each metadata chunk, and each block chunk.
const IDLE: usize = 0;
const FIRST_BUCKET: usize = 1;
const FIRST_METADATA_CHUNK: usize = FIRST_BUCKET + BUCKET_COUNT;
const FIRST_BLOCK_CHUNK: usize = 1 << 16;

/// Zero-initialized. Threads race on every field, which at worst repeats a step.
pub struct Scan {
    position: AtomicUsize,
    start_time: SharedTime,
    /// When the last complete scan started.
    pub complete_time: SharedTime,
    /// Idle pages are kept while they total no more than this.
    pub retained_bytes: AtomicUsize,
}

impl Scan {
    pub fn is_running(&self) -> bool {
        self.position.load(Relaxed) != IDLE
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.is_running() || now.since(self.start_time.get()) >= PERIOD_MS
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        now.since(self.complete_time.get()) >= 8 * PERIOD_MS
    }

    /// Returns whether the scan is unfinished, and the thread is still within its limit.
    #[cold]
    pub fn advance(
        &self,
        context: HeapContext<'_, impl Os>,
        registry: &Registry,
        policy: PurgePolicy,
    ) -> bool {
        let (meter, os) = (context.meter, context.heap.pages.arena.os);
        let (cost_ns, cost_time) = meter.scan_cost.get();
        let elapsed_ms = context.now.since(cost_time).max(0) as usize;
        let mut cost_ns = cost_ns.saturating_sub(elapsed_ms * (FRAME_LIMIT_NS / 16));
        if cost_ns < FRAME_LIMIT_NS {
            let start_ns = os.exact_now_ns();
            let estimate =
                meter.run_limited(CALL_LIMIT_NS, || self.run_steps(context, registry, policy));
            // The clock corrects the estimate on a slow machine. Far more time means preemption.
            cost_ns +=
                (os.exact_now_ns().saturating_sub(start_ns) as usize).clamp(estimate, 4 * estimate);
        }
        meter.scan_cost.set((cost_ns, context.now));
        cost_ns < FRAME_LIMIT_NS && self.is_running()
    }

    fn run_steps(
        &self,
        context: HeapContext<'_, impl Os>,
        registry: &Registry,
        policy: PurgePolicy,
    ) {
        let old_position = self.position.load(Relaxed);
        if old_position == IDLE {
            self.start_time.set(context.now);
            context.flush_cached_block();
        }
        let (start_time, retained_bytes) =
            (self.start_time.get(), self.retained_bytes.load(Relaxed));
        let purge_next = |context: HeapContext<'_, _>, position: usize, first: usize| {
            let key = SearchKey::Marked(PurgePass::Release);
            let chunk = context.heap.pages.arena.find_chunk(key, position - first)?;
            context.purge(chunk, policy);
            Some(first + chunk.index + 1)
        };
        let mut position = old_position.max(FIRST_BUCKET);
        while position != IDLE && !context.meter.is_exhausted() {
            position = if position < FIRST_METADATA_CHUNK {
                position
                    + usize::from(registry.collect(position - FIRST_BUCKET, start_time, context))
            } else if position < FIRST_BLOCK_CHUNK {
                let context = context.to_metadata_heap();
                purge_next(context, position, FIRST_METADATA_CHUNK).unwrap_or(FIRST_BLOCK_CHUNK)
            } else if retained_bytes > 0 && context.heap.get_idle_bytes() <= retained_bytes {
                IDLE
            } else {
                purge_next(context, position, FIRST_BLOCK_CHUNK).unwrap_or(IDLE)
            };
        }
        // A thread that was preempted here must not move the scan back.
        let exchange = self.position.compare_exchange(old_position, position, Relaxed, Relaxed);
        if exchange.is_ok() && position == IDLE {
            self.complete_time.set(start_time);
            if retained_bytes == 0 {
                context.unmap_if_scarce(policy);
            }
        }
    }
}
