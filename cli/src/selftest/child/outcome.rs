//! How a check ends, and how long it may take.

use serde::{Deserialize, Serialize};

/// Long enough for Rosetta to translate the command on a busy machine.
pub const TIMEOUT_SECONDS: u32 = 15;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase", tag = "outcome", content = "reason")]
pub enum Outcome {
    Passed,
    Skipped(String),
    Failed(String),
}
