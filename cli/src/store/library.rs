//! Installs the library that is embedded in this command.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::inject;
use crate::{os::is_executable, store::directories};

pub const EMBEDDED_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));

/// Each build has its own directory, so that an upgrade does not modify a running game's library.
const BUILD_DIRECTORY: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("LIBRARY_HASH"));

/// Ensures that the library is on disk, intact and loadable, and returns its path.
pub fn install() -> Result<PathBuf> {
    let at_home = directories::get_writable_directory()
        .and_then(|home| install_in(&home.join(BUILD_DIRECTORY)));
    at_home.or_else(|_| install_in(&directories::create_public(BUILD_DIRECTORY)?))
}

/// Like [`install`], but at a path that a child can read after it switches to another user.
pub fn install_for_launch() -> Result<PathBuf> {
    let path = install()?;
    if !directories::is_hidden_from_children(&path) {
        return Ok(path);
    }
    Ok(directories::create_public(BUILD_DIRECTORY)
        .and_then(|directory| install_in(&directory))
        .unwrap_or(path))
}

fn install_in(directory: &Path) -> Result<PathBuf> {
    let path = directory.join(inject::LIBRARY_NAME);
    if !(is_executable(&path) && fs::read(&path).is_ok_and(|found| found == EMBEDDED_LIBRARY)) {
        write_atomically(&path, EMBEDDED_LIBRARY)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

/// Writes by rename, so that a concurrent launch sees either the whole file or none.
fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let directory = path.parent().context("the path has no parent directory")?;
    directories::create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    ensure!(is_executable(file.path()), "its file system is mounted noexec");
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
