//! The one verdict on growth that the terminal, the JSON, the page and the CI gate share.
//!
//! Each part of the process's memory is tested separately, so that one part's noise hides no
//! other's growth. The total must not contradict them, and the process's rate is the sum of theirs.

use serde::Serialize;

use super::heap::Heap;
use super::memory::{MemoryLog, Part};
use super::trend::{MIN_RUN_MS, Series, Trend, WHOLE_RUN, format_rate};
use crate::inspect::Bypass;
use crate::text;

/// A part that grows at under this fraction of the fastest one's rate is not reported. The
/// profiler's own tables grow about that much with a leak.
const MIN_SHARE: f64 = 0.1;
const LIVE: usize = Part::LiveBlocks as usize;
const OUTSIDE_MALLOC: [Part; 4] = [Part::Anonymous, Part::Files, Part::Graphics, Part::Stacks];

#[derive(Serialize)]
pub struct Verdict {
    /// The verdict in sentences. The first is the headline.
    #[serde(rename = "verdict")]
    pub sentences: Vec<String>,
    pub seconds: f64,
    /// Of the live `malloc` blocks. Here and below, `None` means that the run cannot tell.
    pub is_growing: Option<bool>,
    growth_bytes_per_second: Option<f64>,
    pub is_process_growing: Option<bool>,
    process_growth_bytes_per_second: Option<f64>,
    detection_limit_bytes_per_second: Option<f64>,
    pub process_peak_bytes: Option<u64>,
    /// Empty if the process's memory was not sampled.
    parts: Vec<PartSummary>,
    likely_owners: Vec<Bypass>,
}

#[derive(Serialize)]
struct PartSummary {
    id: Part,
    /// In the sample with the highest total, and in the last one before the shutdown.
    highest_bytes: u64,
    end_bytes: u64,
    growth_bytes_per_second: Option<f64>,
}

impl Verdict {
    pub const COLUMNS: [&str; 4] = ["Memory", "Highest sample", "Before exit", "Growth an hour"];

    /// `find_runtimes` lists the program's runtimes that have heaps of their own.
    pub fn new(
        heap: Option<&Heap>,
        log: &MemoryLog,
        find_runtimes: impl FnOnce() -> Vec<Bypass>,
    ) -> Self {
        let heap_rate = heap.and_then(|heap| heap.trend.rate()).map(f64::round);
        let (rates, detection_limit) = get_part_rates(heap, log);
        let process_rate = rates.map(|rates| rates.iter().sum::<f64>());
        let mut samples = log.list_running_samples().iter().map(|(_, sample)| sample);
        let highest_and_last = samples.clone().max_by_key(|it| it.total()).zip(samples.next_back());
        let parts = highest_and_last.into_iter().flat_map(|(highest, last)| {
            Part::ALL.map(|id| PartSummary {
                id,
                highest_bytes: highest.get_bytes(id),
                end_bytes: last.get_bytes(id),
                growth_bytes_per_second: rates.map(|rates| rates[id as usize]),
            })
        });
        let is_anonymous_growing = rates.is_some_and(|it| it[Part::Anonymous as usize] > 0.0);
        let verdict = Self {
            sentences: Vec::new(),
            seconds: log.seconds,
            is_growing: heap_rate.map(|rate| rate > 0.0),
            growth_bytes_per_second: heap_rate,
            is_process_growing: process_rate.map(|rate| rate > 0.0),
            process_growth_bytes_per_second: process_rate,
            detection_limit_bytes_per_second: detection_limit.map(f64::ceil),
            process_peak_bytes: Some(log.peak_bytes).filter(|&bytes| bytes > 0),
            parts: parts.collect(),
            likely_owners: if is_anonymous_growing { find_runtimes() } else { Vec::new() },
        };
        Self { sentences: verdict.write_sentences(), ..verdict }
    }

    /// One row of [`Self::COLUMNS`] for each part that has memory, and one for their total.
    pub fn format_rows(&self) -> Vec<[String; 4]> {
        let format_row = |name: &str, parts: &[&PartSummary]| {
            let sum = |get: fn(&PartSummary) -> u64| parts.iter().map(|it| get(it)).sum::<u64>();
            let rate: Option<f64> = parts.iter().map(|it| it.growth_bytes_per_second).sum();
            [
                name.into(),
                text::format_bytes(sum(|it| it.highest_bytes) as f64),
                text::format_bytes(sum(|it| it.end_bytes) as f64),
                rate.filter(|&it| it > 0.0)
                    .map_or("-".into(), |it| text::format_bytes(it * 3600.0)),
            ]
        };
        let parts: Vec<_> =
            self.parts.iter().filter(|it| it.highest_bytes + it.end_bytes > 0).collect();
        let total = (!parts.is_empty()).then(|| format_row("Total", &parts));
        parts.iter().map(|&part| format_row(part.id.name(), &[part])).chain(total).collect()
    }

