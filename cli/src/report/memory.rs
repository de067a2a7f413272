//! The process's memory over time, by part.

use anyhow::Result;
use maud::{Html, html};

use super::chart::{self, Axes, Series};
use super::markup::{MIB, render_figure, render_table};
use crate::profile::Verdict;
use crate::profile::memory::{MemoryLog, MemorySample, Part};

/// With fewer samples there is nothing to draw.
const MIN_SAMPLE_COUNT: usize = 4;

pub fn render_section(log: &MemoryLog, verdict: &Verdict) -> Result<Html> {
    let samples = log.list_running_samples();
    if samples.len() < MIN_SAMPLE_COUNT {
        return Ok(html! { h2 { "Memory over time" } p { "The run was too short to draw." } });
    }
    let (unit, divisor) = if log.seconds > 600.0 { ("Minutes", 60.0) } else { ("Seconds", 1.0) };
    let series = Part::ALL.map(|part| {
        let to_point = |(seconds, sample): &(f64, MemorySample)| {
            (seconds / divisor, sample.get_bytes(part) as f64 / MIB)
        };
        Series { name: part.name().into(), values: samples.iter().map(to_point).collect() }
    });
    let draw = |width| chart::stacked(width, Axes { x: unit, y: "MiB" }, &series);
    Ok(html! {
        h2 { "Memory over time" }
        (render_figure("Memory over time, in the parts of the table below", draw)?)
        (render_table(Verdict::COLUMNS, verdict.format_rows()))
        p.note {
            "Live blocks are rounded up to their size classes, and include those in threads' caches. \
            Fragmentation includes the pool's own tables, and pages that were freed in the last few seconds."
        }
    })
}
