//! Formats a comparison, for the terminal and for the report.

use std::fmt;

use super::comparison::{Comparison, Metric, Row, Unit};
use crate::compare::statistics::{Difference, SampleStats, Verdict};
use crate::text;

impl Comparison {
    /// Returns sentences on how the metrics were measured and how to read them.
    pub fn describe_method(&self) -> Vec<String> {
        let named = self.measured_process.as_ref().map(|name| format!("the process {name:?}"));
        let order = if self.is_paired {
            "runs each, in pairs on one core"
        } else {
            "interleaved runs each"
        };
        let get_first_rows = || self.metrics.iter().map(Metric::rows).find(|rows| !rows.is_empty());
        let counts = || get_first_rows().into_iter().flatten().map(|row| row.stats.values.len());
        let runs = match (counts().min(), counts().max()) {
            (Some(fewest), Some(most)) if fewest < most => format!("{fewest} to {most}"),
            (_, most) => most.unwrap_or(0).to_string(),
        };
        let mut lines = vec![
            format!(
                "Mean ± standard deviation (range) of {runs} {order}. Memory is that of {}.",
                named.as_deref().unwrap_or("the program")
            ),
            "A verdict's ± is the smallest difference that these runs could have seen. More --runs \
             shrink it."
                .into(),
        ];
        let hitch = |limit| format!("A hitch is a frame of over {}.", text::format_seconds(limit));
        let find_metric = |id| self.list_shown_metrics().find(|metric| metric.id == id);
        lines.extend(find_metric("hitches").and(self.hitch_seconds).map(hitch));
        let lacks_verdict = |metric: &Metric| {
            !metric.allocators.is_empty()
                && metric.allocators.iter().all(|row| row.difference.is_none())
        };
        if find_metric("final_bytes").is_some_and(lacks_verdict) {
            lines.push("Final memory has no verdict, since it may be sampled during shutdown. Use --duration.".into());
        }
        lines
    }

    pub(super) fn list_shown_metrics(&self) -> impl Iterator<Item = &Metric> {
        self.metrics.iter().filter(|metric| !metric.is_secondary)
    }
}

impl Metric {
    /// The mean, the deviation and the range.
    pub fn format_cells(&self, stats: &SampleStats) -> [String; 3] {
        let format_value = |value: f64| self.format_value(value, stats);
        let range = format!("({} to {})", format_value(stats.min), format_value(stats.max));
        [format_value(stats.mean), format!("± {}", format_value(stats.deviation)), range]
    }

    /// Against the system, which is empty for the system itself, and then against each other one.
    pub fn format_verdicts(&self, row: &Row) -> Vec<String> {
        let verdict = |difference: &Difference| self.format_verdict(difference, &row.stats);
        let others = row.against.iter().map(|other| {
            format!(
                "against {}: {}",
                text::escape_controls(&other.name),
                verdict(&other.difference)
            )
        });
        [row.difference.as_ref().map(verdict).unwrap_or_default()]
            .into_iter()
            .chain(others)
            .collect()
    }

    /// A difference from a baseline of 0 is given in the metric's own unit.
    fn format_verdict(&self, difference: &Difference, stats: &SampleStats) -> String {
        let Difference { change, margin, gap, gap_margin, verdict, .. } = *difference;
        let [size, margin] = match change.is_finite() {
            true if margin > change.abs().max(1.0) => {
                [text::format_percent(change), "over 100%".into()]
            }
            true => [change, margin].map(text::format_percent),
            false => [gap, gap_margin].map(|value| self.format_value(value.abs(), stats)),
        };
        let margin = if gap_margin.is_finite() { format!(" ± {margin}") } else { String::new() };
        let sign = if gap < 0.0 { '-' } else { '+' };
        match verdict {
            Verdict::Lower => format!("{size} lower ({})", margin.trim_start()),
            Verdict::Higher => format!("{size} higher ({})", margin.trim_start()),
            Verdict::Noise => format!("only noise ({sign}{size}{margin})"),
            Verdict::TooFewRuns => format!("too few runs to tell ({sign}{size}{margin})"),
        }
    }

    pub(super) fn format_value(&self, value: f64, stats: &SampleStats) -> String {
        match self.unit {
            Unit::Seconds => text::format_seconds(value),
            Unit::Bytes => text::format_bytes(value),
            Unit::Count if stats.mean < 100.0 => format!("{value:.1}"),
            Unit::Count => text::format_count(value.round() as u64),
            Unit::Unknown => {
                let decimals = (3.0 - stats.mean.abs().log10().floor()).clamp(0.0, 9.0);
                format!("{value:.*}", decimals as usize)
            }
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", text::escape_controls(&self.summary))?;
        for failure in &self.failures {
            writeln!(out, "Incomplete: {}", text::escape_controls(failure))?;
        }
        writeln!(out)?;
        let rows = self.metrics.iter().flat_map(|metric| &metric.allocators);
        let width = rows.map(|row| row.name.chars().count()).max().unwrap_or(0);
        for metric in self.list_shown_metrics() {
            writeln!(out, "{}", text::escape_controls(&metric.name))?;
            if metric.allocators.is_empty() {
                writeln!(
                    out,
                    "  unavailable: not reported by this system, or not in so short a run"
                )?;
            }
            for row in metric.rows() {
                let [mean, deviation, range] = metric.format_cells(&row.stats);
                let name = text::escape_controls(&row.name);
                let verdicts = metric.format_verdicts(row).join("\n    ");
                let line =
                    format!("  {name:width$} {mean:>11} {deviation:12} {range:27} {verdicts}");
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        writeln!(out, "\nThe {} was pooled: {}", self.subject, text::escape_controls(&self.game))?;
        write!(out, "{}", self.describe_method().join("\n"))
    }
}
