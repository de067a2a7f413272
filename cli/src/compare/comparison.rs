//! Each metric's statistics for each allocator, and the differences between allocators.

use serde::{Serialize, Serializer};

use super::frames::Frames;
use super::pattern::OutputMetric;
use super::runs::{AllocatorRuns, Game, Role, Run, list_matchups};
use crate::compare::statistics::{CONFIDENCE, Difference, SampleStats};

#[derive(Serialize)]
pub struct Comparison {
    /// The conclusion, in one or two sentences.
    pub summary: String,
    pub command: Vec<String>,
    /// The program that the pool was seen to serve.
    pub game: String,
    /// What messages call that program.
    #[serde(skip)]
    pub subject: &'static str,
    /// The fewest timed runs of an allocator that did not fail.
    pub runs: usize,
    pub is_paired: bool,
    /// The process that used the most CPU, whose memory is given.
    pub measured_process: Option<String>,
    pub confidence: f64,
    /// A frame that takes longer is a hitch.
    pub hitch_seconds: Option<f64>,
    /// Why some runs are missing.
    pub failures: Vec<String>,
    #[serde(rename = "figures", serialize_with = "serialize_available")]
    pub metrics: Vec<Metric>,
}

#[derive(Serialize)]
pub struct Metric {
    pub id: String,
    /// The display name.
    pub name: String,
    #[serde(skip)]
    pub unit: Unit,
    /// Whether the summary and the terminal's table omit it.
    #[serde(skip)]
    pub is_secondary: bool,
    /// The system is first. Empty if the metric is unavailable.
    pub allocators: Vec<Row>,
    /// For paired runs, a baseline's row and a subject's row for each matchup, with only the
    /// values from that matchup's pairs.
    #[serde(skip)]
    pub paired_rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub stats: SampleStats,
    /// From the system.
    pub difference: Option<Difference>,
    /// From each rival, and for a variant from the pool.
    pub against: Vec<Against>,
}

#[derive(Serialize)]
pub struct Against {
    pub name: String,
    #[serde(flatten)]
    pub difference: Difference,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
    Unknown,
}

type Extractor = dyn Fn(&Run) -> Option<f64>;

/// A metric's definition, and how it is extracted from a run.
struct MetricSource {
    id: String,
    name: String,
    unit: Unit,
    /// The granularity with which the system reports it, or 0.
    resolution: f64,
    has_verdict: bool,
    extract: Box<Extractor>,
}

fn serialize_available<S: Serializer>(metrics: &[Metric], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(metrics.iter().filter(|metric| !metric.allocators.is_empty()))
}

impl Row {
    fn new(runs: &AllocatorRuns, values: impl Iterator<Item = f64>) -> Option<Self> {
        let (name, stats) = (runs.allocator.clone(), SampleStats::from_values(values)?);
        Some(Self { name, stats, difference: None, against: Vec::new() })
    }
}

impl Metric {
    /// The rows to display, whose means are those that the verdicts used.
    pub fn rows(&self) -> &[Row] {
        if self.paired_rows.is_empty() { &self.allocators } else { &self.paired_rows }
    }
}

impl Comparison {
    /// `all` starts with the system. A metric that does not apply to the runs is omitted.
    pub fn new(
        command: Vec<String>,
        game: Game,
        all: &[AllocatorRuns],
        metrics: &[OutputMetric],
        hitch_seconds: Option<f64>,
    ) -> Self {
        let finished = || all.iter().flat_map(|runs| &runs.finished);
        let processes = finished().filter_map(|run| run.measurement.busiest_process.as_ref());
        let frames = finished().filter_map(|run| run.frames.as_ref());
        let hitch_seconds = hitch_seconds.or_else(|| Frames::compute_hitch_threshold(frames));
        let healthy = all.iter().filter(|runs| runs.failure.is_none());
        // A run that ends by itself may have been sampled last while it was freeing its memory.
        let has_final_verdict = finished().all(|run| run.measurement.was_sampled_at_limit());
        let sources = list_metric_sources(metrics, hitch_seconds, has_final_verdict);
        Self {
            summary: String::new(),
            command,
            game: game.path.display().to_string(),
            subject: game.subject,
            runs: healthy.map(|runs| runs.finished.len()).min().unwrap_or(0),
            is_paired: finished().any(|run| run.pair.is_some()),
            measured_process: processes.max_by_key(|one| one.usage.cpu).map(|one| one.name.clone()),
            confidence: CONFIDENCE,
            hitch_seconds,
            failures: all.iter().filter_map(|runs| runs.failure.clone()).collect(),
            metrics: sources.into_iter().filter_map(|source| source.into_metric(all)).collect(),
        }
    }
}

