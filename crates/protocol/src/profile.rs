//! A process's heap by call stack, estimated from samples.
//!
//! With `TINYMEMMGR_PROFILE=1` a [`Profile`] follows the record in its file. Its size is fixed, and
//! any bit pattern is valid. Updates take no lock, so a race or a crash may miscount one sample.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use crate::minima::{Minimum, WindowMinima};

/// It changes whenever the layout does.
pub const MAGIC: u64 = u64::from_le_bytes(*b"tmmprof1");
pub const MAX_FRAMES: usize = 64;
/// A bin is a size class of the pool, or above those a power of two.
pub const SIZE_BINS: usize = 192;
pub const IDENTITY_BYTES: usize = 16;

const MAX_STACKS: usize = 1 << 14;
const MAX_MODULES: usize = 2048;
const OFFSET_BITS: u32 = 48;
const COUNT_BITS: u32 = 40;
/// `(depth, max_stacks, max_frames)`: a new stack is cut to the first depth whose limits the tables
/// are below, so a long run loses its outer frames first.
const DEPTH_LIMITS: [(usize, u64, u64); 3] =
    [(MAX_FRAMES, 8 << 10, 192 << 10), (10, 13 << 10, 244 << 10), (3, 16 << 10, 256 << 10)];
/// Stacks 0 and 1 take the forwarded and the pooled samples whose stacks do not fit.
const RESERVED_STACKS: u64 = 2;
const MAX_PROBES: usize = 64;

#[repr(C)]
pub struct Profile {
    pub magic: AtomicU64,
    /// Nanoseconds since 1970. The child of a `fork` keeps its parent's.
    pub started_at: AtomicU64,
    /// The time of the latest update: a sample, a slow path or the exit.
    pub elapsed_ms: AtomicU64,
    pub samples: AtomicU64,
    /// The pool's own count, which includes the blocks in threads' caches.
    pub pool_held_bytes: AtomicU64,
    /// Estimated, for blocks that the pool does not serve.
    pub forwarded_live_bytes: AtomicU64,
    /// Exact, for sampled blocks that the pool would have served.
    sampled_pool_bytes: AtomicU64,
    /// The sum of the three fields above, which is far more exact than a sum of samples.
    heap: Gauge,
    /// The maximum of `heap`, the time of its last increase, and the count of increases.
    peak: Gauge,
    pub peak_ms: AtomicU64,
    peak_count: AtomicU64,
    stack_count: AtomicU64,
    frame_count: AtomicU64,
    module_count: AtomicU64,
    path_bytes: AtomicU64,
    pub total: Counters,
    sizes: [SizeBin; SIZE_BINS],
    /// A hash table of stack ids. The arrays below fill from index 0, so unused pages stay
    /// untouched.
    index: [AtomicU16; 2 * MAX_STACKS],
    stacks: [Stack; MAX_STACKS],
    frames: [AtomicU64; 16 * MAX_STACKS],
    /// A hash table. Each entry is a stack's id plus 1, a size bin, and the count of allocations.
    sizes_by_stack: [AtomicU64; 2 * MAX_STACKS],
    modules: [Module; MAX_MODULES],
    paths: [AtomicU8; 256 << 10],
}

/// A module id and an offset: the address in an ELF file, or the distance from a Mach-O header.
/// Module 0 is code in no module, whose offset is its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame(u64);

impl Frame {
    pub fn new(module: usize, offset: u64) -> Self {
        Self(if offset >> OFFSET_BITS == 0 { (module as u64) << OFFSET_BITS | offset } else { 0 })
    }

    pub fn module(self) -> usize {
        (self.0 >> OFFSET_BITS) as usize
    }

    pub fn offset(self) -> u64 {
        self.0 % (1 << OFFSET_BITS)
    }
}

/// A block that was selected with probability `size / interval`.
#[derive(Clone, Copy)]
pub struct Sample {
    pub stack: u16,
    pub size_bin: u8,
    pub size: u64,
    pub interval: u64,
}

impl Sample {
    /// A smaller block is selected with the probability of this size.
    pub const MIN_SIZE: u64 = 16;

    fn scale(self, value: u64) -> u64 {
        let size = self.size.max(Self::MIN_SIZE);
        if size >= self.interval { value } else { (value * self.interval + size / 2) / size }
    }

