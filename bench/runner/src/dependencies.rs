//! The libraries and programs that benchmarks need, each built or installed on first use.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use thiserror::Error;
use tinymemmgr_cli::inject::LIBRARY_NAME;

/// A dependency that cannot be installed on this machine. The benchmarks that need it are skipped.
#[derive(Debug, Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

/// Resolves `path` against the root of the checkout.
pub fn get_project_path(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    root.expect("bench/runner has two parent directories").join(path)
}

#[derive(Default)]
pub struct Dependencies {
    paths: HashMap<&'static str, PathBuf>,
    library_directories: Vec<TempDir>,
}

impl Dependencies {
    /// `name` is one that `provide.sh` knows.
    pub fn get_path(&mut self, name: &'static str) -> Result<PathBuf> {
        if !self.paths.contains_key(name) {
            self.paths.insert(name, run_provide_script(&[name])?);
        }
        Ok(self.paths[name].clone())
    }

    /// Returns a copy of our library, which a rebuild during the run cannot replace. `build` is a
    /// file, a revision, or `.` for the work tree.
    pub fn copy_our_library(&mut self, build: &str, has_16k_pages: bool) -> Result<PathBuf> {
        let name = if has_16k_pages { "tinymemmgr-16k" } else { "tinymemmgr" };
        let original = match build {
            "." => run_provide_script(&[name])?,
            file if Path::new(file).is_file() => file.into(),
            revision => run_provide_script(&[name, revision])?,
        };
        let directory = tempfile::tempdir()?;
        let copy = directory.path().join(LIBRARY_NAME);
        fs::copy(original, &copy)?;
        self.library_directories.push(directory);
        Ok(copy)
    }
}

fn run_provide_script(arguments: &[&str]) -> Result<PathBuf> {
    let script = get_project_path("bench/provide.sh");
    let output = Command::new(&script).args(arguments).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {}", script.display()))?;
    let stdout = String::from_utf8(output.stdout)?.trim_end().to_owned();
    match output.status.code() {
        Some(0) => Ok(stdout.into()),
        Some(3) => bail!(Unavailable(stdout)),
        _ => bail!("cannot get {}", arguments.join(" at ")),
    }
}
