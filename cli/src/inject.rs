//! Edits the preload list: `LD_PRELOAD`, or `DYLD_INSERT_LIBRARIES` on macOS.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use tinymemmgr_protocol::preload::{LOADER, SEPARATOR, is_copy_of};

use crate::store::directories;

/// The file name of the pool's library.
pub const LIBRARY_NAME: &str =
    if cfg!(target_os = "macos") { "libtinymemmgr.dylib" } else { "libtinymemmgr.so" };

/// The environment variable that holds the preload list.
pub const PRELOAD_VARIABLE: &str = LOADER.variable;

/// Steam's copy of its overlay's entries, for when macOS strips [`PRELOAD_VARIABLE`].
const STEAM_VARIABLE: Option<&str> =
    if cfg!(target_os = "macos") { Some("STEAM_DYLD_INSERT_LIBRARIES") } else { None };

/// Makes `command` preload `library`, an allocator at any path. Existing entries are kept, except
/// for other copies of the pool.
pub fn add_to_preload(command: &mut Command, library: &Path) -> Result<()> {
    let library = get_preload_path(library)?.into_os_string();
    let mut list = get_other_libraries(command);
    list.retain(|entry| *entry != library);
    list.insert(if LOADER.first_wins { 0 } else { list.len() }, library);
    set_list(command, &list);
    Ok(())
}

/// Makes `command` run without the pool, even if this process inherited it.
pub fn remove_from_preload(command: &mut Command) {
    let list = get_other_libraries(command);
    set_list(command, &list);
}

/// Returns the libraries other than the pool that `command` would preload.
pub fn get_other_libraries(command: &Command) -> Vec<OsString> {
    let get_variable = |name: &str| match command.get_envs().find(|(key, _)| *key == name) {
        Some((_, value)) => value.map(OsStr::to_owned),
        None => env::var_os(name),
    };
    merge_lists(STEAM_VARIABLE.into_iter().chain([PRELOAD_VARIABLE]).filter_map(get_variable))
}

/// Merges `lists`, dropping duplicates and copies of the pool.
fn merge_lists(lists: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut entries = Vec::new();
    for list in lists {
        for entry in LOADER.entries(list.as_bytes()) {
            let is_pool = is_copy_of(entry, LIBRARY_NAME.as_bytes());
            let entry = OsStr::from_bytes(entry).to_owned();
            if !is_pool && !entries.contains(&entry) {
                entries.push(entry);
            }
        }
    }
    entries
}

fn is_valid_entry(path: &Path) -> bool {
    LOADER.can_list(path.as_os_str().as_bytes())
}

fn set_list(command: &mut Command, list: &[OsString]) {
    if list.is_empty() {
        command.env_remove(PRELOAD_VARIABLE);
    } else {
        command.env(PRELOAD_VARIABLE, list.join(OsStr::from_bytes(&[SEPARATOR])));
    }
}

/// Returns an absolute path to `library` that the loader parses as one entry. If the path contains
/// a separator, this is a symlink in the fallback directory.
pub fn get_preload_path(library: &Path) -> Result<PathBuf> {
    let library = std::path::absolute(library)?;
    ensure!(library.is_file(), "there is no library at {}", library.display());
    if is_valid_entry(&library) {
        return Ok(library);
    }
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let directory =
        directories::get_fallback_directory()?.join(format!("link-{:016x}", hasher.finish()));
    let name = library.file_name().map(Path::new).filter(|name| is_valid_entry(name));
    let link = directory.join(name.unwrap_or(Path::new("library")));
    match directories::create(&directory).and_then(|()| std::os::unix::fs::symlink(&library, &link))
    {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            ensure!(fs::read_link(&link)? == library, "{} has another target", link.display());
        }
        result => result.with_context(|| format!("cannot create {}", link.display()))?,
    }
    Ok(link)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_entries_appear_once_and_other_copies_of_the_pool_never() {
        let lists = [format!(":a:/old/{LIBRARY_NAME}:"), "a::b".into()].map(OsString::from);
        assert_eq!(merge_lists(lists.into_iter()), ["a", "b"]);
    }
}