    /// Its contribution to the variance of a byte estimate, in KiB squared.
    fn variance(self) -> u64 {
        let bytes = self.scale(self.size);
        (bytes >> 10) * ((bytes - self.size) >> 10)
    }
}

/// Estimates for one stack, one size bin or the whole heap.
#[repr(C)]
pub struct Counters {
    allocations: AtomicU64,
    allocated_bytes: AtomicU64,
    live_bytes: AtomicU64,
    /// `live_bytes` when `peak_count` was `peak_generation`, saved at the first change after it.
    bytes_at_peak: AtomicU64,
    peak_generation: AtomicU64,
}

/// A snapshot of [`Counters`].
#[derive(Clone, Copy, Debug, Default)]
pub struct AllocationStats {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub live_bytes: u64,
    /// When the whole heap was at its peak.
    pub peak_bytes: u64,
}

#[repr(C)]
pub struct StackStats {
    pub counters: Counters,
    minima: WindowMinima,
}

/// A byte count and its minima over time.
#[repr(C)]
struct Gauge {
    bytes: AtomicU64,
    minima: WindowMinima,
}

#[repr(C)]
struct SizeBin {
    max_size: AtomicU64,
    counters: Counters,
}

#[repr(C)]
pub struct Stack {
    /// Its lowest bit says whether the pool serves these blocks.
    hash: AtomicU64,
    /// The index of its first frame, and in the low byte the frame count.
    frames: AtomicU64,
    pub stats: StackStats,
}

#[repr(C)]
pub struct Module {
    path_start: AtomicU64,
    path_end: AtomicU64,
    /// The offset of its build ID or UUID. A file with other bytes there is another build.
    pub identity_offset: AtomicU64,
    identity: [AtomicU8; IDENTITY_BYTES],
}

/// The library's side.
impl Profile {
    /// Returns the module's id, or `None` if the table is full. Calls must not overlap.
    pub fn add_module(&self, path: &[u8], identity: &[u8], identity_offset: u64) -> Option<usize> {
        let is_same = |(_, it): &(usize, &Module)| {
            it.identity().eq(identity.iter().copied()) && self.get_path(it).eq(path.iter().copied())
        };
        if let Some((id, _)) = self.modules().find(is_same) {
            return Some(id);
        }
        let id = self.module_count.load(Relaxed) as usize + 1;
        let (module, start) = (self.modules.get(id)?, self.path_bytes.load(Relaxed));
        let slots = self.paths.get(start as usize..)?.get(..path.len())?;
        let slots = slots.iter().zip(path).chain(module.identity.iter().zip(identity));
        slots.for_each(|(slot, &byte)| slot.store(byte, Relaxed));
        module.path_start.store(start, Relaxed);
        module.path_end.store(start + path.len() as u64, Relaxed);
        module.identity_offset.store(identity_offset, Relaxed);
        self.path_bytes.fetch_add(path.len() as u64, Relaxed);
        self.module_count.store(id as u64, Relaxed);
        Some(id)
    }

    /// Returns the id of the stack with `frames`, innermost first, cut as [`DEPTH_LIMITS`] says.
    pub fn intern_stack(&self, frames: &[Frame], is_pooled: bool) -> u16 {
        let find_or_add = |&(depth, max_stacks, max_frames): &(usize, u64, u64)| {
            let frames = &frames[..depth.min(frames.len())];
            let hash = frames.iter().fold(1, |hash, frame| mix_hash(hash ^ frame.0));
            let hash = hash & !1 | u64::from(is_pooled);
            for entry in probe_indices(hash >> 1, self.index.len()).map(|index| &self.index[index])
            {
                if entry.load(Acquire) == 0 {
                    let has_capacity = self.stack_count.load(Relaxed)
                        < max_stacks - RESERVED_STACKS
                        && self.frame_count.load(Relaxed) < max_frames;
                    let new = has_capacity.then(|| self.add_stack(hash, frames))??;
                    let _ = entry.compare_exchange(0, new, Release, Relaxed);
                }
                let id = entry.load(Acquire);
                if self.get_stack(id).hash.load(Relaxed) == hash {
                    return Some(id);
                }
            }
            None
        };
        DEPTH_LIMITS.iter().find_map(find_or_add).unwrap_or(is_pooled.into())
    }

