//! The summary of a full self-test, which `tinymemmgr doctor` prints when given no program.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::output;
use crate::selftest::child::Outcome;
use crate::selftest::{self, CheckResult};
use crate::text::{escape_controls, print_warning};

#[derive(Serialize)]
struct Summary {
    version: &'static str,
    system: String,
    library: String,
    /// Whether the library loaded, and no check failed.
    works: bool,
    checks: Vec<CheckResult>,
}

/// Returns exit status 0 if the library works on this machine, and 1 if not.
pub fn execute(library: Result<PathBuf>, as_json: bool) -> Result<i32> {
    let Ok(library) = library.inspect_err(|error| print_warning(&format!("{error:#}"))) else {
        return Ok(1);
    };
    let checks = selftest::run_all_checks(&library);
    let has_failed = |check: &CheckResult| matches!(check.outcome, Outcome::Failed(_));
    let summary = Summary {
        version: env!("CARGO_PKG_VERSION"),
        system: crate::os::system::get_system_build(),
        library: library.display().to_string(),
        works: checks.iter().any(|check| check.outcome == Outcome::Passed)
            && !checks.iter().any(has_failed),
        checks,
    };
    output::print_output(&summary, as_json)?;
    Ok(i32::from(!summary.works))
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Version: {}", self.version)?;
        writeln!(out, "System:  {}", escape_controls(&self.system))?;
        writeln!(out, "Library: {}", escape_controls(&self.library))?;
        for slice in self.checks.chunk_by(|a, b| a.architecture == b.architecture) {
            writeln!(out, "\nAs {}:", slice[0].architecture)?;
            for CheckResult { id, claim, outcome, .. } in slice {
                let (label, reason) = match outcome {
                    Outcome::Passed => ("passed", String::new()),
                    Outcome::Skipped(reason) => {
                        ("skipped", format!(" ({})", escape_controls(reason)))
                    }
                    Outcome::Failed(reason) => {
                        ("FAILED", format!(" ({})", escape_controls(reason)))
                    }
                };
                writeln!(out, "  {label:9}{id:17}{claim}{reason}")?;
            }
        }
        writeln!(out, "\nWorks:   {}", if self.works { "yes" } else { "no" })
    }
}
