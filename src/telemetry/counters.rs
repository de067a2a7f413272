//! Counting every call into the record. While that is on, no call takes a fast path.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use tinymemmgr_protocol::record::MAX_CLASSES;
use tinymemmgr_runtime::{Block, Class, alloc};

use crate::telemetry::record;

const _: () = assert!(Class::MALLOC_COUNT <= MAX_CLASSES);

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn enable() {
    IS_ON.store(true, Relaxed);
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[inline(always)]
pub fn record_pooled_allocation(class: Class) {
    if is_on() {
        count_allocation(class.to_unpadded());
    }
}

#[inline(always)]
pub fn record_pooled_free(block: Block) {
    if is_on()
        && let Some(class) = alloc::get_block_class(block.as_ptr().cast())
    {
        count_free(class.to_unpadded());
    }
}

/// Large blocks have no class, so they are counted in entry 0, and only by number.
#[inline(always)]
pub fn record_large_allocation() {
    if is_on() {
        record::current().classes[0].pooled_allocations.fetch_add(1, Relaxed);
    }
}

#[inline(always)]
pub fn record_forwarded_allocation() {
    if is_on() {
        record::current().forwarded_allocations.fetch_add(1, Relaxed);
    }
}

#[inline(always)]
pub fn record_foreign_free() {
    if is_on() {
        record::current().foreign_frees.fetch_add(1, Relaxed);
    }
}

#[cold]
fn count_allocation(class: Class) {
    let (record, size) = (record::current(), class.size() as u64);
    let entry = &record.classes[class.index()];
    entry.pooled_allocations.fetch_add(1, Relaxed);
    add_live_bytes(&entry.live_bytes, &entry.peak_bytes, size);
    add_live_bytes(&record.live_bytes, &record.peak_bytes, size);
    record::update_footprint();
}

#[cold]
fn count_free(class: Class) {
    let (record, size) = (record::current(), class.size() as u64);
    record.classes[class.index()].live_bytes.fetch_sub(size, Relaxed);
    record.live_bytes.fetch_sub(size, Relaxed);
    record::update_footprint();
}

fn add_live_bytes(live: &AtomicU64, peak: &AtomicU64, size: u64) {
    let live = live.fetch_add(size, Relaxed).wrapping_add(size);
    if live > peak.load(Relaxed) {
        peak.fetch_max(live, Relaxed);
    }
}