    /// `max_size` is the upper bound of the sample's size bin.
    pub fn record_allocation(&self, sample: Sample, max_size: u64) {
        let (allocations, bytes) = (sample.scale(1), sample.scale(sample.size));
        for counters in self.get_counters(sample) {
            counters.allocations.fetch_add(allocations, Relaxed);
            counters.allocated_bytes.fetch_add(bytes, Relaxed);
        }
        self.sizes[usize::from(sample.size_bin) % SIZE_BINS].max_size.store(max_size, Relaxed);
        self.samples.fetch_add(1, Relaxed);
        let key = (u64::from(sample.stack) + 1) << u8::BITS | u64::from(sample.size_bin);
        let add = |old: u64| {
            (old == 0 || old >> COUNT_BITS == key).then(|| (old | key << COUNT_BITS) + allocations)
        };
        let mut entries =
            probe_indices(mix_hash(key), 2 * MAX_STACKS).map(|index| &self.sizes_by_stack[index]);
        entries.any(|entry| entry.try_update(Relaxed, Relaxed, add).is_ok());
    }

    /// Adds the sample to the live bytes, or subtracts it.
    pub fn set_live(&self, sample: Sample, is_live: bool, now_ms: u64) {
        let signed = |value: u64| if is_live { value } else { value.wrapping_neg() };
        let (change, peak_count) =
            (signed(sample.scale(sample.size)), self.peak_count.load(Relaxed));
        let [stack, ..] = self.get_counters(sample).map(|counters| {
            let old = counters.live_bytes.fetch_add(change, Relaxed);
            if counters.peak_generation.swap(peak_count, Relaxed) != peak_count {
                counters.bytes_at_peak.store(old, Relaxed);
            }
            [old, old.wrapping_add(change)].map(clamp_to_zero)
        });
        let variance = signed(sample.variance());
        let minima = &self.get_stack(sample.stack).stats.minima;
        minima.update(stack, variance, now_ms);
        if self.is_pooled(sample.stack.into()) {
            self.sampled_pool_bytes.fetch_add(signed(sample.size), Relaxed);
        } else {
            self.forwarded_live_bytes.fetch_add(change, Relaxed);
            self.heap.minima.add_variance(variance);
        }
    }

    pub fn update_heap_size(&self, pool_held_bytes: u64, now_ms: u64) {
        let bytes = pool_held_bytes + self.get_system_live_bytes();
        self.pool_held_bytes.store(pool_held_bytes, Relaxed);
        self.heap.minima.update([self.heap.bytes.swap(bytes, Relaxed), bytes], 0, now_ms);
        let peak = self.peak.bytes.fetch_max(bytes, Relaxed);
        if bytes > peak {
            self.peak.minima.update([peak, bytes], 0, now_ms);
            self.peak_ms.store(now_ms, Relaxed);
            self.peak_count.fetch_add(1, Relaxed);
        }
    }

    fn add_stack(&self, hash: u64, frames: &[Frame]) -> Option<u16> {
        let id = self.stack_count.fetch_add(1, Relaxed) + RESERVED_STACKS;
        let start = self.frame_count.fetch_add(frames.len() as u64, Relaxed);
        let stack = self.stacks.get(id as usize)?;
        let slots = self.frames.get(start as usize..)?.get(..frames.len())?;
        slots.iter().zip(frames).for_each(|(slot, frame)| slot.store(frame.0, Relaxed));
        stack.frames.store(start << u8::BITS | frames.len() as u64, Relaxed);
        stack.hash.store(hash, Relaxed);
        Some(id as u16)
    }

    fn get_stack(&self, id: u16) -> &Stack {
        &self.stacks[usize::from(id) % MAX_STACKS]
    }

    fn get_counters(&self, sample: Sample) -> [&Counters; 3] {
        let size = &self.sizes[usize::from(sample.size_bin) % SIZE_BINS];
        [&self.get_stack(sample.stack).stats.counters, &size.counters, &self.total]
    }
}

