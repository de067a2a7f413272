//! Applies the loaders' rules to one program.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs, io};

use anyhow::{Result, ensure};

use super::elf::Elf;
use super::format::{Format, Image};
use super::injection_error::InjectionError::{self, *};
use super::locate::Program;
use super::macho::Slice;
use super::names::is_wine;
use super::script::Script;
use crate::os::host::{Cpu, Host, System};
use crate::os::is_executable;

/// As in `libasan.so.8`, `libclang_rt.asan_osx_dynamic.dylib` and `__asan_init`.
const SANITIZERS: [&str; 5] = ["asan", "hwasan", "lsan", "msan", "tsan"];
/// The maximum number of nested `#!` interpreters that Linux follows.
const MAX_INTERPRETER_DEPTH: usize = 5;

pub struct Inspection {
    /// The system that the program is for, and whose rules were applied.
    pub system: System,
    pub cpus: Vec<Cpu>,
    pub is_script: bool,
    pub errors: Vec<InjectionError>,
}

/// Inspects `program` by the rules of the system that it is built for.
pub fn inspect_program(program: &Program, host: Host) -> Result<Inspection> {
    let mut inspection = inspect_file(&program.executable, program.bundle.is_some(), host, 0)?;
    if inspection.system == host.system && !is_executable(&program.executable) {
        let is_marked = fs::metadata(&program.executable)?.mode() & 0o111 != 0;
        let error = if is_marked { NotPermitted } else { NotExecutable };
        inspection.errors.insert(0, error);
    }
    inspection.errors.extend(is_wine(&program.executable).then_some(Wine));
    if inspection.system == System::MacOs {
        let paths = [program.outermost_path(), &program.executable];
        inspection.errors.extend(paths.into_iter().find_map(InjectionError::check_quarantine));
    }
    Ok(inspection)
}

fn inspect_file(path: &Path, is_in_bundle: bool, host: Host, depth: usize) -> Result<Inspection> {
    let mut inspection =
        Inspection { system: host.system, cpus: vec![], is_script: false, errors: vec![] };
    if host.system == System::MacOs && is_protected(&fs::canonicalize(path)?) {
        inspection.errors.push(ProtectedPath);
    }
    if is_privileged(path)? {
        inspection.errors.push(Privileged);
    }
    let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    let image = match Image::open(path) {
        // A file can be executable without being readable.
        Err(error) if error.downcast_ref().is_some_and(is_denied) => return Ok(inspection),
        image => image?,
    };
    let format = image.parse_format()?;
    inspection.cpus = format.list_cpus();
    ensure!(!format.is_library(), "{} is a library, not a program", path.display());
    match &format {
        Format::Elf(elf) => {
            inspection.system = System::Linux;
            inspection.errors.extend(check_loader(elf, host));
            inspection.errors.extend(check_elf(elf, host));
        }
        Format::MachO(slices) => {
            inspection.system = System::MacOs;
            inspection.errors.extend(check_macho(slices, &inspection.cpus, host));
        }
        Format::Script(script) => {
            inspection.is_script = true;
            if is_in_bundle {
                inspection.system = System::MacOs;
            }
            inspection.errors.extend(check_script(script, inspection.system, host, depth)?);
        }
        &Format::Pe(system) => {
            inspection.system = system;
            inspection.errors.push(WrongSystem(system));
        }
    }
    if uses_sanitizer(&format) {
        inspection.errors.push(Sanitizer);
    }
    Ok(inspection)
}

/// An emulator for another architecture supplies its own loader.
fn check_loader(elf: &Elf, host: Host) -> Option<InjectionError> {
    let is_native = elf.cpu == host.cpu || (elf.cpu, host.cpu) == (Cpu::Any32Bit, Cpu::X86_64);
    let loader = Path::new(OsStr::from_bytes(elf.loader?));
    let is_missing = host.system == System::Linux && is_native && !loader.exists();
    is_missing.then(|| MissingLoader(loader.to_owned()))
}

fn check_elf(elf: &Elf, host: Host) -> Option<InjectionError> {
    match elf.loader.map(String::from_utf8_lossy) {
        // musl's loader aborts if it cannot load a preloaded library.
        Some(loader) if loader.contains("ld-musl") => Some(Musl),
        _ if elf.cpu == Cpu::Any32Bit => Some(ThirtyTwoBit),
        _ if host.system == System::Linux && elf.cpu != host.cpu => Some(WrongProcessor),
        None if !elf.is_glibc_loader() => Some(Static),
        _ => None,
    }
}

