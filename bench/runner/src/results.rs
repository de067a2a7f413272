//! Measurements, as they are saved. Every table, list and chart comes from these.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tinymemmgr_cli::compare::statistics::SampleStats;
use tinymemmgr_workloads::report::MemorySample;

use crate::allocators::Role;

#[derive(Default, Serialize, Deserialize)]
pub struct Results(pub Vec<BenchmarkResult>);

/// One benchmark, in one mode.
#[derive(Default, Serialize, Deserialize)]
pub struct BenchmarkResult {
    #[serde(rename = "row")]
    pub benchmark: String,
    pub mode: String,
    pub machine: String,
    #[serde(rename = "columns")]
    pub comparisons: Vec<Comparison>,
    /// Each allocator's name and memory over time, if the workload records that.
    pub timelines: Vec<(String, Vec<MemorySample>)>,
    #[serde(rename = "skipped")]
    pub skip_reason: Option<String>,
    pub failures: Vec<String>,
}

/// Our library against one rival.
#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub rival: String,
    pub role: Role,
    /// For each metric and round, our value and the rival's.
    #[serde(rename = "figures")]
    pub metrics: BTreeMap<String, Vec<[f64; 2]>>,
}

impl Results {
    pub fn load(path: &Path) -> Result<Self> {
        let load = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        load().with_context(|| format!("cannot read results from {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        write_file(path, &serde_json::to_string(self)?)
    }

    /// Replaces an earlier result of the same benchmark and mode.
    pub fn insert(&mut self, result: BenchmarkResult) {
        self.0.retain(|other| (&other.benchmark, &other.mode) != (&result.benchmark, &result.mode));
        self.0.push(result);
    }

    pub fn find(&self, benchmark: &str, mode: &str) -> Option<&BenchmarkResult> {
        self.0.iter().find(|result| result.benchmark == benchmark && result.mode == mode)
    }

    /// Returns the benchmark's result in each mode, the default mode first.
    pub fn find_all(&self, benchmark: &str) -> impl Iterator<Item = &BenchmarkResult> {
        self.list_modes().filter_map(move |mode| self.find(benchmark, mode))
    }

    /// The default mode, which is empty, comes first.
    pub fn list_modes(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|result| &result.mode[..]).sorted().dedup()
    }

    pub fn format_machines(&self) -> String {
        self.0.iter().map(|result| &result.machine).unique().join(", and on ")
    }
}

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

impl BenchmarkResult {
    pub fn find_comparison(&self, rival: &str) -> Option<&Comparison> {
        self.comparisons.iter().find(|comparison| comparison.rival == rival)
    }

    pub fn get_our_median(&self, metric: &str) -> Option<f64> {
        let rounds = self.comparisons.iter().flat_map(|comparison| comparison.get_rounds(metric));
        Some(SampleStats::from_values(rounds.map(|[ours, _]| *ours))?.median)
    }

    /// Returns the reasons why the benchmark, or a rival's runs, are missing.
    pub fn list_errors(&self) -> impl Iterator<Item = String> {
        let skip_reason = self.skip_reason.iter().map(|reason| format!("skipped: {reason}"));
        skip_reason.chain(self.failures.iter().cloned())
    }
}

impl Comparison {
    fn get_rounds(&self, metric: &str) -> &[[f64; 2]] {
        self.metrics.get(metric).map_or(&[], Vec::as_slice)
    }

    pub fn get_rival_median(&self, metric: &str) -> Option<f64> {
        let values = self.get_rounds(metric).iter().map(|[_, theirs]| *theirs);
        Some(SampleStats::from_values(values)?.median)
    }

    /// Returns our value over the rival's, divided within each round.
    pub fn get_ratio(&self, metric: &str) -> Option<Ratio> {
        let ratios = self.get_rounds(metric).iter().map(|[ours, theirs]| ours / theirs);
        let stats = SampleStats::from_values(ratios)?;
        let (low, high) = stats.median_interval();
        Some(Ratio { median: stats.median, low, high })
    }
}

/// Decides how a metric is compared and shown.
#[derive(Clone, Copy, PartialEq)]
pub enum MetricKind {
    /// A total or mean time. It drifts with the machine's speed, so it is shown as a [`Ratio`].
    Time,
    /// The time of the slowest calls or frames, or a count of slow ones. Shown as it is.
    Pause,
    /// Memory, or page faults. Shown as it is.
    Amount,
}

impl MetricKind {
    pub fn from_name(metric: &str) -> Self {
        if ["worst_", "p99", "slow_", "sleeping_"].iter().any(|prefix| metric.starts_with(prefix)) {
            Self::Pause
        } else if matches!(metric.rsplit('_').next(), Some("s" | "ms" | "us" | "ns")) {
            Self::Time
        } else {
            Self::Amount
        }
    }
}

/// A median and its interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Ratio {
    /// The interval runs from the mean of the low ends to that of the high ends, which is conservative.
    pub fn from_geometric_mean(ratios: &[Self]) -> Self {
        let mean = |field: fn(&Self) -> f64| {
            ratios.iter().map(field).product::<f64>().powf(1.0 / ratios.len() as f64)
        };
        Self { median: mean(|it| it.median), low: mean(|it| it.low), high: mean(|it| it.high) }
    }
}

#[cfg(test)]
impl BenchmarkResult {
    /// Each of `rivals` has a name, a role and its rounds of `metric`.
    pub fn from_rounds(
        benchmark: &str,
        metric: &str,
        rivals: &[(&str, Role, &[[f64; 2]])],
    ) -> Self {
        let comparisons = rivals.iter().map(|&(rival, role, rounds)| Comparison {
            rival: rival.to_owned(),
            role,
            metrics: [(metric.to_owned(), rounds.to_vec())].into(),
        });
        Self { benchmark: benchmark.into(), comparisons: comparisons.collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_taken_within_each_round() {
        let rounds = [[1.0, 2.0], [9.0, 12.0], [2.0, 8.0]];
        let result = BenchmarkResult::from_rounds("", "cpu_s", &[("", Role::Other, &rounds)]);
        let ratio = result.comparisons[0].get_ratio("cpu_s").unwrap();
        assert_eq!(ratio, Ratio { median: 0.5, low: 0.25, high: 0.75 });
        let mean = Ratio::from_geometric_mean(&[ratio, Ratio { median: 2.0, low: 1.0, high: 3.0 }]);
        assert_eq!(mean, Ratio { median: 1.0, low: 0.5, high: 1.5 });
    }

    #[test]
    fn a_later_result_replaces_only_the_same_benchmark_and_mode() {
        let mut results = Results::default();
        for fields in [["a", "", "old"], ["a", ", held out", "old"], ["a", "", "new"]] {
            let [benchmark, mode, machine] = fields.map(str::to_owned);
            results.insert(BenchmarkResult { benchmark, mode, machine, ..Default::default() });
        }
        assert_eq!(results.find_all("a").map(|it| &it.machine).collect_vec(), ["new", "old"]);
    }
}
