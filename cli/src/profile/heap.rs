//! The totals and the trend of a process's live `malloc` blocks.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use tinymemmgr_protocol::profile::{AllocationStats, Profile as Samples, StackStats};

use super::trend::{self, Floor, LARGE_STEP, Minimum, Series, Trend, WHOLE_RUN};
use crate::store::records::ProcessRecord;
use crate::text;

/// Above this size, a bin covers a power of two and not a size class.
pub const MAX_CLASS_SIZE: u64 = tinymemmgr_protocol::settings::MAX_CLASS_SIZE as u64;
/// A late peak counts as new if it exceeds the previous one by this fraction.
const NEW_PEAK_MARGIN: f64 = 0.1;
/// The standard errors by which one of thousands of stacks must rise.
const MIN_STACK_Z_SCORE: f64 = 3.0;

#[derive(Serialize)]
pub struct Heap {
    samples: u64,
    pub total_allocations: u64,
    allocated_bytes: u64,
    peak_bytes: u64,
    live_bytes: u64,
    #[serde(skip)]
    pub pooled_allocations: u64,
    /// The size bins, each with its upper bound.
    #[serde(skip)]
    pub sizes: Vec<(u64, AllocationStats)>,
    #[serde(skip)]
    pub trend: Trend,
    #[serde(skip)]
    pub series: Series,
    #[serde(skip)]
    pub calibration: Calibration,
    #[serde(skip)]
    end_ms: u64,
}

/// Scales the estimates for pooled blocks down, where their sum would exceed the measured peak.
#[derive(Clone, Copy)]
pub struct Calibration {
    peak: f64,
    live: f64,
}

impl Calibration {
    pub fn apply(self, stats: AllocationStats) -> AllocationStats {
        AllocationStats {
            peak_bytes: (stats.peak_bytes as f64 * self.peak) as u64,
            live_bytes: (stats.live_bytes as f64 * self.live) as u64,
            ..stats
        }
    }
}

impl Heap {
    /// Returns `None` unless `process` was profiled and its calls reached the pool.
    pub fn from_record(process: &ProcessRecord, end_ms: u64) -> Option<Self> {
        let samples = process.get_profile().filter(|_| process.is_pooled())?;
        let total = samples.get_stats(&samples.total);
        let list_stats = |is_pooled: bool| {
            let stacks =
                samples.stacks().filter(move |(id, _)| samples.is_pooled(*id) == is_pooled);
            stacks.map(|(_, stack)| samples.get_stats(&stack.stats.counters))
        };
        let sampled_count: u64 = list_stats(true).map(|it| it.allocations).sum();
        let get_scale = |get_bytes: fn(AllocationStats) -> u64| {
            let [forwarded, pooled] =
                [false, true].map(|it| list_stats(it).map(get_bytes).sum::<u64>());
            (samples.peak_bytes().saturating_sub(forwarded) as f64 / pooled.max(1) as f64).min(1.0)
        };
        let calibration = Calibration {
            peak: get_scale(|it| it.peak_bytes),
            live: get_scale(|it| it.live_bytes),
        };
        let all_stats =
            || list_stats(true).map(|it| calibration.apply(it)).chain(list_stats(false));
        let live_bytes = all_stats().map(|it| it.live_bytes).sum();
        let stacks_peak_bytes = all_stats().map(|it| it.peak_bytes).sum();
        let sizes = samples.sizes().map(|(size, stats)| {
            (size, if size <= MAX_CLASS_SIZE { calibration.apply(stats) } else { stats })
        });
        // A process that has made only a few allocations may have no sample of them.
        let pooled_allocations =
            if sampled_count == 0 { process.served_blocks() } else { sampled_count };
        let series = Series::new(samples.minima(end_ms), end_ms);
        Some(Self {
            samples: samples.samples.load(Relaxed),
            total_allocations: pooled_allocations + total.allocations.saturating_sub(sampled_count),
            allocated_bytes: total.allocated_bytes,
            peak_bytes: get_requested_peak(samples).max(stacks_peak_bytes).max(live_bytes),
            live_bytes,
            pooled_allocations,
            sizes: sizes.collect(),
            calibration,
            trend: get_trend(samples, &series, end_ms),
            series,
            end_ms,
        })
    }

