//! Verifies that the injected allocator serves the program's `malloc`.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use tinymemmgr_workloads::Input;
use tinymemmgr_workloads::os::NANO_ZONE;

use crate::allocators::{AllocatorConfig, Role};
use crate::launch::{CompletedRun, Launcher};
use crate::workload::Workload;

/// Checks `served_by`, the library that a synthetic workload reports on every run.
pub fn check_served_by(served_by: &str, workload: Workload, library: Option<&Path>) -> Result<()> {
    let is_active = match (workload, library) {
        (Workload::Program(_), _) => true,
        (_, Some(library)) => fs::canonicalize(served_by).ok() == Some(fs::canonicalize(library)?),
        (Workload::MachO(_), None) => served_by == NANO_ZONE,
        (_, None) => true,
    };
    ensure!(is_active, "not active: malloc was served by {served_by}");
    Ok(())
}

/// Checks any other program with an untimed run at scale 0.01. Our pool must count an allocation.
/// For a peer, the dynamic loader must log that it bound `malloc` to it or, on macOS, loaded it.
pub fn verify_injection(launcher: &Launcher, allocator: &AllocatorConfig) -> Result<()> {
    let (Some(library), Workload::Program(_)) = (&allocator.library, launcher.workload) else {
        return Ok(());
    };
    let run_with_variable = |name: &str, value: &str| {
        let (mut launcher, mut allocator) = (launcher.clone(), allocator.clone());
        launcher.input = Input { scale: 0.01, ..launcher.input };
        allocator.environment.push(("MENU_SECONDS".to_owned(), "0".to_owned()));
        allocator.environment.push((name.to_owned(), value.to_owned()));
        launcher.run(&allocator)
    };
    let is_active = if allocator.role == Role::Pool {
        has_pooled_allocations(run_with_variable("TINYMEMMGR_STATS", "%p.stats")?.home.path())?
    } else if cfg!(target_os = "macos") {
        let name = fs::canonicalize(library)?.file_name().unwrap_or_default().display().to_string();
        run_with_variable("DYLD_PRINT_LIBRARIES", "1")?.measurement.stderr.contains(&name)
    } else {
        let CompletedRun { measurement, library, .. } = run_with_variable("LD_DEBUG", "bindings")?;
        let library = library.unwrap_or_default();
        measurement.stderr.contains(&format!("{} [0]: normal symbol `malloc'", library.display()))
    };
    ensure!(is_active, "not active: {} served no allocation", library.display());
    Ok(())
}

/// Whether `home` has statistics files, and each has a non-zero `pooled_allocations`.
fn has_pooled_allocations(home: &Path) -> Result<bool> {
    let mut counts = Vec::new();
    for entry in fs::read_dir(home)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "stats") {
            let statistics: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
            counts.push(statistics["pooled_allocations"].as_u64());
        }
    }
    Ok(counts.into_iter().min().flatten() > Some(0))
}
