//! The HTML report: one page that needs no other file and runs no script.
//!
//! `maud` escapes every value. Only the style sheet and charts go in as markup.

mod calls;
pub mod chart;
mod comparison;
mod markup;
mod memory;
mod modules;
mod stacks;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use maud::{DOCTYPE, Html, html};

use crate::compare::{AllocatorRuns, Comparison};
use crate::profile::recording::Recording;
use crate::store::output_file::OutputFile;
use crate::text;

/// The page is rewritten this often during a run, in case the command is killed along with the program.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// Writing it may take one part in this many of a processor's time.
const OVERHEAD_DIVISOR: u32 = 50;
/// Looking up names is slow at first, so the earliest pages do without them.
const SYMBOLIZE_DELAY: Duration = Duration::from_secs(30);

/// The file that the page goes to.
pub struct Report {
    file: OutputFile,
    next_refresh_time: Instant,
}

impl Report {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            file: OutputFile::create(path, "--report", &["html", "htm"])?,
            next_refresh_time: Instant::now(),
        })
    }

    /// Writes the page so far, if the refresh interval has passed. A failure shows at the final [`Self::write`].
    pub fn refresh_if_due(&mut self, command_line: &[OsString], recording: &Recording) {
        let started_at = Instant::now();
        if started_at >= self.next_refresh_time {
            let _ = self.write(command_line, recording, None);
            let interval =
                REFRESH_INTERVAL.min(recording.wall).max(started_at.elapsed() * OVERHEAD_DIVISOR);
            self.next_refresh_time = started_at + interval;
        }
    }

    pub fn write(
        &self,
        command_line: &[OsString],
        recording: &Recording,
        compared: Option<(&Comparison, &[AllocatorRuns])>,
    ) -> Result<()> {
        self.replace(render_page(command_line, Some(recording), compared)?)
    }

    /// The timed runs alone, which a failure of the profiled run must not lose.
    pub fn write_comparison(
        &self,
        command_line: &[OsString],
        comparison: &Comparison,
        runs: &[AllocatorRuns],
    ) -> Result<()> {
        self.replace(render_page(command_line, None, Some((comparison, runs)))?)
    }

    fn replace(&self, page: Html) -> Result<()> {
        self.file.replace(|out| out.write_all(page.into_string().as_bytes()))
    }
}

fn render_page(
    command_line: &[OsString],
    recording: Option<&Recording>,
    compared: Option<(&Comparison, &[AllocatorRuns])>,
) -> Result<Html> {
    let program = Path::new(command_line.first().context("no program was given")?);
    let name = program.file_name().unwrap_or(program.as_os_str()).display();
    Ok(html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "tinymemmgr: " (name) }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body {
                h1 { "Memory report: " (name) }
                p { code { (text::format_command_line(command_line)) } }
                @if let Some((comparison, runs)) = compared {
                    (comparison::render_section(comparison, runs)?)
                }
                @if let Some(recording) = recording { (render_profiled_run(recording)?) }
            }
        }
    })
}

fn render_profiled_run(recording: &Recording) -> Result<Html> {
    let profile = recording.get_profile(recording.wall > SYMBOLIZE_DELAY);
    let (verdict, process_table) = (&profile.verdict, recording.get_process_table());
    let unpooled = match recording.record().map_or_else(|| recording.check_directory(), |_| Ok(()))
    {
        Err(error) => Some(format!("not profiled: {error:#}")),
        Ok(()) => (process_table.get_unpooled_reason(None))
            .map(|reason| format!("{}: {reason}", process_table.get_verdict())),
    };
    let end = recording.end.as_deref();
    Ok(html! {
        h2 { "The profiled run" }
        @if let Some(text) = unpooled { p.verdict { "The " (process_table.get_subject()) " was " (text) "." } }
        p.verdict id="growth" {
            strong { (verdict.sentences[0]) }
            @for sentence in &verdict.sentences[1..] { br; (sentence) }
        }
        @if let Some(heap) = &profile.heap { p { (heap.describe()) } }
        table {
            tr { th { "Process" } td { (recording.describe_process()) } }
            tr { th { "End" } td { (end.unwrap_or("not seen: the program was still running")) } }
            tr { th { "Wall time" } td { (text::format_seconds(recording.wall.as_secs_f64())) } }
            tr { th { "CPU time" } td { (text::format_seconds(recording.cpu.as_secs_f64())) } }
            @if let Some(bytes) = verdict.process_peak_bytes {
                tr { th { "Peak memory" } td { (text::format_bytes(bytes as f64)) } }
            }
        }
        (memory::render_section(recording.log(), verdict)?)
        (stacks::render_section(&profile))
        @if !profile.modules.modules.is_empty() { (modules::render_section(&profile.modules)) }
        @if let Some((heap, process)) = profile.heap.as_ref().zip(recording.record()) {
            (calls::render_section(heap, &process.record)?)
        }
    })
}
