//! A comparison's conclusion: how the pool differs from the system allocator.

use super::comparison::{Comparison, Metric, Unit};
use super::statistics::{Difference, Verdict};
use crate::text;

impl Comparison {
    /// Sets `summary` from the metrics that are not in `secondary_ids`. Unless `is_verbose`, also
    /// removes those from the terminal's table.
    pub fn summarize(&mut self, secondary_ids: &[&str], is_verbose: bool) {
        let is_secondary = |metric: &Metric| secondary_ids.contains(&metric.id.as_str());
        let primary = self.metrics.iter().filter(|metric| !is_secondary(metric));
        // The pool's row follows the system's.
        let results = primary.filter_map(|it| Some((it, it.allocators.get(1)?.difference?)));
        self.summary = describe_results(&results.collect::<Vec<_>>(), self.runs);
        for metric in &mut self.metrics {
            metric.is_secondary = is_secondary(metric) && !is_verbose;
        }
    }
}

fn describe_results(results: &[(&Metric, Difference)], run_count: usize) -> String {
    let (mut better, mut worse, mut changed, mut undecided) = (vec![], vec![], vec![], vec![]);
    for (metric, difference) in results {
        let (list, direction) = match (difference.verdict, metric.unit) {
            (Verdict::Noise, _) => continue,
            (Verdict::TooFewRuns, _) => {
                undecided.push((difference.required_runs, get_inline_name(metric)));
                continue;
            }
            // Whether more of a program's own metric is better is unknown.
            (Verdict::Lower, Unit::Unknown) => (&mut changed, "lower"),
            (Verdict::Higher, Unit::Unknown) => (&mut changed, "higher"),
            (Verdict::Lower, _) => (&mut better, "lower"),
            (Verdict::Higher, _) => (&mut worse, "higher"),
        };
        let size = match difference.change.is_finite() {
            true => text::format_percent(difference.change),
            false => metric.format_value(difference.gap.abs(), &metric.allocators[1].stats),
        };
        list.push(format!("{} ({size} {direction})", get_inline_name(metric)));
    }

    let groups = [("is better in", better), ("is worse in", worse), ("changes", changed)];
    let groups = groups.iter().filter(|(_, items)| !items.is_empty());
    let clauses: Vec<_> = groups.map(|(verb, items)| format!("{verb} {}", join(items))).collect();
    let conclusion = match (&clauses[..], &undecided[..]) {
        _ if results.is_empty() => return "Too few runs have finished to compare.".into(),
        ([], []) => "tinymemmgr makes no measurable difference.".into(),
        ([], _) => "These runs show no clear difference.".into(),
        _ => format!("tinymemmgr {}.", clauses.join("; it ")),
    };
    [Some(conclusion), describe_undecided(undecided, run_count)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ")
}

/// `undecided` holds each metric's required number of runs, and its name.
fn describe_undecided(undecided: Vec<(Option<usize>, String)>, run_count: usize) -> Option<String> {
    let describe = |(required_runs, name): (Option<usize>, String)| match required_runs {
        Some(count) => format!("{name} (about {} more)", count.saturating_sub(run_count).max(1)),
        None => name,
    };
    let items: Vec<_> = undecided.into_iter().map(describe).collect();
    (!items.is_empty()).then(|| format!("More runs are needed to decide {}.", join(&items)))
}

/// Returns the metric's name for the middle of a sentence. A user's name and an acronym keep
/// their case.
fn get_inline_name(metric: &Metric) -> String {
    let is_built_in = metric.unit != Unit::Unknown || metric.name.starts_with("The ");
    match is_built_in && !metric.name.starts_with("CPU") {
        true => metric.name.to_lowercase(),
        false => metric.name.clone(),
    }
}

fn join(items: &[String]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::compare::{AllocatorRuns, Comparison, Game, Role, Run};
    use crate::measure::Measurement;

    /// Each allocator's runs are given as CPU milliseconds and peak bytes.
    fn compare(system: &[(u64, u64)], pool: &[(u64, u64)]) -> Comparison {
        let to_run = |&(cpu_ms, peak_bytes): &(u64, u64)| {
            let (cpu, wall) = (Duration::from_millis(cpu_ms), Duration::from_secs(1));
            let final_bytes = Some(peak_bytes);
            let measurement =
                Measurement { cpu, wall, peak_bytes, final_bytes, ..Measurement::default() };
            Run { measurement, metrics: Vec::new(), frames: None, pair: None }
        };
        let all = [(Role::System, system), (Role::Pool, pool)].map(|(role, runs)| AllocatorRuns {
            finished: runs.iter().map(to_run).collect(),
            ..AllocatorRuns::new("", role)
        });
        let game = Game { path: "game".into(), subject: "game" };
        let mut comparison = Comparison::new(Vec::new(), game, &all, &[], None);
        comparison.summarize(&["system_seconds", "page_faults"], false);
        comparison
    }

    #[test]
    fn the_summary_names_what_is_better_worse_or_undecided() {
        assert_eq!(
            compare(&[(100, 40); 3], &[(80, 50); 3]).summary,
            "tinymemmgr is better in CPU time (20% lower); it is worse in peak memory (25% higher)."
        );
        let [system, pool] = [[9, 10, 11], [8, 9, 10]].map(|runs| runs.map(|cpu_ms| (cpu_ms, 40)));
        assert_eq!(
            compare(&system, &system[..0]).summary,
            "Too few runs have finished to compare."
        );
        assert_eq!(
            compare(&[(9, 4); 2], &[(9, 4); 2]).summary,
            "tinymemmgr makes no measurable difference."
        );
        assert!(compare(&system, &pool).summary.ends_with("decide CPU time (about 13 more)."));
    }

    #[test]
    fn a_peak_of_zero_is_unavailable() {
        let table = compare(&[(100, 0); 2], &[(80, 0); 2]).to_string();
        assert!(table.contains("Peak memory\n  unavailable") && !table.contains("0 B"), "{table}");
    }
}
