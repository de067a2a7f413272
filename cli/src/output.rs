//! A subcommand's answer on stdout.

use std::io::{Write, stdout};

use anyhow::Result;

/// Prints an answer for a person, or as JSON.
pub fn print_output(
    answer: &(impl std::fmt::Display + serde::Serialize),
    as_json: bool,
) -> Result<()> {
    let text = if as_json { serde_json::to_string_pretty(answer)? } else { answer.to_string() };
    Ok(writeln!(stdout(), "{}", text.trim_end())?)
}