/// The command's side.
impl Profile {
    /// `bytes` follow the record in its file. Returns `None` for another version.
    pub fn from_bytes(bytes: &[u8]) -> Option<&Self> {
        let start = bytes.get(..size_of::<Self>())?.as_ptr().cast::<Self>();
        // SAFETY: there are enough bytes, they are aligned, and any bit pattern is a profile.
        let profile = start.is_aligned().then(|| unsafe { &*start })?;
        (profile.magic.load(Relaxed) == MAGIC).then_some(profile)
    }

    pub fn get_stats(&self, counters: &Counters) -> AllocationStats {
        let is_saved = counters.peak_generation.load(Relaxed) == self.peak_count.load(Relaxed);
        let bytes_at_peak = if is_saved { &counters.bytes_at_peak } else { &counters.live_bytes };
        AllocationStats {
            allocations: counters.allocations.load(Relaxed),
            allocated_bytes: counters.allocated_bytes.load(Relaxed),
            live_bytes: clamp_to_zero(counters.live_bytes.load(Relaxed)),
            peak_bytes: clamp_to_zero(bytes_at_peak.load(Relaxed)),
        }
    }

    /// The live bytes in blocks of the system's allocator, which include the sampled blocks.
    pub fn get_system_live_bytes(&self) -> u64 {
        let counters = [&self.sampled_pool_bytes, &self.forwarded_live_bytes];
        counters.iter().map(|bytes| clamp_to_zero(bytes.load(Relaxed))).sum()
    }

    /// The heap's peak, with pooled blocks rounded up to their classes.
    pub fn peak_bytes(&self) -> u64 {
        self.peak.bytes.load(Relaxed)
    }

    /// The heap's minimum in each window up to `end_ms`.
    pub fn minima(&self, end_ms: u64) -> impl Iterator<Item = Minimum> {
        self.heap.minima.iter(self.heap.bytes.load(Relaxed), end_ms)
    }

    /// The heap's peak as of the start of each window.
    pub fn peak_history(&self, end_ms: u64) -> impl Iterator<Item = Minimum> {
        self.peak.minima.iter(self.peak_bytes(), end_ms)
    }

    /// The stacks that have a sample, with their ids.
    pub fn stacks(&self) -> impl Iterator<Item = (usize, &Stack)> {
        let has_sample = |stack: &Stack| stack.stats.counters.allocations.load(Relaxed) > 0;
        let count = self.stack_count.load(Relaxed).saturating_add(RESERVED_STACKS);
        self.stacks
            .iter()
            .take(count as usize)
            .enumerate()
            .filter(move |(_, stack)| has_sample(stack))
    }

    /// Whether the pool serves the blocks of the stack with that id.
    pub fn is_pooled(&self, stack: usize) -> bool {
        stack == 1 || self.stacks[stack % MAX_STACKS].hash.load(Relaxed) & 1 != 0
    }

    /// Innermost first.
    pub fn get_frames(&self, stack: &Stack) -> impl Iterator<Item = Frame> {
        let location = stack.frames.load(Relaxed);
        let frames = self.frames.iter().skip((location >> u8::BITS) as usize);
        frames.take(usize::from(location as u8)).map(|frame| Frame(frame.load(Relaxed)))
    }

    /// The memory that the stacks have taken so far.
    pub fn used_bytes(&self) -> u64 {
        let stacks = self.stack_count.load(Relaxed).saturating_mul(size_of::<Stack>() as u64);
        stacks.saturating_add(
            self.frame_count.load(Relaxed).saturating_mul(size_of::<Frame>() as u64),
        )
    }

    /// The bins that have a sample, in ascending order, with their upper bounds.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, AllocationStats)> {
        let all = self
            .sizes
            .iter()
            .map(|bin| (bin.max_size.load(Relaxed), self.get_stats(&bin.counters)));
        all.filter(|(_, stats)| stats.allocations > 0)
    }

    /// Yields `(stack_id, bin_max_size, allocation_count)`.
    pub fn sizes_by_stack(&self) -> impl Iterator<Item = (usize, u64, u64)> {
        self.sizes_by_stack.iter().map(|entry| entry.load(Relaxed)).filter_map(|entry| {
            let stack = ((entry >> COUNT_BITS >> u8::BITS) as usize).checked_sub(1)?;
            let bin = self.sizes.get(usize::from((entry >> COUNT_BITS) as u8))?;
            Some((stack, bin.max_size.load(Relaxed), entry % (1 << COUNT_BITS)))
        })
    }

    /// The modules, with their ids.
    pub fn modules(&self) -> impl Iterator<Item = (usize, &Module)> {
        self.modules.iter().enumerate().skip(1).take(self.module_count.load(Relaxed) as usize)
    }

    pub fn get_path(&self, module: &Module) -> impl Iterator<Item = u8> {
        let bytes =
            module.path_start.load(Relaxed) as usize..module.path_end.load(Relaxed) as usize;
        self.paths.get(bytes).unwrap_or_default().iter().map(|byte| byte.load(Relaxed))
    }
}

