//! Writes the results into the manual and the README.

use std::fs;

use anyhow::{Context, Result};
use tinymemmgr_cli::report::chart::{self, Axes, Series};
use tinymemmgr_workloads::report::MemorySample;

use crate::dependencies::get_project_path;
use crate::results::{Results, write_file};
use crate::{headline, markdown};

const BEGIN_MARKER: &str = "<!-- scripts/bench.sh --publish writes from here -->\n";
const END_MARKER: &str = "<!-- to here -->\n";
const CHART_NAME: &str = "performance-memory.svg";
const RESULTS_HEADER: &str = "# Benchmark results\n\n\
    `scripts/bench.sh --publish` generates this file. [Performance](performance.md) has the method.";

/// Changes no file unless all of them can be generated.
pub fn publish(results: &Results) -> Result<()> {
    let page_sections = headline::format_page_sections(results, CHART_NAME)?;
    let full_report = format!("{RESULTS_HEADER}\n\n{}", markdown::format_report(results));
    let files = [
        replace_block("README.md", &headline::format_readme_table(results)?)?,
        replace_block("docs/performance.md", &page_sections)?,
        ("docs/performance-results.md", full_report),
        (&format!("docs/{CHART_NAME}"), draw_memory_chart(results)?),
    ];
    files.iter().try_for_each(|(path, text)| write_file(&get_project_path(path), text))
}

/// Returns `path`, and that file's text with `block` between its markers.
fn replace_block<'a>(path: &'a str, block: &str) -> Result<(&'a str, String)> {
    let text = fs::read_to_string(get_project_path(path));
    let text = text.with_context(|| format!("cannot read {path}"))?;
    let (prefix, suffix) = (text.split_once(BEGIN_MARKER))
        .and_then(|(prefix, rest)| Some((prefix, rest.split_once(END_MARKER)?.1)))
        .with_context(|| format!("{path} lacks the lines\n{BEGIN_MARKER}{END_MARKER}"))?;
    Ok((path, format!("{prefix}{BEGIN_MARKER}\n{block}\n{END_MARKER}{suffix}")))
}

fn draw_memory_chart(results: &Results) -> Result<String> {
    let timelines = results.find("levels", "").map_or(&[][..], |levels| &levels.timelines);
    let (_, our_timeline) = timelines.first().context("the chart needs the row `levels`")?;
    let to_series =
        |name: &str, samples: &[MemorySample], field: fn(&MemorySample) -> f64| Series {
            name: name.to_owned(),
            values: samples.iter().map(|sample| (sample.seconds, field(sample))).collect(),
        };
    let resident = timelines.iter().map(|(name, it)| to_series(name, it, |it| it.resident_mib));
    let live = to_series("live blocks", our_timeline, |sample| sample.live_mib);
    let axes = Axes { x: "Seconds: five levels load and unload, then light play", y: "MiB" };
    chart::lines(chart::WIDE, axes, &resident.chain([live]).collect::<Vec<_>>())
}
