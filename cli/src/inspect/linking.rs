//! The libraries that a program links, and which of them its loader would not find.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::format::{Format, Image};
use super::macho::Slice;
use crate::inject;
use crate::os::host::{Host, System};

#[derive(Default)]
pub struct Linking {
    /// File names. On Linux they include what the libraries link in turn.
    pub libraries: Vec<String>,
    pub missing: Vec<String>,
}

impl Linking {
    /// Too slow for a launch, where the loader reports missing libraries itself.
    pub fn inspect(program: &Path, host: Host) -> Result<Self> {
        let program = fs::canonicalize(program)?;
        let image = Image::open(&program)?;
        let format = image.parse_format()?;
        let mut linking = Self { libraries: format.list_libraries(), missing: Vec::new() };
        match &format {
            Format::Elf(elf) if host.system == System::Linux => {
                let loader = String::from_utf8_lossy(elf.loader.unwrap_or_default());
                if loader.contains("ld-linux") {
                    linking.add_from_ldd(&program);
                }
            }
            Format::MachO(slices) => {
                let cpu = host.to_mac().select_slice(&format.list_cpus());
                let slice = slices.iter().find(|slice| Some(slice.cpu) == cpu);
                linking
                    .missing
                    .extend(slice.iter().flat_map(|it| find_missing_dylibs(it, &program, host)));
            }
            _ => {}
        }
        Ok(linking)
    }

    /// `ldd` runs the system's loader, which executes none of the program's code.
    fn add_from_ldd(&mut self, program: &Path) {
        let mut ldd = Command::new("ldd");
        ldd.arg(program).env("LC_ALL", "C").env_remove(inject::PRELOAD_VARIABLE);
        let Ok(output) = ldd.output() else { return };
        for line in String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).lines() {
            if let Some((name, location)) = line.trim().split_once(" => ") {
                self.libraries.push(name.into());
                self.missing.extend((location == "not found").then(|| name.into()));
            } else if let Some((_, rest)) = line.split_once(": version `") {
                self.missing.extend(rest.split_once("' not found").map(|(name, _)| name.into()));
            }
        }
        self.missing.sort();
        self.missing.dedup();
    }
}

/// System libraries are in dyld's shared cache. On Linux, absolute paths are assumed to exist.
fn find_missing_dylibs(slice: &Slice, program: &Path, host: Host) -> Vec<String> {
    let may_exist = |path: &Path| {
        let relative =
            ["@executable_path", "@loader_path"].iter().find_map(|it| path.strip_prefix(it).ok());
        match relative {
            Some(rest) => program.with_file_name(rest).exists(),
            None if path.starts_with("/usr/lib") || path.starts_with("/System") => true,
            None => host.system != System::MacOs || path.is_relative() || path.exists(),
        }
    };
    // dyld also searches these directories for the library's file name.
    let fallbacks = ["DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"].map(std::env::var_os);
    let fallbacks: Vec<PathBuf> =
        fallbacks.iter().flatten().flat_map(std::env::split_paths).collect();
    let is_found = |path: &Path| {
        let name = path.file_name().unwrap_or(OsStr::new(""));
        let mut directories =
            fallbacks.iter().map(AsRef::as_ref).chain([Path::new("/usr/local/lib")]);
        directories.any(|directory| directory.join(name).is_file())
            || match path.strip_prefix("@rpath") {
                Ok(rest) => {
                    slice.search_paths().iter().any(|directory| may_exist(&directory.join(rest)))
                }
                Err(_) => may_exist(path),
            }
    };
    let missing = slice.required_libraries().into_iter().filter(|path| !is_found(path));
    missing.map(|path| path.display().to_string()).collect()
}
