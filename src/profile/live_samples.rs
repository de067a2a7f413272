//! The sampled blocks that have not been freed yet, by address.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use tinymemmgr_protocol::profile::Sample;
use tinymemmgr_runtime::hash_index;

/// The bucket count of each level. A sample goes to the next level only if its bucket is full, so a
/// small heap touches few pages.
const BUCKET_COUNTS: [usize; 4] = [1 << 7, 1 << 9, 1 << 11, 1 << 13];
const WAYS: usize = 16;

/// Only a block's owner accesses its entry. Clearing the address (Release) pairs with the next
/// claim (Acquire).
struct Bucket {
    addresses: [AtomicUsize; WAYS],
    samples: [[AtomicU64; 2]; WAYS],
}

/// All zeros is empty.
pub struct LiveSamples {
    /// The highest level in use. It is raised before the block reaches another thread.
    max_level: AtomicUsize,
    /// A level of `n` buckets starts at bucket `n`.
    buckets: [Bucket; 2 * BUCKET_COUNTS[3]],
}

impl LiveSamples {
    /// Touches all but the last level, so that the table does not show as slow growth of the process.
    pub fn prefault(&self) {
        let buckets = BUCKET_COUNTS[..3].iter().flat_map(|&count| &self.buckets[count..2 * count]);
        buckets.for_each(|it| it.addresses[0].store(0, Relaxed));
    }

    /// Returns `false` if every bucket for `address` is full.
    pub fn insert(&self, address: usize, sample: Sample) -> bool {
        let claim =
            |slot: &AtomicUsize| slot.compare_exchange(0, address, Acquire, Relaxed).is_ok();
        let entry = (0..BUCKET_COUNTS.len()).find_map(|level| {
            self.max_level.fetch_max(level, Relaxed);
            self.entries(address, level).find(|(slot, _)| slot.load(Relaxed) == 0 && claim(slot))
        });
        entry.is_some_and(|(_, [size, rest])| {
            let ids = u64::from(sample.stack) << 8 | u64::from(sample.size_bin);
            size.store(sample.size, Relaxed);
            rest.store(sample.interval << 24 | ids, Relaxed);
            true
        })
    }

    pub fn get(&self, address: usize) -> Option<Sample> {
        Some(self.find(address)?.1)
    }

    pub fn remove(&self, address: usize) -> Option<Sample> {
        let (slot, sample) = self.find(address)?;
        slot.store(0, Release);
        Some(sample)
    }

    fn find(&self, address: usize) -> Option<(&AtomicUsize, Sample)> {
        let levels = (0..=self.max_level.load(Relaxed)).filter(|_| address != 0);
        let mut entries = levels.flat_map(|level| self.entries(address, level));
        let (slot, words) = entries.find(|(slot, _)| slot.load(Relaxed) == address)?;
        let [size, rest] = words.each_ref().map(|word| word.load(Relaxed));
        Some((
            slot,
            Sample { stack: (rest >> 8) as u16, size_bin: rest as u8, size, interval: rest >> 24 },
        ))
    }

    fn entries(
        &self,
        address: usize,
        level: usize,
    ) -> impl Iterator<Item = (&AtomicUsize, &[AtomicU64; 2])> {
        let bucket =
            &self.buckets[BUCKET_COUNTS[level] + hash_index(address, BUCKET_COUNTS[level])];
        bucket.addresses.iter().zip(&bucket.samples)
    }
}