impl StackStats {
    /// The minimum of its live bytes in each window up to `end_ms`.
    pub fn minima(&self, end_ms: u64) -> impl Iterator<Item = Minimum> {
        self.minima.iter(clamp_to_zero(self.counters.live_bytes.load(Relaxed)), end_ms)
    }
}

impl Module {
    pub fn identity(&self) -> impl Iterator<Item = u8> {
        self.identity.iter().map(|byte| byte.load(Relaxed))
    }
}

/// A child that shares the file, as after a raw `clone`, can subtract a block twice.
fn clamp_to_zero(bytes: u64) -> u64 {
    (bytes as i64).max(0) as u64
}

fn mix_hash(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
}

/// The probe sequence of `hash`, by double hashing.
fn probe_indices(hash: u64, length: usize) -> impl Iterator<Item = usize> {
    let step = (hash >> 24) as usize | 1;
    let entry = move |probe: usize| (hash as usize).wrapping_add(probe * step) % length;
    (0..MAX_PROBES).map(entry)
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::boxed::Box;
    use std::vec::Vec;

    use super::*;

    fn create_profile() -> Box<Profile> {
        // SAFETY: any bit pattern is a profile.
        unsafe { Box::new_zeroed().assume_init() }
    }

    fn sample(stack: u16, size: u64) -> Sample {
        Sample { stack, size_bin: 1, size, interval: 1 << 16 }
    }

    #[test]
    fn a_full_table_keeps_the_inner_frames_and_every_byte() {
        let (profile, mut random) = (create_profile(), fastrand::Rng::with_seed(1));
        let mut depths = Vec::new();
        for _ in 0..20_000 {
            let frames: Vec<_> = (0..12).map(|_| Frame::new(1, random.u64(..1 << 30))).collect();
            let id = profile.intern_stack(&frames, true);
            assert_eq!(profile.intern_stack(&frames, true), id);
            let kept: Vec<_> = profile.get_frames(&profile.stacks[usize::from(id)]).collect();
            assert!(frames.starts_with(&kept) && profile.is_pooled(id.into()));
            depths.push(kept.len());
            profile.record_allocation(sample(id, 64), 64);
        }
        assert_eq!([depths[0], depths[8000], depths[19_999]], [12, 12, 0]);
        let sum =
            profile.stacks().map(|(_, it)| profile.get_stats(&it.stats.counters).allocated_bytes);
        assert_eq!(sum.sum::<u64>(), 20_000 << 16);
    }

    #[test]
    fn each_stack_keeps_its_bytes_at_the_peak() {
        let profile = create_profile();
        let [first, second] =
            [1, 2].map(|offset| profile.intern_stack(&[Frame::new(1, offset)], false));
        let steps = [(first, 5, true), (second, 3, true), (first, 5, false), (second, 2, true)];
        for (stack, mib, is_live) in steps {
            profile.set_live(sample(stack, mib << 20), is_live, 0);
            profile.update_heap_size(0, 0);
        }
        let mib = |stack: u16| {
            let stats = profile.get_stats(&profile.stacks[usize::from(stack)].stats.counters);
            (stats.peak_bytes >> 20, stats.live_bytes >> 20)
        };
        assert_eq!([mib(first), mib(second)], [(5, 0), (3, 5)]);
        assert_eq!(profile.peak_bytes(), 8 << 20);
    }

    #[test]
    fn a_reloaded_module_keeps_its_id() {
        let profile = create_profile();
        let add = |path: &str, build| profile.add_module(path.as_bytes(), &[build; 16], 0);
        let ids = [add("/a", 1), add("/b", 1), add("/a", 1), add("/a", 2)];
        assert_eq!(ids, [1, 2, 1, 3].map(Some));
    }
}