    /// Divides the heap's growth over the run among the stacks, by their ids.
    pub fn apportion_growth(&self, samples: &Samples) -> HashMap<usize, u64> {
        let Trend::Growing(heap_rate) = self.trend else { return HashMap::new() };
        let get_rates = |get_rate: &dyn Fn(Floor) -> f64| {
            let get_rate = |stack| get_stack_floor(stack, self.end_ms).map_or(0.0, get_rate);
            let rates: Vec<_> =
                samples.stacks().map(|(id, it)| (id, get_rate(&it.stats))).collect();
            (rates.iter().map(|(_, rate)| rate).sum::<f64>(), rates)
        };
        // If the stacks that clearly grow explain under half, every stack that has risen counts.
        let (sum, rates) = Some(get_rates(&get_significant_rate))
            .filter(|(sum, _)| *sum >= heap_rate / 2.0)
            .unwrap_or_else(|| get_rates(&|floor| floor.get_slopes()[2].max(0.0)));
        let scale = heap_rate / sum;
        let to_bytes = |rate: f64| (rate * scale * self.end_ms as f64 / 1e3) as u64;
        rates.into_iter().map(|(id, rate)| (id, to_bytes(rate))).collect()
    }

    pub fn describe(&self) -> String {
        let [allocated, peak, live] = [self.allocated_bytes, self.peak_bytes, self.live_bytes]
            .map(|bytes| text::format_bytes(bytes as f64));
        let [calls, samples] = [self.total_allocations, self.samples].map(text::format_count);
        format!(
            "It made about {calls} allocations of {allocated} in all. Its heap peaked at {peak}, and \
             {live} was never freed. These are estimates from {samples} samples."
        )
    }
}

fn get_stack_floor(stack: &StackStats, end_ms: u64) -> Option<Floor> {
    Series::new(stack.minima(end_ms), end_ms).get_floor(WHOLE_RUN)
}

fn get_significant_rate(floor: Floor) -> f64 {
    if floor.rises(0.0, MIN_STACK_Z_SCORE) { floor.get_rate() } else { 0.0 }
}

/// The measured peak, less the rounding to size classes that the samples show.
fn get_requested_peak(samples: &Samples) -> u64 {
    let (mut requested, mut rounded) = (1.0, 1.0);
    for (max_size, bin) in samples.sizes() {
        let mean_size = bin.allocated_bytes.max(1) as f64 / bin.allocations as f64;
        let rounding = if max_size <= MAX_CLASS_SIZE { max_size as f64 / mean_size } else { 1.0 };
        requested += bin.peak_bytes as f64;
        rounded += bin.peak_bytes as f64 * rounding;
    }
    (samples.peak_bytes() as f64 * requested / rounded) as u64
}

/// Refines the series' trend for runs in which one level covers a whole period.
fn get_trend(samples: &Samples, series: &Series, end_ms: u64) -> Trend {
    let trend = series.get_trend();
    let floor = series.get_floor(WHOLE_RUN).filter(|_| end_ms >= trend::MIN_RUN_MS);
    let (Trend::Flat | Trend::Inconclusive, Some(floor)) = (trend, floor) else { return trend };
    // The stacks of a leak then still show its rate. Unless the heap confirms that, memory is only
    // moving from some stacks to others.
    let stack_floors = samples.stacks().filter_map(|(_, it)| get_stack_floor(&it.stats, end_ms));
    let stack_rate: f64 =
        stack_floors.filter(|it| !it.starts_with_loading()).map(get_significant_rate).sum();
    let min_rise = 2.0 * LARGE_STEP;
    if stack_rate * end_ms as f64 / 1e3 >= min_rise
        && floor.get_slopes().iter().any(|&slope| slope >= stack_rate / 2.0)
        && !floor.starts_with_loading()
        && !series.has_stopped(floor, stack_rate)
    {
        return Trend::Growing(stack_rate);
    }
    // With a level over the middle period, a higher floor after it may be a single rise.
    let [first, middle, last] = floor.0.map(|minimum| minimum.bytes as f64);
    let has_returned_higher = last - first >= min_rise && middle - last > 2.0 * (last - first);
    if has_returned_higher || ends_on_new_peak(samples, middle, end_ms) {
        return Trend::Inconclusive;
    }
    trend
}

/// Whether the heap reached a new peak in the last period, and has not returned to `floor_bytes`.
fn ends_on_new_peak(samples: &Samples, floor_bytes: f64, end_ms: u64) -> bool {
    let last_period_ms = (WHOLE_RUN[2] * end_ms as f64) as u64;
    let previous = samples.peak_history(end_ms).filter(|peak| peak.ms <= last_period_ms).last();
    let previous = previous.map_or(0.0, |peak| peak.bytes as f64);
    let rise = samples.peak_bytes() as f64 - previous;
    let after_peak = samples.peak_ms.load(Relaxed)..trend::get_shutdown_ms(end_ms);
    let has_returned = |minimum: Minimum| {
        after_peak.contains(&minimum.ms) && (minimum.bytes as f64) < floor_bytes + rise / 2.0
    };
    rise > (2.0 * LARGE_STEP).max(previous * NEW_PEAK_MARGIN)
        && !samples.minima(end_ms).any(has_returned)
}
