//! Extracts metrics and frame times from a program's output.

use anyhow::{Context, Result, bail, ensure};
use regex_lite::{Captures, Regex, RegexBuilder};

use super::frames::Frames;
use crate::measure::Measurement;

/// The valid names of a frame time's capture group, and each unit in seconds.
const UNITS: [(&str, f64); 4] = [("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)];

/// The value of one `--metric` flag.
#[derive(Clone)]
pub struct MetricPattern(Regex);

/// A number that the program prints.
pub struct OutputMetric {
    regex: Regex,
    /// The named group that holds it, if the pattern has any.
    group: Option<String>,
    /// The id and display name of a built-in metric that is in bytes.
    pub memory_label: Option<(&'static str, &'static str)>,
}

#[derive(Clone)]
pub struct FramePattern {
    regex: Regex,
    unit: Option<(&'static str, f64)>,
}

impl MetricPattern {
    pub fn parse(pattern: &str) -> Result<Self> {
        compile_regex(pattern).map(Self)
    }

    /// One for each named group, or else one for the whole pattern.
    pub fn list_metrics(&self) -> Vec<OutputMetric> {
        let mut groups: Vec<_> =
            self.0.capture_names().flatten().map(|it| Some(it.into())).collect();
        groups.resize(groups.len().max(1), None);
        groups
            .into_iter()
            .map(|group| OutputMetric { regex: self.0.clone(), group, memory_label: None })
            .collect()
    }
}

impl OutputMetric {
    pub fn name(&self) -> &str {
        self.group.as_deref().unwrap_or(self.regex.as_str())
    }

    pub fn is_named(&self) -> bool {
        self.group.is_some()
    }

    /// Returns the last match on stdout, or else on stderr.
    pub fn find(&self, run: &Measurement) -> Result<f64> {
        let last_in = |output| find_values(&self.regex, self.group.as_deref(), output).last();
        match get_streams(run).into_iter().find_map(last_in) {
            Some(value) => parse_number("--metric", value),
            None => bail!("{}", describe_no_match("--metric", &self.regex, run)),
        }
    }
}

impl FramePattern {
    pub fn parse(pattern: &str) -> Result<Self> {
        let regex = compile_regex(pattern)?;
        let names: Vec<_> = regex.capture_names().flatten().collect();
        let unit = UNITS.into_iter().find(|(unit, _)| names == [*unit]);
        ensure!(
            names.is_empty() || unit.is_some(),
            "only one group may have a name, and that is its unit: s, ms, us or ns"
        );
        Ok(Self { regex, unit })
    }

    /// Every match on stdout, or else on stderr.
    pub fn find(&self, run: &Measurement) -> Result<Frames> {
        ensure!(
            !run.is_output_cut,
            "the program printed over 64 MiB, which is more than --frames reads"
        );
        let (group, scale) = (self.unit.map(|unit| unit.0), self.unit.map_or(1e-3, |unit| unit.1));
        let seconds = |value| {
            let time = parse_number("--frames", value)?;
            ensure!(
                time >= 0.0,
                "--frames found {value:?}, but a frame time cannot be less than 0"
            );
            Ok(time * scale)
        };
        let all_in = |output| find_values(&self.regex, group, output).collect::<Vec<_>>();
        let found = get_streams(run).into_iter().map(all_in).find(|all| !all.is_empty());
        let found = found.with_context(|| describe_no_match("--frames", &self.regex, run))?;
        Frames::new(found.into_iter().map(seconds).collect::<Result<_>>()?)
            .context("--frames matched once, and needs the time of every frame")
    }
}

fn compile_regex(pattern: &str) -> Result<Regex> {
    ensure!(!pattern.is_empty(), "expected a pattern");
    Ok(RegexBuilder::new(pattern).multi_line(true).crlf(true).build()?)
}

/// A terminated program may have flushed a partial line, which is dropped.
fn get_streams(run: &Measurement) -> [&str; 2] {
    [&run.stdout, &run.stderr].map(|output| match output.rfind(['\n', '\r']) {
        Some(end) if run.reached_limit => &output[..=end],
        _ => &output[..],
    })
}

/// Returns each match's named group, or else its first matched group, or else the whole match.
fn find_values<'a>(
    regex: &Regex,
    group: Option<&str>,
    output: &'a str,
) -> impl Iterator<Item = &'a str> {
    let value = move |found: Captures<'a>| match group {
        Some(name) => found.name(name),
        None => found.iter().skip(1).flatten().next().or(found.get(0)),
    };
    regex.captures_iter(output).filter_map(value).map(|value| value.as_str())
}

fn parse_number(flag: &str, value: &str) -> Result<f64> {
    let number = value.trim().parse().ok().filter(|number: &f64| number.is_finite());
    number.with_context(|| {
        format!("{flag} found {value:?}; put parentheses around a number such as 1234.5")
    })
}

fn describe_no_match(flag: &str, regex: &Regex, run: &Measurement) -> String {
    let hint = if run.reached_limit { ", or it had not flushed that output" } else { "" };
    format!("the program printed nothing that {flag} '{regex}' matches{hint}")
}
