//! Aggregates of the results: geometric means, and the benchmarks that we lose.

use crate::allocators::{ITSELF, Role};
use crate::benchmarks::{self, Benchmark};
use crate::results::{BenchmarkResult, Comparison, MetricKind, Ratio, Results};

/// Returns each rival's name, and the geometric mean of our first metric over the rival's. A rival
/// is left out unless it ran all of `benchmark_names` in `mode`.
pub fn compute_means<'a>(
    results: &'a Results,
    benchmark_names: &[&str],
    mode: &str,
) -> Vec<(&'a str, Ratio)> {
    let compute_mean = |Comparison { rival, .. }: &'a Comparison| {
        let ratios = benchmark_names.iter().map(|name| {
            let metric = benchmarks::find(name)?.metrics[0];
            results.find(name, mode)?.find_comparison(rival)?.get_ratio(metric)
        });
        Some((&rival[..], Ratio::from_geometric_mean(&ratios.collect::<Option<Vec<_>>>()?)))
    };
    let first_result = results.find(benchmark_names[0], mode);
    first_result.iter().flat_map(|result| &result.comparisons).filter_map(compute_mean).collect()
}

/// A metric of one result in which a rival beats us.
pub struct Loss<'a> {
    pub result: &'a BenchmarkResult,
    pub metric: &'static str,
    /// The rival that is furthest ahead.
    pub winner: &'a Comparison,
}

/// Explains [`find_winner`] to a reader of the results.
pub const LOSS_RULE: &str = "A row is lost if a rival is ahead by 1% of a time, over its whole \
    interval and by more than `itself` differs; by a quarter of a pause and 0.1 ms or one count; or \
    by 2% of an amount and half its unit.";

/// Page faults explain a loss and are not one. Nor is a low share of huge pages.
pub fn find_losses<'a>(results: &'a Results, benchmark: &Benchmark) -> Vec<Loss<'a>> {
    let metrics =
        benchmark.metrics.iter().filter(|name| !matches!(**name, "faults" | "base_page_percent"));
    let find_in_all_modes = |&metric| {
        let to_loss =
            move |result| Some(Loss { result, metric, winner: find_winner(result, metric)? });
        results.find_all(benchmark.name).filter_map(to_loss)
    };
    metrics.flat_map(find_in_all_modes).collect()
}

/// Applies [`LOSS_RULE`]. A direct interface of ours loses if the injected library beats it.
fn find_winner<'a>(result: &'a BenchmarkResult, metric: &str) -> Option<&'a Comparison> {
    let self_ratio = result.find_comparison(ITSELF).and_then(|it| it.get_ratio(metric));
    let min_ratio = 1.0 + self_ratio.map_or(0.0, |it| (it.median - 1.0).abs()).max(0.01);
    let get_excess = |comparison: &Comparison| {
        let (ours, theirs) = (result.get_our_median(metric)?, comparison.get_rival_median(metric)?);
        let Ratio { median, low, high } = comparison.get_ratio(metric)?;
        let (excess, is_significant) = match (comparison.role, MetricKind::from_name(metric)) {
            (Role::Pool, _) => return None,
            (Role::Interface, _) => (1.0 / median - min_ratio, high < 1.0),
            (Role::Other, MetricKind::Time) => (median - min_ratio, low > 1.0),
            (Role::Other, MetricKind::Pause) => {
                let min_difference = if metric.ends_with("_us") { 100.0 } else { 0.1 };
                (ours - 1.25 * theirs, ours - theirs > min_difference)
            }
            (Role::Other, MetricKind::Amount) => {
                (ours - theirs - 0.02 * theirs.abs(), ours - theirs > 0.5)
            }
        };
        (is_significant && excess > 0.0).then_some(excess)
    };
    let winners = result.comparisons.iter().filter_map(|it| Some((it, get_excess(it)?)));
    winners.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(comparison, _)| comparison)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOWER: [f64; 2] = [1.1, 1.0];
    const FASTER: [f64; 2] = [0.9, 1.0];

    fn is_lost(role: Role, metric: &str, rounds: &[[f64; 2]]) -> bool {
        let result = BenchmarkResult::from_rounds("", metric, &[("rival", role, rounds)]);
        find_winner(&result, metric).is_some()
    }

    #[test]
    fn a_time_is_lost_only_beyond_its_interval_and_to_another_allocator() {
        assert!(is_lost(Role::Other, "cpu_s", &[SLOWER; 3]));
        assert!(!is_lost(Role::Other, "cpu_s", &[SLOWER, SLOWER, FASTER]));
        assert!(!is_lost(Role::Pool, "cpu_s", &[SLOWER; 3]));
        assert!(is_lost(Role::Interface, "ns", &[FASTER; 3]));
        assert!(!is_lost(Role::Interface, "ns", &[SLOWER; 3]));
    }

    #[test]
    fn a_time_is_not_lost_within_our_difference_from_ourselves() {
        let rivals =
            [(ITSELF, Role::Pool, &[[0.8, 1.0]][..]), ("rival", Role::Other, &[SLOWER][..])];
        assert!(find_winner(&BenchmarkResult::from_rounds("", "ns", &rivals), "ns").is_none());
    }

    #[test]
    fn pauses_and_amounts_have_a_relative_and_an_absolute_threshold() {
        assert!(is_lost(Role::Other, "worst_frame_ms", &[[0.6, 0.4]]));
        assert!(!is_lost(Role::Other, "worst_call_ms", &[[0.06, 0.02]]));
        assert!(is_lost(Role::Other, "sleeping_frames", &[[1.0, 0.0]]));
        assert!(!is_lost(Role::Other, "sleeping_frames", &[[0.0, 0.0]]));
        assert!(is_lost(Role::Other, "growth_percent", &[[3.0, 0.0]]));
        assert!(!is_lost(Role::Other, "peak_mib", &[[101.0, 100.0]]));
    }
}
