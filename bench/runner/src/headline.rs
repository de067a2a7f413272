//! The short tables of the README and of docs/performance.md: ours, the best peer and the system.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::allocators::{ITSELF, OURS, PEERS, SYSTEM};
use crate::benchmarks::{self, SIX_PATTERNS, THREE_GAMES};
use crate::markdown::format_table_header;
use crate::options::{AS_ON_MAC, BUSY, HELD_OUT};
use crate::results::{MetricKind, Results};
use crate::summary::{compute_means, find_losses};
use crate::text::format_number;

/// Where a line's values come from. The last field is the mode.
#[derive(Clone, Copy)]
enum Source {
    /// The geometric mean of these benchmarks' times, as a percentage of the system allocator's.
    Time(&'static [&'static str], &'static str),
    /// A benchmark, and one of its metrics.
    Metric(&'static str, &'static str, &'static str),
}
use Source::*;

/// A label, and the source of its values.
type Line = (&'static str, Source);

/// The first three lines are in the README too.
#[rustfmt::skip]
const TIME_LINES: &[Line] = &[
    ("Three games' CPU time, %", Time(THREE_GAMES, "")),
    ("The same, on a busy machine", Time(THREE_GAMES, BUSY)),
    ("The same, as on a Mac", Time(THREE_GAMES, AS_ON_MAC)),
    ("The same, held out", Time(THREE_GAMES, HELD_OUT)),
    ("Godot", Time(&["godot"], "")),
    ("Wesnoth", Time(&["wesnoth"], "")),
    ("Minetest", Time(&["minetest"], "")),
    ("Six synthetic patterns", Time(SIX_PATTERNS, "")),
];

/// The first four lines are in the README too.
#[rustfmt::skip]
const STUTTER_LINES: &[Line] = &[
    ("Godot's worst frame, ms", Metric("godot", "worst_frame_ms", "")),
    ("Worst frame after a 512 MiB unload, ms", Metric("after-unload", "worst_frame_ms", "")),
    ("Worst audio callback, ms", Metric("audio", "worst_call_ms", "")),
    ("Frames of 180 that block behind a loader", Metric("loader", "sleeping_frames", "")),
    ("Worst call after freeing textures, ms", Metric("after-textures", "worst_call_ms", "")),
    ("The 512 MiB unload itself, ms", Metric("after-unload", "unload_ms", "")),
];

/// The first four lines are in the README too.
#[rustfmt::skip]
const MEMORY_LINES: &[Line] = &[
    ("Godot's peak, MiB", Metric("godot", "peak_mib", "")),
    ("Godot's menu after its levels, MiB", Metric("godot-menu", "menu_mib", "")),
    ("A small heap after 1,000 levels, MiB", Metric("soak", "resident_mib", "")),
    ("Waste after five levels, as on a Mac, MiB", Metric("levels", "waste_mib", AS_ON_MAC)),
    ("Waste after five levels, MiB", Metric("levels", "waste_mib", "")),
    ("Waste 3 s into play after the unload, MiB", Metric("after-unload", "early_waste_mib", "")),
    ("Unreclaimable, asleep after freeing 60 MiB", Metric("sleeper", "firm_waste_mib", "")),
    ("100 mostly idle threads, MiB", Metric("idle-threads", "peak_mib", "")),
];

impl Source {
    /// Returns our value, and each rival's name and value.
    fn read_values(self, results: &Results) -> Option<(f64, Vec<(&str, f64)>)> {
        match self {
            Time(benchmark_names, mode) => {
                let means = compute_means(results, benchmark_names, mode);
                let ours = 100.0 * means.iter().find(|(rival, _)| *rival == SYSTEM)?.1.median;
                Some((ours, means.iter().map(|(rival, it)| (*rival, ours / it.median)).collect()))
            }
            Metric(benchmark, metric, mode) => {
                let result = results.find(benchmark, mode)?;
                let rivals = (result.comparisons.iter())
                    .filter_map(|it| Some((&it.rival[..], it.get_rival_median(metric)?)));
                Some((result.get_our_median(metric)?, rivals.collect()))
            }
        }
    }
}

/// Leaves out the lines that lack a peer's or the system's result, and fails if all do.
fn format_table(results: &Results, title: &str, lines: &[Line]) -> Result<String> {
    let format_line = |&(label, source): &Line| {
        let (ours, rivals) = source.read_values(results)?;
        let peers = rivals.iter().filter(|(rival, _)| PEERS.contains(rival));
        let &(peer_name, best) = peers.min_by(|a, b| a.1.total_cmp(&b.1))?;
        let &(_, system) = rivals.iter().find(|(rival, _)| *rival == SYSTEM)?;
        let [ours, best, system] = [ours, best, system].map(format_number);
        Some(format!("| {label} | {ours} | {best} ({peer_name}) | {system} |\n"))
    };
    let body: String = lines.iter().filter_map(format_line).collect();
    ensure!(!body.is_empty(), "no result for the table \"{title}\"; --help lists the parts to run");
    Ok(format_table_header(&[title, OURS, "Best peer", "System"]) + &body)
}

pub fn format_readme_table(results: &Results) -> Result<String> {
    let lines = [&TIME_LINES[..3], &STUTTER_LINES[..4], &MEMORY_LINES[..4]].concat();
    format_table(results, "Lower is better", &lines)
}

/// `chart_path` is relative to the page.
pub fn format_page_sections(results: &Results, chart_path: &str) -> Result<String> {
    Ok(format!(
        "Measured on {}.\n\n## Games\n\n{}\n{}\n## Stutter\n\n{}\n## Memory\n\n{}\n\
         ![Memory while five levels load and unload]({chart_path})\n\n## Rows that we lose\n\n{}",
        results.format_machines(),
        format_table(results, "CPU time; the system's is 100", TIME_LINES)?,
        format_noise(results),
        format_table(results, "Pause", STUTTER_LINES)?,
        format_table(results, "Memory", MEMORY_LINES)?,
        format_losses(results),
    ))
}

/// States the largest difference between two runs of our library in one game.
fn format_noise(results: &Results) -> String {
    let game_results = THREE_GAMES.iter().flat_map(|game| results.find_all(game));
    let ratios = game_results.filter_map(|it| it.find_comparison(ITSELF)?.get_ratio("cpu_s"));
    let differences = ratios.flat_map(|it| [it.low, it.high]).map(|it| 100.0 * (it - 1.0).abs());
    let format_sentence = |percent| {
        format!("Against itself, our library's time in a game differed by up to {percent:.1}%.\n")
    };
    differences.reduce(f64::max).map(format_sentence).unwrap_or_default()
}

/// Returns a list item for each kind of metric. A time has its worst ratio in any mode.
fn format_losses(results: &Results) -> String {
    let format_item = |(title, kind)| {
        let format_entry = |(_, benchmark)| {
            let mut losses = find_losses(results, benchmark);
            losses.retain(|loss| MetricKind::from_name(loss.metric) == kind);
            let name = &losses.first()?.result.benchmark;
            let ratios = losses.iter().filter_map(|it| it.winner.get_ratio(it.metric));
            // A direct interface's ratio is inverted.
            let worst_ratio = ratios.map(|it| it.median.max(1.0 / it.median)).fold(1.0, f64::max);
            Some(match kind {
                MetricKind::Time => format!("`{name}` {worst_ratio:.2}×"),
                _ => format!("`{name}`"),
            })
        };
        let entries = benchmarks::list_all().filter_map(format_entry);
        format!("- **{title}:** {}.\n", entries.pad_using(1, |_| "none".into()).join(", "))
    };
    let kinds = [
        ("Time, over the best rival's", MetricKind::Time),
        ("Pauses", MetricKind::Pause),
        ("Memory", MetricKind::Amount),
    ];
    kinds.map(format_item).concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::allocators::Role::Other;
    use crate::results::BenchmarkResult;

    #[test]
    fn every_line_names_a_metric_that_its_benchmark_shows() {
        for (label, source) in [STUTTER_LINES, MEMORY_LINES].concat() {
            if let Metric(benchmark, metric, _) = source {
                assert!(benchmarks::find(benchmark).unwrap().metrics.contains(&metric), "{label}");
            }
        }
    }

    #[test]
    fn times_are_relative_to_the_system_and_the_best_peer_may_beat_us() {
        let rivals = [
            ("jemalloc", Other, &[[1.0, 1.25]][..]),
            ("mimalloc", Other, &[[2.0, 1.0]][..]),
            (SYSTEM, Other, &[[3.0, 4.0]][..]),
        ];
        let mut results = Results(vec![BenchmarkResult::from_rounds("godot", "cpu_s", &rivals)]);
        let table = format_table(&results, "", TIME_LINES).unwrap();
        assert!(table.ends_with("|---|\n| Godot | 75 | 37.5 (mimalloc) | 100 |\n"), "{table}");
        assert!(format_losses(&results).contains("`godot` 2.00×."));

        results.0[0].mode = ", short".to_owned();
        assert!(format_table(&results, "", TIME_LINES).is_err());
    }
}