fn check_macho(slices: &[Slice], cpus: &[Cpu], host: Host) -> Vec<InjectionError> {
    let processor = match host.to_mac().select_slice(cpus) {
        Some(Cpu::Arm64e) => Some(Arm64e),
        Some(_) => None,
        None if cpus.contains(&Cpu::Any32Bit) => Some(ThirtyTwoBit),
        None => Some(WrongProcessor),
    };
    let mut missing_lists = slices.iter().map(|slice| &slice.signature.missing_entitlements);
    let hardened = missing_lists.find(|missing| !missing.is_empty());
    let is_restricted = slices.iter().any(|slice| slice.signature.forbids_injection);
    let errors = [
        processor,
        hardened.map(|missing| HardenedRuntime(missing.clone())),
        is_restricted.then_some(RestrictedSignature),
        slices.iter().any(Slice::has_restrict_segment).then_some(RestrictSegment),
    ];
    errors.into_iter().flatten().collect()
}

fn check_script(
    script: &Script,
    system: System,
    host: Host,
    depth: usize,
) -> Result<Vec<InjectionError>> {
    let interpreter = script.interpreter;
    let is_absent = |name: &&OsStr| env::var_os("PATH").is_some() && which::which(name).is_err();
    let absent = script.get_env_command(system).filter(|it| system == host.system && is_absent(it));
    Ok(if script.has_carriage_return(system) {
        vec![WindowsLineEndings]
    } else if let Some(command) = absent {
        vec![MissingInterpreter(command.into())]
    } else if system == host.system && !(interpreter.is_file() && is_executable(interpreter)) {
        vec![MissingInterpreter(interpreter.to_owned())]
    } else if system == System::MacOs && is_protected(interpreter) {
        vec![ProtectedInterpreter(interpreter.to_owned())]
    } else if system != host.system {
        Vec::new()
    } else if depth == MAX_INTERPRETER_DEPTH {
        vec![InterpreterLoop]
    } else {
        inspect_file(interpreter, false, host, depth + 1)?.errors
    })
}

fn uses_sanitizer(format: &Format) -> bool {
    let is_linked_in = || {
        let starts = SANITIZERS.map(|name| format!("__{name}_init").into_bytes());
        format.list_names().iter().any(|name| starts.iter().any(|start| start == name))
    };
    // Reading every symbol is slow, so only programs that export both of these are scanned.
    let is_suspect = |elf: &Elf| elf.exports("malloc") && elf.exports("pthread_create");
    format.list_libraries().iter().any(|library| InjectionError::is_sanitizer(library))
        || matches!(format, Format::Elf(elf) if is_suspect(elf) && is_linked_in())
}

/// Whether System Integrity Protection covers the path.
fn is_protected(path: &Path) -> bool {
    let is_under = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix));
    is_under(&["/System", "/bin", "/sbin", "/usr"])
        && !is_under(&["/usr/local", "/System/Volumes/Data"])
}

fn is_privileged(path: &Path) -> io::Result<bool> {
    const SETUID_OR_SETGID: u32 = 0o6000;
    let has_capabilities = matches!(xattr::get_deref(path, "security.capability"), Ok(Some(_)));
    Ok(fs::metadata(path)?.mode() & SETUID_OR_SETGID != 0 || has_capabilities)
}

impl InjectionError {
    pub fn is_sanitizer(library_name: &str) -> bool {
        let name = library_name.strip_prefix("libclang_rt.").or(library_name.strip_prefix("lib"));
        let stem = name.and_then(|name| name.split(['.', '-', '_']).next());
        stem.is_some_and(|stem| SANITIZERS.contains(&stem))
    }

    /// The attribute starts with flags in hexadecimal. Linux keeps a copied one under `user.`.
    pub fn check_quarantine(path: &Path) -> Option<Self> {
        const USER_APPROVED: u32 = 0x40;
        let prefix = if cfg!(target_os = "macos") { "" } else { "user." };
        let value = xattr::get_deref(path, format!("{prefix}com.apple.quarantine")).ok()??;
        let value = String::from_utf8_lossy(&value);
        let flags = u32::from_str_radix(value.split(';').next()?, 16).unwrap_or(0);
        (flags & USER_APPROVED == 0).then(|| Self::Quarantined(path.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protection_matches_whole_path_components() {
        for path in ["/bin/sh", "/usr/bin/env", "/System/Applications/Chess.app"] {
            assert!(is_protected(path.as_ref()), "{path}");
        }
        for path in ["/usr/local/bin/sh", "/binaries/game", "/System/Volumes/Data/Users/a/game"] {
            assert!(!is_protected(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn only_sanitizers_with_an_allocator_count() {
        for name in ["libasan.so.8", "libclang_rt.tsan_osx_dynamic.dylib", "libclang_rt.asan-x.so"]
        {
            assert!(InjectionError::is_sanitizer(name), "{name}");
        }
        for name in ["libubsan.so.1", "libasana.so", "libasound.so.2"] {
            assert!(!InjectionError::is_sanitizer(name), "{name}");
        }
    }
}
