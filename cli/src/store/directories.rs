//! The per-user directory that holds the library, the self-test cache and the launch history.
//!
//! Code is loaded from it, so no other user may be able to write to it or to any ancestor.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use rustix::process::geteuid;
use tempfile::TempDir;

/// The free space that a temporary directory needs in order to hold a few records.
const MIN_FREE_BYTES: usize = 64 << 10;

/// Returns the data directory or, if that is unusable, the fallback directory.
pub fn get_writable_directory() -> Result<PathBuf> {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    if let Some(directory) = DIRECTORY.get() {
        return Ok(directory.clone());
    }
    let preferred = get_data_directory().and_then(|it| create_verified(&it).ok());
    let directory = preferred.map_or_else(get_fallback_directory, Ok)?;
    Ok(DIRECTORY.get_or_init(|| directory).clone())
}

/// Returns `/tmp/tinymemmgr-UID`, whose path has no character that is special to a loader.
pub fn get_fallback_directory() -> Result<PathBuf> {
    create_verified(Path::new(&format!("/tmp/tinymemmgr-{}", geteuid().as_raw())))
}

/// Creates `directory` and its parents with mode 0755.
pub fn create(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(directory)
}

/// Creates `directory` and its parents with mode 0700.
pub fn create_private(directory: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    created.with_context(|| format!("cannot create {}", directory.display()))
}

/// Whether a child could switch to a user who cannot traverse `path`. Only root's children can.
pub fn is_hidden_from_children(path: &Path) -> bool {
    let is_closed = |ancestor: &Path| fs::metadata(ancestor).is_ok_and(|it| it.mode() & 0o001 == 0);
    geteuid().is_root() && path.ancestors().any(is_closed)
}

/// Creates `name` in the fallback directory, traversable by every user regardless of the umask.
pub fn create_public(name: &str) -> Result<PathBuf> {
    let (fallback, open) = (get_fallback_directory()?, Permissions::from_mode(0o711));
    let directory = fallback.join(name);
    create(&directory)?;
    if is_hidden_from_children(&directory) {
        fs::set_permissions(fallback, open.clone())?;
        fs::set_permissions(&directory, open)?;
    }
    Ok(directory)
}

/// Creates a directory that every process of a run can write to, on a disk with free space. For
/// root it has mode 1733, and only the run's environment reveals its random name.
pub fn create_temp_directory() -> Result<TempDir> {
    const NAME: &str = "scratch";
    let create_in = |parent: PathBuf| {
        create(&parent)?;
        let directory = tempfile::Builder::new().prefix("").rand_bytes(16).tempdir_in(&parent)?;
        let (parent_mode, mode) =
            if geteuid().is_root() { (0o711, 0o1733) } else { (0o700, 0o700) };
        fs::set_permissions(parent, Permissions::from_mode(parent_mode))?;
        fs::set_permissions(&directory, Permissions::from_mode(mode))?;
        tempfile::tempfile_in(&directory)?.write_all(&[0; MIN_FREE_BYTES])?;
        anyhow::Ok(directory)
    };
    let at_home = get_writable_directory().ok().filter(|home| !is_hidden_from_children(home));
    match at_home.map(|home| create_in(home.join(NAME))) {
        Some(Ok(directory)) => Ok(directory),
        _ => create_in(create_public(NAME)?),
    }
}

/// Returns the data directory in the user's home, without checking that it is usable.
pub fn get_data_directory() -> Option<PathBuf> {
    let relative_path =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    let xdg_home = env::var_os("XDG_DATA_HOME").map(PathBuf::from);
    let default = env::home_dir().map(|home| home.join(relative_path));
    Some([xdg_home, default].into_iter().flatten().find(|it| it.is_absolute())?.join("tinymemmgr"))
}

fn create_verified(directory: &Path) -> Result<PathBuf> {
    const STICKY: u32 = 0o1000;
    /// Root's UID within a user namespace, such as Flatpak's.
    const UNMAPPED_ROOT: u32 = 65534;
    for ancestor in directory.ancestors().skip(1) {
        let Ok(metadata) = fs::metadata(ancestor) else { continue };
        let is_world_writable = metadata.mode() & 0o002 != 0 && metadata.mode() & STICKY == 0;
        let is_trusted = [0, UNMAPPED_ROOT, geteuid().as_raw()].contains(&metadata.uid());
        ensure!(
            is_trusted && !is_world_writable,
            "other users can write to {}",
            ancestor.display()
        );
    }
    create(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let metadata = fs::symlink_metadata(directory)?;
    let is_private = metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o222 == 0o200;
    let path = directory.display();
    ensure!(
        metadata.is_dir() && is_private,
        "{path} is not a directory that only you can write to"
    );
    ensure!(access(directory, Access::WRITE_OK).is_ok(), "{path} is read-only");
    Ok(directory.to_owned())
}
