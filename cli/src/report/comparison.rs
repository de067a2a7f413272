//! The timed runs of `compare`.

use anyhow::Result;
use maud::{Html, html};

use super::markup::{MIB, render_figure};
use crate::compare::{AllocatorRuns, Comparison, Run};
use crate::report::chart::{self, Axes, Series};

/// About one for each two pixels of the chart.
const MAX_DRAWN_FRAMES: usize = 400;

pub fn render_section(comparison: &Comparison, all: &[AllocatorRuns]) -> Result<Html> {
    let memory = select_median_runs(
        all,
        |run| run.measurement.wall.as_secs_f64(),
        |run| {
            let points = run.measurement.memory_over_time().into_iter();
            points.map(|(seconds, bytes)| (seconds, bytes as f64 / MIB)).collect()
        },
    );
    Ok(html! {
        h2 { "Did it help?" }
        p.verdict { (comparison.summary) }
        p { "The " (comparison.subject) " was pooled: " code { (comparison.game) } }
        @for failure in &comparison.failures { p.verdict { "Incomplete: " (failure) } }
        table.verdicts {
            colgroup { @for width in [31, 34, 35] { col style={ "width: " (width) "%" }; } }
            @for metric in &comparison.metrics {
                tbody {
                    tr { th colspan="3" { (metric.name) } }
                    @if metric.allocators.is_empty() { tr { td colspan="3" { "unavailable" } } }
                    @for row in metric.rows() {
                        @let [mean, deviation, range] = metric.format_cells(&row.stats);
                        tr {
                            td { (row.name) }
                            td { (mean) " " span.note { span { (deviation) } " " span { (range) } } }
                            td { @for verdict in metric.format_verdicts(row) { div { (verdict) } } }
                        }
                    }
                }
            }
        }
        p.note { (comparison.describe_method().join(" ")) }
        @if comparison.hitch_seconds.is_some() { (render_stutter(all)?) }
        h2 { "Memory with each allocator" }
        (render_figure(
            "Memory over time with each allocator",
            |width| chart::lines(width, Axes { x: "Seconds", y: "MiB" }, &memory),
        )?)
        p.note { "The chart shows each allocator's median run, by wall time." }
    })
}

fn render_stutter(all: &[AllocatorRuns]) -> Result<Html> {
    let worst = |run: &Run| run.frames.as_ref().map_or(0.0, |frames| frames.quantile(1.0));
    let series = select_median_runs(all, worst, |run| {
        let points = run.frames.iter().flat_map(|frames| frames.over_time(MAX_DRAWN_FRAMES));
        points.map(|(at, seconds)| (at, seconds * 1e3)).collect()
    });
    let draw = |width| chart::lines(width, Axes { x: "Seconds", y: "Frame time in ms" }, &series);
    Ok(html! {
        h2 { "Stutter" }
        (render_figure("Frame times with each allocator", draw)?)
        p.note {
            "The chart shows each allocator's median run, by its worst frame. Where frames are too \
            many to draw, each point is the longest of its stretch."
        }
    })
}

/// For each allocator, the points of its median run by `key`.
fn select_median_runs(
    all: &[AllocatorRuns],
    key: impl Fn(&Run) -> f64,
    points: impl Fn(&Run) -> Vec<(f64, f64)>,
) -> Vec<Series<(f64, f64)>> {
    let series = |runs: &AllocatorRuns| {
        let mut sorted: Vec<_> = runs.finished.iter().map(|run| (key(run), run)).collect();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(Series {
            name: runs.allocator.clone(),
            values: points(sorted.get(sorted.len() / 2)?.1),
        })
    };
    all.iter().filter_map(series).collect()
}
