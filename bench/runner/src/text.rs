//! Number formatting, and the report that a terminal shows as the benchmarks finish.

use std::fmt;

use itertools::Itertools;

use crate::allocators::Role;
use crate::benchmarks::{Benchmark, MEANS};
use crate::results::{BenchmarkResult, MetricKind, Ratio, Results};
use crate::summary::compute_means;

impl fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [median, low, high] =
            [self.median, self.low, self.high].map(|value| format_decimals(value, 2.0));
        if self.low == self.high {
            write!(formatter, "{median}×")
        } else {
            write!(formatter, "{median}× ({low}–{high})")
        }
    }
}

/// Formats `value` to about three significant digits, or as an integer if it is one.
pub fn format_number(value: f64) -> String {
    if value.fract() == 0.0 { value.to_string() } else { format_decimals(value, 1.0) }
}

/// Values below `three_decimals_limit` get three decimals.
fn format_decimals(value: f64, three_decimals_limit: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        10.0.. => 1,
        ..0.01 => 5,
        magnitude => 2 + usize::from(magnitude < three_decimals_limit),
    };
    format!("{value:.decimals$}")
}

/// Prints a line for each rival. It always includes page faults and peak memory, and between two
/// builds of ours also the relative change of the peak.
pub fn print_result(benchmark: &Benchmark, result: &BenchmarkResult) {
    let metrics = benchmark.metrics.iter().copied().chain(["faults", "peak_mib"]).unique();
    println!("{}{}", benchmark.name, result.mode);
    for comparison in &result.comparisons {
        let format_cell = |metric| {
            let (ours, theirs) =
                (result.get_our_median(metric)?, comparison.get_rival_median(metric)?);
            let change = match (comparison.role, metric) {
                (Role::Pool, "peak_mib") => format!("({:+.1}%)", 100.0 * (ours / theirs - 1.0)),
                _ => String::new(),
            };
            let [ours, theirs] = [ours, theirs].map(format_number);
            Some(if MetricKind::from_name(metric) == MetricKind::Time {
                format!("{metric} {:<21} ours {ours:<6}", comparison.get_ratio(metric)?.to_string())
            } else {
                format!("{metric} {ours:>6} / {theirs:<6}{change}")
            })
        };
        let cells = metrics.clone().filter_map(format_cell).join("  ");
        println!("  over {:<15} {}", comparison.rival, cells.trim_end());
    }
    result.list_errors().for_each(|error| println!("  {error}"));
}

pub fn print_means(results: &Results) {
    for (name, benchmark_names) in MEANS {
        for mode in results.list_modes() {
            for (rival, ratio) in compute_means(results, benchmark_names, mode) {
                println!("{name}{mode}, over {rival:<15} {ratio}");
            }
        }
    }
}