    fn write_sentences(&self) -> Vec<String> {
        let limit = self.detection_limit_bytes_per_second.map(format_rate).unwrap_or_default();
        let no_growth = format!("no growth: under {limit}. A longer run lowers that limit.");
        let heap_rate = self.growth_bytes_per_second.filter(|&rate| rate > 0.0);
        let live_rate = self.parts.first().and_then(|it| it.growth_bytes_per_second);
        let mut sentences = vec![match (self.process_growth_bytes_per_second, heap_rate) {
            (Some(rate), _) if rate > 0.0 => format!("The process grows by {}.", format_rate(rate)),
            (_, Some(rate)) => format!("Live malloc blocks grow by {}.", format_rate(rate)),
            (Some(_), None) => format!("The process shows {no_growth}"),
            _ if self.seconds * 1e3 < MIN_RUN_MS as f64 => format!(
                "The run was too short to tell whether memory grows: that takes {} s or more.",
                MIN_RUN_MS / 1000
            ),
            _ if self.parts.is_empty() && self.is_growing.is_some() => {
                format!("Live malloc blocks show {no_growth}")
            }
            _ => "The run was too short to tell whether memory grows: it rose once or late, which \
                  may be a level or the start of a leak."
                .into(),
        }];
        for PartSummary { id, growth_bytes_per_second: rate, end_bytes, .. } in &self.parts {
            let Some(rate) = rate.filter(|&rate| rate > 0.0).map(format_rate) else { continue };
            sentences.push(format!("{}: {rate}. {}", id.name(), id.explain_growth()));
            if *id == Part::Anonymous {
                let owners = self.likely_owners.iter();
                sentences.extend(owners.map(|it| format!("Likely owner: {}", it.effect)));
                sentences.extend((*end_bytes == 0).then(|| {
                    "It may also be first writes to large malloc blocks, so the table counts it as live blocks.".into()
                }));
            }
        }
        if self.parts.is_empty() && self.is_growing.is_some() {
            sentences.push("The process's memory outside malloc was not recorded.".into());
        } else if let Some(rate) = heap_rate.filter(|&rate| Some(rate) != live_rate) {
            sentences.push(format!(
                "The program allocates {} more than it frees, but the system does not yet charge \
                 it for all of that: the blocks reuse free pages, or are never written.",
                format_rate(rate)
            ));
        }
        sentences
    }
}

/// Returns the bytes per second of each of [`Part::ALL`], unless the run cannot tell, and the
/// lowest rate at which a leak of any kind would have been reported.
fn get_part_rates(
    heap: Option<&Heap>,
    log: &MemoryLog,
) -> (Option<[f64; Part::ALL.len()]>, Option<f64>) {
    let heap_limit = heap.and_then(|heap| heap.series.find_detection_limit());
    // Pages of code are read in as it first runs, up to the size of its files. That is no leak.
    let total = log.get_series(|it| (it.total() - it.get_bytes(Part::Code)) as i64);
    let Some((floor, total_limit)) = total.get_floor(WHOLE_RUN).zip(total.find_detection_limit())
    else {
        return (None, heap_limit);
    };
    let heap_trend = heap.map_or(Trend::Flat, |heap| heap.trend);
    let series = Part::ALL.map(|part| match part {
        Part::Anonymous => select_anonymous_series(log, heap_trend),
        _ => log.get_series(|sample| sample.get_bytes(part) as i64),
    });
    let mut trends = series.each_ref().map(Series::get_trend);
    (trends[LIVE], trends[Part::Code as usize]) = (heap_trend, Trend::Flat);
    let outside_limits = OUTSIDE_MALLOC.map(|part| series[part as usize].find_detection_limit());
    let limit = outside_limits.into_iter().chain([heap_limit]).flatten().fold(0.0, f64::max);

    // If the total contradicts a part's growth, memory only moves from one part to another.
    // Fragmentation mirrors the live blocks, so its growth needs the total's confirmation.
    let max_total_slope = floor.get_slopes().into_iter().fold(0.0, f64::max);
    let total_rate = total.get_trend().rate().unwrap_or(0.0);
    let mut rates = Part::ALL.map(|part| {
        let rate = trends[part as usize].rate().unwrap_or(0.0).round();
        let is_confirmed = match part {
            Part::Fragmentation => total_rate >= rate / 2.0,
            _ => max_total_slope >= rate / 2.0 || rate < total_limit,
        };
        if is_confirmed { rate } else { 0.0 }
    });
    if let (Trend::Growing(heap_rate), 0.0) = (trends[LIVE], rates[LIVE]) {
        // Only the written pages of the leaked blocks are charged.
        let remainder = total_rate - rates.iter().sum::<f64>();
        rates[LIVE] =
            if remainder >= total_limit / 2.0 { remainder.min(heap_rate).round() } else { 0.0 };
    }
    let max_rate = rates.into_iter().fold(0.0, f64::max);
    let minor_rates = rates[LIVE + 1..].iter_mut().filter(|rate| **rate < max_rate * MIN_SHARE);
    minor_rates.for_each(|rate| *rate = 0.0);

    let is_conclusive = |part: Part| trends[part as usize] != Trend::Inconclusive;
    let is_flat = is_conclusive(Part::LiveBlocks) && OUTSIDE_MALLOC.into_iter().all(is_conclusive);
    (max_rate > 0.0 || is_flat).then_some((rates, limit)).unzip()
}

/// A leak through `mmap` raises both estimates. Beside a flat heap the less noisy one decides, and
/// otherwise the one that rises less, since leaked blocks can raise either.
fn select_anonymous_series(log: &MemoryLog, heap_trend: Trend) -> Series {
    let get_key = |series: &Series| match heap_trend {
        Trend::Flat => series.find_detection_limit().unwrap_or(f64::MAX),
        _ => series.get_trend().rate().unwrap_or(f64::MIN_POSITIVE),
    };
    let [first, second] =
        [0, 1].map(|index| log.get_series(|it| it.estimate_anonymous_bytes()[index]));
    if get_key(&first) <= get_key(&second) { first } else { second }
}
