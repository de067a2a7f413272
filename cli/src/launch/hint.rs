//! Detects a flag's value that was parsed as the program because its `=` is missing.

use std::ffi::OsString;

use anyhow::{Error, anyhow};

use super::settings;
use crate::text;

/// The flags, other than settings, that take a value only after `=`.
const OTHER_FLAGS: [&str; 2] = ["require", "frames"];

/// Returns the name of the long flag that directly precedes the trailing `arguments`.
pub fn get_previous_flag(arguments: &[OsString]) -> Option<String> {
    let previous = std::env::args_os().rev().nth(arguments.len())?;
    Some(previous.to_str()?.strip_prefix("--")?.into())
}

/// Adds a hint to `error`, the reason why the first of the trailing `arguments` cannot start.
pub fn add_hint(error: Error, arguments: &[OsString]) -> Error {
    let flag = &*get_previous_flag(arguments).unwrap_or_default();
    if arguments.len() < 2 || !(OTHER_FLAGS.contains(&flag) || settings::has_optional_value(flag)) {
        return error;
    }
    let value = text::quote(&arguments[0]);
    anyhow!(
        "{value} was taken for the program; for the flag's value, type --{flag}={value} ({error:#})"
    )
}
