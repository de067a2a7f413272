//! Formats user-supplied names and measured values for messages.

use std::ffi::OsStr;
use std::io::Write;

/// Prints one line to stderr. Write errors are ignored, so that a closed stream stops no launch.
pub fn print_warning(message: &str) {
    let _ = writeln!(std::io::stderr(), "tinymemmgr: {}", escape_controls(message));
}

/// Escapes control characters, so that a name cannot break a line or control the terminal.
pub fn escape_controls(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Quotes an argument for a POSIX shell.
pub fn quote(argument: impl AsRef<OsStr>) -> String {
    let argument = argument.as_ref().to_string_lossy();
    shlex::try_quote(&argument).map_or_else(|_| escape_controls(&argument), Into::into)
}

pub fn format_command_line(arguments: &[impl AsRef<OsStr>]) -> String {
    arguments.iter().map(quote).collect::<Vec<_>>().join(" ")
}

pub fn format_bytes(count: f64) -> String {
    let sign = if count <= -1.0 { "-" } else { "" };
    format!("{sign}{}", indicatif::HumanBytes(count.abs() as u64))
}

pub fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

pub fn format_seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", seconds * 1e3) } else { format!("{seconds:.2} s") }
}

/// Formats the absolute value of `fraction` as a percentage.
pub fn format_percent(fraction: f64) -> String {
    let percent = fraction.abs() * 100.0;
    format!("{percent:.*}%", usize::from(percent < 10.0))
}
