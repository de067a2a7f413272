//! An output file that the user named, which is written after a run.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub struct OutputFile(PathBuf);

impl OutputFile {
    /// Fails before the run if `path` is not writable. An existing file must be empty or have one
    /// of the `extensions`, so that `--report ./game level1` does not overwrite the game.
    pub fn create(path: &Path, flag: &str, extensions: &[&str]) -> Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let has_extension = extensions
            .iter()
            .any(|end| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(end)));
        let is_empty = fs::metadata(&path).is_ok_and(|it| it.len() == 0);
        ensure!(
            !path.exists() || (path.is_file() && (has_extension || is_empty)),
            "{flag} will not replace {}, which is not a .{} file",
            path.display(),
            extensions[0],
        );
        let file = Self(path);
        file.create_temp_file().with_context(|| file.describe_failure())?;
        Ok(file)
    }

    /// Replaces the file atomically.
    pub fn replace(&self, write: impl FnOnce(&mut NamedTempFile) -> io::Result<()>) -> Result<()> {
        let written = self.create_temp_file().and_then(|mut temp_file| {
            write(&mut temp_file)?;
            Ok(temp_file.persist(&self.0).map(drop)?)
        });
        written.with_context(|| self.describe_failure())
    }

    fn create_temp_file(&self) -> io::Result<NamedTempFile> {
        let directory = self.0.parent().unwrap_or(&self.0);
        fs::metadata(directory)?;
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)
    }

    fn describe_failure(&self) -> String {
        format!("cannot write {}", self.0.display())
    }
}
