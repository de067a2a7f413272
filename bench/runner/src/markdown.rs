//! The full results as Markdown: a table for each group, then the benchmarks that we lose.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::allocators::{OURS, Role};
use crate::benchmarks::{Benchmark, GROUPS, Group, MEANS};
use crate::results::{BenchmarkResult, MetricKind, Results};
use crate::summary::{LOSS_RULE, Loss, compute_means, find_losses};
use crate::text::format_number;

const LEGEND: &str = "Lower is better. The column `tinymemmgr` has our values. Under a rival, a \
    value with × is **ours over theirs**, so below 1× we are faster; any other value is the rival's \
    own. A ratio with no interval comes from one round. `itself` is our library against itself, and \
    shows the noise. A value in `ns` is for one allocation and its free, unless the row says \
    otherwise. Waste is resident memory minus live bytes: `early` is after 3 s, and `firm` leaves \
    out the pages that the kernel may reclaim after `MADV_FREE`.";

const DIRECT_LEGEND: &str = "Each ratio is the injected library over a direct interface, so above \
    1× the interface is faster. The interfaces are `tinymemmgr_alloc`, the operators of \
    `tinymemmgr::pooled` and the `GlobalAlloc`, at an alignment of 8. `injected new` is the C++ \
    runtime's operator on the injected library. On x86-64 Linux, link-time optimisation inlines our \
    C++ operators, but not the C code of the peers or of our library.\n\n";

pub fn format_report(results: &Results) -> String {
    let tables = GROUPS.iter().filter_map(|group| format_group(results, group)).join("\n");
    let (machines, losses) = (results.format_machines(), format_losses(results));
    format!(
        "Measured on {machines}.\n\n{LEGEND}\n\n{tables}\n## Rows that we lose\n\n{LOSS_RULE}\n\n{losses}"
    )
}

pub fn format_table_header(titles: &[&str]) -> String {
    format!("| {} |\n{}|\n", titles.join(" | "), "|---".repeat(titles.len()))
}

/// Returns `None` if none of the group's benchmarks has a result.
fn format_group(results: &Results, group: &Group) -> Option<String> {
    let group_results = group.benchmarks.iter().flat_map(|it| results.find_all(it.name));
    let widest_first =
        group_results.sorted_by_key(|it| Reverse(it.comparisons.len())).collect_vec();
    widest_first.first()?;
    let comparisons = widest_first.iter().flat_map(|result| &result.comparisons);
    let rivals = comparisons.clone().map(|it| &it.rival[..]).unique().collect_vec();

    let mut text = format!("## {}\n\n", group.title);
    if comparisons.clone().any(|comparison| comparison.role == Role::Interface) {
        text += DIRECT_LEGEND;
    }
    text += &format_table_header(&[&["Row", "Metric", OURS], &rivals[..]].concat());
    for (name, members) in MEANS.iter().filter(|(_, it)| it[0] == group.benchmarks[0].name) {
        for mode in results.list_modes() {
            let means = compute_means(results, members, mode);
            let format_cell = |rival| {
                means.iter().find(|it| it.0 == rival).map_or(String::new(), |it| it.1.to_string())
            };
            if !means.is_empty() {
                let cells = rivals.iter().copied().map(format_cell).join(" | ");
                text += &format!("| **The {name}{mode}** | geometric mean | | {cells} |\n");
            }
        }
    }
    for benchmark in group.benchmarks {
        for (mode_index, result) in results.find_all(benchmark.name).enumerate() {
            text += &format_result(benchmark, result, mode_index == 0, &rivals);
        }
    }
    Some(text)
}

/// Returns a line for each measured metric. The first carries the label, and any errors.
fn format_result(
    benchmark: &Benchmark,
    result: &BenchmarkResult,
    has_description: bool,
    rivals: &[&str],
) -> String {
    let description = Some(benchmark.description).filter(|it| has_description && !it.is_empty());
    // An error quotes a program's output, which must stay inside its cell.
    let errors = result
        .list_errors()
        .map(|error| format!("`{}`", error.replace(['`', '\n', '\r'], " ").replace('|', "\\|")));
    let name = format!("`{}`{}", benchmark.name, result.mode);
    let label = [name].into_iter().chain(description.map(str::to_owned)).chain(errors).join(": ");
    let format_metric = |metric: &&str| {
        let format_cell = |rival| {
            let comparison = result.find_comparison(rival)?;
            match MetricKind::from_name(metric) {
                MetricKind::Time => comparison.get_ratio(metric).map(|ratio| ratio.to_string()),
                _ => comparison.get_rival_median(metric).map(format_number),
            }
        };
        let cells = rivals.iter().map(|rival| format_cell(rival).unwrap_or_default()).join(" | ");
        Some(format!(" {metric} | {} | {cells} |\n", format_number(result.get_our_median(metric)?)))
    };
    let lines = benchmark.metrics.iter().filter_map(format_metric).pad_using(1, |_| "\n".into());
    format!("| {label} |{}", lines.format("| |"))
}

/// Returns a list item for each benchmark that we lose.
fn format_losses(results: &Results) -> String {
    let format_loss = |Loss { result, metric, winner }: &Loss| {
        let verb = if winner.role == Role::Interface { "trails injection in" } else { "leads in" };
        format!("{} {verb} {metric}{}", winner.rival, result.mode)
    };
    let format_item = |benchmark: &Benchmark| {
        let losses = find_losses(results, benchmark).iter().map(format_loss).join("; ");
        (!losses.is_empty()).then(|| format!("- `{}`: {losses}.\n", benchmark.name))
    };
    GROUPS.iter().flat_map(|group| group.benchmarks).filter_map(format_item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_that_was_not_measured_has_no_line_and_an_error_stays_in_its_cell() {
        let rivals = [("system", Role::Other, &[[2.5, 0.5]][..])];
        let mut result = BenchmarkResult::from_rounds("loader", "worst_frame_ms", &rivals);
        result.failures.push("a | <b>\nc".to_owned());
        let report = format_report(&Results(vec![result]));
        assert!(
            report.contains(": `a \\| <b> c` | worst_frame_ms | 2.50 | 0.500 |\n\n"),
            "{report}"
        );
        assert!(report.ends_with("- `loader`: system leads in worst_frame_ms.\n"));
    }
}
