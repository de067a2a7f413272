//! The global limits on the total capacity of all thread caches.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::class::Class;

/// The maximum total cost of all cache slots.
pub const CACHE_BUDGET_BYTES: usize = 104 << 20;
/// For blocks of up to 1 KiB, up to 32 KiB, and larger: a base, the divisor of the heap's size that is
/// added to it, and a maximum. The larger a block, the less time per byte caching it saves.
const LIMITS: [(usize, usize, usize); 3] =
    [(64 << 20, 1, 64 << 20), (2 << 20, 16, 32 << 20), (128 << 10, 128, 8 << 20)];
/// A slot costs `max(block size, MIN_SLOT_COST)`, which also bounds the number of cached blocks.
const MIN_SLOT_COST: usize = 256;

pub fn get_slot_cost(class: Class, slot_count: usize) -> usize {
    slot_count * class.size().max(MIN_SLOT_COST)
}

pub struct Budgets(pub [Budget; 3]);

impl Budgets {
    pub const fn new() -> Self {
        Self([Budget::new(LIMITS[0].0), Budget::new(LIMITS[1].0), Budget::new(LIMITS[2].0)])
    }

    pub fn get_index(class: Class) -> usize {
        usize::from(class.size() > Class::MAX_TINY_SIZE) + usize::from(class.size() > 32 << 10)
    }

    pub fn set_heap_size(&self, bytes: usize) {
        for (budget, (base, divisor, max)) in self.0.iter().zip(LIMITS) {
            budget.limit.store((base + bytes / divisor).min(max), Relaxed);
        }
    }
}

/// `reserved` never grows past `limit`, but `limit` may fall below it.
pub struct Budget {
    reserved: AtomicUsize,
    limit: AtomicUsize,
}

impl Budget {
    const fn new(limit: usize) -> Self {
        Self { reserved: AtomicUsize::new(0), limit: AtomicUsize::new(limit) }
    }

    pub fn reserved_bytes(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    /// A cache's quota is the unreserved remainder of the budget, so busy threads converge on equal
    /// shares, with one share left for a new thread.
    pub fn is_within_quota(&self, cache_bytes: usize) -> bool {
        cache_bytes + self.reserved_bytes() <= self.limit.load(Relaxed)
    }

    /// Returns the number of misses after which a bin doubles: one per 512 KiB reserved by all caches,
    /// at most 32. Under pressure, a thread that bursts once and then blocks gets little capacity.
    pub fn get_growth_miss_threshold(&self) -> u8 {
        (self.reserved_bytes() >> 19).min(32) as u8
    }

    /// Reserves `cost` bytes if at least `headroom` bytes remain unreserved afterwards.
    pub fn try_reserve(&self, cost: usize, headroom: usize) -> bool {
        let reserve =
            |old: usize| Some(old + cost).filter(|new| new + headroom <= self.limit.load(Relaxed));
        self.reserved.try_update(Relaxed, Relaxed, reserve).is_ok()
    }

    pub fn release(&self, cost: usize) {
        self.reserved.fetch_sub(cost, Relaxed);
    }
}
