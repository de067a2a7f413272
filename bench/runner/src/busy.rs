//! Background load for `--busy`.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A process that occupies one core until this value is dropped or the runner exits.
pub struct BusyProcess(Child);

impl BusyProcess {
    pub fn spawn(workload_path: &Path) -> Result<Self> {
        let mut command = Command::new(workload_path);
        command.arg("busy").stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(Self(command.spawn().context("cannot start a busy process")?))
    }
}

impl Drop for BusyProcess {
    fn drop(&mut self) {
        // `wait` first closes the child's standard input, at which it exits.
        _ = self.0.wait();
    }
}