fn list_metric_sources(
    metrics: &[OutputMetric],
    hitch_seconds: Option<f64>,
    has_final_verdict: bool,
) -> Vec<MetricSource> {
    use Unit::*;
    let mut all = vec![
        MetricSource::new("wall_seconds", "Wall time", Seconds, |run| {
            let is_valid = !run.measurement.reached_limit && run.pair.is_none();
            is_valid.then_some(run.measurement.wall.as_secs_f64())
        }),
        MetricSource::new("cpu_seconds", "CPU time", Seconds, |run| {
            Some(run.measurement.cpu.as_secs_f64())
        }),
        MetricSource::new("peak_bytes", "Peak memory", Bytes, |run| {
            // Without a sample, the peak from `wait4` may be the size of this command's own fork.
            run.measurement.final_bytes.map(|_| run.measurement.peak_bytes as f64)
        }),
        MetricSource::new("final_bytes", "Final memory", Bytes, |run| {
            Some(run.measurement.final_bytes? as f64)
        })
        .with_verdict(has_final_verdict),
    ];
    all.extend(metrics.iter().enumerate().map(|(index, metric)| {
        let id = if index == 0 { "metric".into() } else { format!("metric_{}", index + 1) };
        let is_alone = metrics.len() == 1 && !metric.is_named();
        let name = if is_alone { "The program's own metric" } else { metric.name() };
        let (id, name, unit) =
            metric.memory_label.map_or((&*id, name, Unknown), |(id, name)| (id, name, Bytes));
        MetricSource::new(id, name, unit, move |run| run.metrics.get(index).copied())
    }));
    let quantile = |share| move |run: &Run| Some(run.frames.as_ref()?.quantile(share));
    all.extend([
        MetricSource::new("system_seconds", "System time", Seconds, |run| {
            Some(run.measurement.system.as_secs_f64())
        })
        .with_resolution(0.01),
        MetricSource::new("page_faults", "Page faults", Count, |run| {
            Some(run.measurement.faults as f64)
        })
        .with_resolution(1.0),
        MetricSource::new("frame_median_seconds", "Median frame", Seconds, quantile(0.5)),
        MetricSource::new("frame_p99_seconds", "99th percentile frame", Seconds, quantile(0.99)),
        MetricSource::new("frame_worst_seconds", "Worst frame", Seconds, quantile(1.0)),
        MetricSource::new("hitches", "Hitches", Count, move |run| {
            Some(run.frames.as_ref()?.count_longer_than(hitch_seconds?) as f64)
        })
        .with_resolution(1.0),
    ]);
    all
}

impl MetricSource {
    fn new(
        id: &str,
        name: &str,
        unit: Unit,
        extract: impl Fn(&Run) -> Option<f64> + 'static,
    ) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            unit,
            resolution: 0.0,
            has_verdict: true,
            extract: Box::new(extract),
        }
    }

    fn with_resolution(self, resolution: f64) -> Self {
        Self { resolution, ..self }
    }

    fn with_verdict(self, has_verdict: bool) -> Self {
        Self { has_verdict, ..self }
    }

    fn into_metric(self, all: &[AllocatorRuns]) -> Option<Metric> {
        let rows = self.compute_rows(all).or((self.id == "peak_bytes").then(Default::default));
        let (mut allocators, mut paired_rows) = rows?;
        // No process has a size, a CPU time or a fault count of 0, so the system does not report it.
        let is_never_zero =
            self.unit == Unit::Bytes || ["cpu_seconds", "page_faults"].contains(&self.id.as_str());
        if is_never_zero && allocators.iter().all(|row| row.stats.max == 0.0) {
            (allocators, paired_rows) = (Vec::new(), Vec::new());
        }
        let Self { id, name, unit, .. } = self;
        Some(Metric { id, name, unit, is_secondary: false, allocators, paired_rows })
    }

    /// Returns `allocators` and `paired_rows`, or `None` if some allocator's runs have no value.
    fn compute_rows(&self, all: &[AllocatorRuns]) -> Option<(Vec<Row>, Vec<Row>)> {
        let (mut allocators, mut paired_rows) = (Vec::new(), Vec::new());
        for (index, runs) in all.iter().enumerate().filter(|(_, runs)| !runs.finished.is_empty()) {
            let mut row = Row::new(runs, runs.finished.iter().filter_map(&self.extract))?;
            let matchups = list_matchups(all).into_iter().filter(|[subject, _]| *subject == index);
            for baseline in
                matchups.map(|[_, baseline]| &all[baseline]).filter(|_| self.has_verdict)
            {
                let Some(difference) = self.compare(baseline, runs, &mut paired_rows) else {
                    continue;
                };
                match baseline.role {
                    Role::System => row.difference = Some(difference),
                    _ => row.against.push(Against { name: baseline.allocator.clone(), difference }),
                }
            }
            allocators.push(row);
        }
        Some((allocators, paired_rows))
    }

    /// Tests `subject` against `baseline`. If they ran in pairs, appends their rows to `paired_rows`.
    fn compare(
        &self,
        baseline: &AllocatorRuns,
        subject: &AllocatorRuns,
        paired_rows: &mut Vec<Row>,
    ) -> Option<Difference> {
        if subject.finished.iter().all(|run| run.pair.is_none()) {
            let get_stats = |runs: &AllocatorRuns| {
                SampleStats::from_values(runs.finished.iter().filter_map(&self.extract))
            };
            return Some(Difference::from_samples(
                &get_stats(baseline)?,
                &get_stats(subject)?,
                self.resolution,
            ));
        }
        let with_partner = |run: &Run| {
            let partner = baseline.finished.iter().find(|other| other.pair == run.pair)?;
            Some([(self.extract)(partner)?, (self.extract)(run)?])
        };
        let pairs: Vec<_> = subject.finished.iter().filter_map(with_partner).collect();
        let difference = Difference::from_pairs(&pairs, self.resolution);
        paired_rows.push(Row::new(baseline, pairs.iter().map(|pair| pair[0]))?);
        paired_rows
            .push(Row { difference, ..Row::new(subject, pairs.iter().map(|pair| pair[1]))? });
        difference
    }
}
