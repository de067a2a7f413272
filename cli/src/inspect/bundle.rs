//! macOS application bundles, whose executable is found as CoreFoundation finds it.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use regex_lite::Regex;

const INFO_PLIST: &str = "Contents/Info.plist";
const EXECUTABLE_DIRECTORY: &str = "Contents/MacOS";
const MAX_INFO_BYTES: u64 = 16 << 20;

/// Whether `path` has the `.app` extension or an `Info.plist`.
pub fn is_bundle(path: &Path) -> bool {
    is_named_as_bundle(path) || find_file(path, INFO_PLIST).is_some()
}

pub fn is_named_as_bundle(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("app")) && path.is_dir()
}

/// Returns the absolute path of the file that `Info.plist` names. If it names none or is
/// unreadable, that of the file with the bundle's own name.
pub fn find_executable(bundle: &Path) -> Result<PathBuf> {
    let find = |name: &Path| {
        let mut directories = [EXECUTABLE_DIRECTORY, "Contents", ""].map(Path::new).into_iter();
        directories.find_map(|directory| find_file(bundle, directory.join(name)))
    };
    let executable = match read_executable_name(bundle) {
        Ok(name) => find(name.as_ref()).with_context(|| {
            let info = bundle.join(INFO_PLIST);
            let info = info.display();
            format!(
                "{info} gives CFBundleExecutable as {name:?}, but {EXECUTABLE_DIRECTORY} has no such file"
            )
        })?,
        Err(error) => {
            let canonical = fs::canonicalize(bundle)?;
            let mut names = [bundle, &canonical].into_iter().filter_map(Path::file_stem);
            names.find_map(|name| find(name.as_ref())).ok_or(error)?
        }
    };
    Ok(std::path::absolute(executable)?)
}

fn read_executable_name(bundle: &Path) -> Result<String> {
    let Some(info) = find_file(bundle, INFO_PLIST) else {
        bail!("{} has no {INFO_PLIST}", bundle.display())
    };
    ensure!(fs::metadata(&info)?.len() <= MAX_INFO_BYTES, "{} is over 16 MiB", info.display());
    let bytes = fs::read(&info).with_context(|| format!("cannot read {}", info.display()))?;
    ensure!(!bytes.trim_ascii().is_empty(), "{} is empty", info.display());
    // The parser's errors are in Rust's debug format, so they are not shown.
    let list = parse_plist(&bytes).ok();
    let list = list.with_context(|| format!("{} is not a valid property list", info.display()))?;
    let keys = ["CFBundleExecutable", "NSExecutable"];
    let name = keys.iter().find_map(|key| list.as_dictionary()?.get(key));
    let name = name.and_then(plist::Value::as_string).filter(|name| !name.is_empty());
    Ok(name.with_context(|| format!("{} has no CFBundleExecutable", info.display()))?.to_owned())
}

/// Parses a property list, ignoring any text after it.
fn parse_plist(bytes: &[u8]) -> Result<plist::Value> {
    if bytes.starts_with(b"bplist") {
        return Ok(plist::Value::from_reader(Cursor::new(bytes))?);
    }
    let text = decode_utf_32(bytes).map_or_else(|| decode(bytes), Ok)?;
    let end = text.rfind("</plist>").map_or(text.len(), |index| index + "</plist>".len());
    Ok(plist::Value::from_reader(Cursor::new(text[..end].trim_end_matches('\0')))?)
}

/// Decodes by the byte order mark, or else by the XML declaration.
fn decode(bytes: &[u8]) -> Result<String> {
    let declaration = Regex::new(r#"^<\?xml[^>]*encoding\s*=\s*["']([^"']*)"#)?;
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
    let declared = declaration.captures(&head).and_then(|it| Encoding::for_label(it[1].as_bytes()));
    // A declaration that can be read byte by byte is not in UTF-16, whatever it says.
    Ok(declared.map_or(UTF_8, Encoding::output_encoding).decode(bytes).0.into_owned())
}

/// Returns `None` without a UTF-32 byte order mark. `encoding_rs` does not support UTF-32.
fn decode_utf_32(bytes: &[u8]) -> Option<String> {
    let (mark, units) = bytes.as_chunks().0.split_first()?;
    let orders: [fn([u8; 4]) -> u32; 2] = [u32::from_le_bytes, u32::from_be_bytes];
    let read = orders.into_iter().find(|read| read(*mark) == 0xfeff)?;
    units.iter().map(|unit| char::from_u32(read(*unit))).collect()
}

/// Finds the file at `path` under `directory`, ignoring case as APFS does by default.
fn find_file(directory: &Path, path: impl AsRef<Path>) -> Option<PathBuf> {
    let found = path.as_ref().iter().try_fold(directory.to_owned(), |directory, name| {
        Some(directory.join(name)).filter(|exact| exact.exists()).or_else(|| {
            let mut entries = fs::read_dir(directory).ok()?.flatten();
            Some(entries.find(|entry| entry.file_name().eq_ignore_ascii_case(name))?.path())
        })
    });
    found.filter(|file| file.is_file())
}

/// Returns the bundle whose `Contents/MacOS` contains `executable`.
pub fn find_enclosing(executable: &Path) -> Option<PathBuf> {
    let directory =
        executable.parent().filter(|directory| directory.ends_with(EXECUTABLE_DIRECTORY))?;
    let bundle = directory.ancestors().nth(2)?;
    bundle.file_name().map(|_| bundle.to_owned())
}
