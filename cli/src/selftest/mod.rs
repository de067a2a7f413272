//! Tests a library on this machine, by injecting it into copies of this command.

pub mod child;
mod passes;
mod runner;
pub mod summary;

use std::path::Path;
use std::process::{Command, Stdio};

use serde::Serialize;

use crate::inspect::{Cpu, Host, InjectionError, System, read_cpus};
use child::{CHECKS, Check, Outcome};

/// The result of one check on one architecture.
#[derive(Serialize)]
pub struct CheckResult {
    pub id: &'static str,
    pub architecture: String,
    pub claim: &'static str,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Runs every check natively and, on Apple silicon, under Rosetta.
pub fn run_all_checks(library: &Path) -> Vec<CheckResult> {
    let host = Host::current();
    let has_two_architectures = host.system == System::MacOs && host.cpu == Cpu::Arm64;
    let mut results = Vec::new();
    for cpu in [host.cpu].into_iter().chain(has_two_architectures.then_some(Cpu::X86_64)) {
        let mut known_outcome = predict_outcome(library, cpu, host);
        for check @ Check { id, claim, .. } in CHECKS {
            let outcome = known_outcome.clone();
            let outcome = outcome.unwrap_or_else(|| runner::run_check(check, library, cpu));
            let is_skipped = matches!(known_outcome, Some(Outcome::Skipped(_)));
            if *id == CHECKS[0].id && outcome != Outcome::Passed && !is_skipped {
                known_outcome = Some(Outcome::Skipped("the library did not load".into()));
            }
            results.push(CheckResult { id, architecture: cpu.to_string(), claim, outcome });
        }
    }
    results
}

/// Runs the quick checks for a program that will run as `cpu`, unless a pass is cached. If this
/// command lacks that slice, it checks its own architecture.
pub fn run_quick_checks(library: &Path, cpu: Option<Cpu>) -> Option<InjectionError> {
    let own_cpu = Host::current().get_process_cpu();
    let requested = cpu.unwrap_or(own_cpu);
    let marker = passes::get_marker_path(library, requested).ok();
    if marker.as_deref().is_some_and(Path::exists) {
        return None;
    }
    let cpu = if can_run_as(requested) { requested } else { own_cpu };
    if cpu != requested && lacks_slice(library, cpu) {
        return None;
    }
    let mut have_all_passed = true;
    for check in CHECKS.iter().filter(|check| check.is_quick) {
        match runner::run_check(check, library, cpu) {
            Outcome::Passed => {}
            Outcome::Skipped(_) => have_all_passed = false,
            Outcome::Failed(reason) => {
                let (library, check) = (library.into(), check.id);
                return Some(InjectionError::FailedCheck { library, check, reason });
            }
        }
    }
    if let Some(marker) = marker.filter(|_| have_all_passed) {
        // If the marker cannot be written, the next launch checks again.
        let _ = passes::create_marker(&marker);
    }
    None
}

/// Returns the outcome for `cpu`, if it can be determined without starting a child.
fn predict_outcome(library: &Path, cpu: Cpu, host: Host) -> Option<Outcome> {
    let reason = if let Some(error) = InjectionError::check_quarantine(library) {
        // Loading it could bring up a dialog.
        return Some(Outcome::Failed(error.get_reason()));
    } else if cpu != host.cpu && !has_rosetta() {
        "Rosetta is not installed".into()
    } else if !can_run_as(cpu) {
        format!("this command has no {cpu} code; the one in a release archive has")
    } else if cpu != host.cpu && lacks_slice(library, cpu) {
        format!("the library has no {cpu} code")
    } else {
        return None;
    };
    Some(Outcome::Skipped(reason))
}

fn can_run_as(cpu: Cpu) -> bool {
    cpu == Host::current().get_process_cpu()
        || std::env::current_exe().is_ok_and(|own_path| !lacks_slice(&own_path, cpu))
}

fn lacks_slice(file: &Path, cpu: Cpu) -> bool {
    read_cpus(file).is_ok_and(|cpus| !cpus.contains(&cpu))
}

fn has_rosetta() -> bool {
    let mut arch = crate::os::arch::run_as(Cpu::X86_64, &Command::new("/usr/bin/true"));
    arch.stderr(Stdio::null()).status().is_ok_and(|status| status.success())
}
