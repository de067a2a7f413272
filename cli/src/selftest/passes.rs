//! Caches a pass of the quick checks, as an empty file named by a hash of their inputs.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::inspect::Cpu;
use crate::os::system::get_system_build;
use crate::store::directories;

pub fn get_marker_path(library: &Path, cpu: Cpu) -> Result<PathBuf> {
    let (file, mut hasher) = (fs::metadata(library)?, DefaultHasher::new());
    // Any change to the library, including to its attributes, updates its `ctime`.
    (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
    // The flags change if the file system is remounted `noexec`.
    rustix::fs::statvfs(library).ok().map(|it| it.f_flag).hash(&mut hasher);
    (get_system_build(), env!("CARGO_PKG_VERSION")).hash(&mut hasher);
    let name = format!("checked/{cpu}-{:016x}", hasher.finish());
    Ok(directories::get_writable_directory()?.join(name))
}

pub fn create_marker(path: &Path) -> std::io::Result<()> {
    path.parent().map(directories::create).transpose()?;
    fs::write(path, "")
}
