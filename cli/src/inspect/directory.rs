//! Finds a game's executable in its installation directory.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::bundle;
use super::format::{Format, Image};
use crate::os::host::{Cpu, Host, System};

/// Deep enough for Unreal's `Name/Binaries/Linux/Name`.
const MAX_DEPTH: usize = 4;
/// Bounds the search of a directory that holds no game.
const MAX_ENTRIES: usize = 20_000;
/// Substrings of the names of a game's auxiliary programs.
const HELPER_NAMES: [&str; 9] =
    ["crash", "install", "unins", "setup", "updat", "helper", "sandbox", "redist", "launcher"];

/// Returns the most likely executable or bundle.
pub fn find_game(directory: &Path, host: Host) -> Option<PathBuf> {
    let title = normalize_name(&fs::canonicalize(directory).ok()?);
    let ranked = list_candidates(directory).into_iter().filter_map(|path| {
        let is_bundle = path.is_dir();
        let executable =
            if is_bundle { bundle::find_executable(&path).ok()? } else { path.clone() };
        let name = normalize_name(&path);
        let rank =
            if is_bundle { Some(2) } else { None }.max(rank_executable(&executable, host))?;
        let is_helper = HELPER_NAMES.iter().any(|part| name.contains(part));
        let matches_title =
            !name.is_empty() && (name.starts_with(&title) || title.starts_with(&name));
        let size = fs::metadata(&executable).ok()?.len();
        Some(((!is_helper, rank, matches_title, size), Reverse(path)))
    });
    ranked.max().map(|(_, Reverse(path))| path)
}

/// Lists the bundles and the files that may be programs, breadth first.
fn list_candidates(directory: &Path) -> Vec<PathBuf> {
    let (mut directories, mut found, mut remaining_count) =
        (vec![directory.to_owned()], Vec::new(), MAX_ENTRIES);
    for _ in 0..MAX_DEPTH {
        let entries = std::mem::take(&mut directories).into_iter().flat_map(fs::read_dir).flatten();
        for entry in entries.flatten().take(remaining_count) {
            remaining_count -= 1;
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
            // An archive may have lost the permissions.
            let has_program_name = path.extension().is_none_or(|extension| {
                ["exe", "x86_64", "x86", "bin", "64"].iter().any(|it| extension == *it)
            });
            if metadata.is_dir() && !bundle::is_named_as_bundle(&path) {
                directories.push(path);
            } else if metadata.is_dir()
                || (metadata.is_file() && (metadata.mode() & 0o111 != 0 || has_program_name))
            {
                found.push(path);
            }
        }
    }
    found
}

/// Ranks a program, or returns `None` for any other file. A script ranks below a binary.
fn rank_executable(path: &Path, host: Host) -> Option<u8> {
    let image = Image::open(path).ok()?;
    let format = image.parse_format().ok().filter(|format| !format.is_library())?;
    let system = match format {
        Format::Script(_) => return image.has_shebang().then_some(1),
        Format::Pe(_) if path.extension()?.eq_ignore_ascii_case("dll") => return None,
        Format::Pe(_) => return Some(0),
        Format::Elf(_) => System::Linux,
        Format::MachO(_) => System::MacOs,
    };
    let is_native = system == host.system && host.select_slice(&format.list_cpus()).is_some();
    Some(2 + u8::from(format.list_cpus() != [Cpu::Any32Bit]) + u8::from(is_native))
}

/// Returns the alphanumeric characters of the file stem, in lower case.
fn normalize_name(path: &Path) -> String {
    let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    name.chars().filter(|c| c.is_alphanumeric()).collect()
}
