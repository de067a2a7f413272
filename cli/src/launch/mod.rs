//! Turns the user's arguments into a command, and injects a library if that is safe.

pub mod hint;
pub mod process_table;
pub mod settings;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::inspect::{Cpu, Host, InjectionError, Inspection, Program, inspect_program, read_cpus};
use crate::os::{arch, signals};
use crate::store::directories;
use crate::{inject, selftest};

/// A program, its arguments, and what is known about the game that they start.
pub struct Launch {
    program: Program,
    arguments: Vec<OsString>,
    pub game: Program,
    pub inspection: Result<Inspection>,
    host: Host,
    /// Whether the child stays under Rosetta if this process runs under it.
    keeps_rosetta: bool,
}

impl Launch {
    /// `command_line` is any number of `NAME=value` assignments, a program and its arguments.
    /// The variables are set in this process, so that `PATH`, the preload list and the settings
    /// among them take effect. Call this before any thread starts.
    pub fn new(command_line: &[OsString], keeps_rosetta: bool) -> Result<Self> {
        let (name, arguments) = skip_assignments(command_line)
            .split_first()
            .context("no program follows the NAME=value arguments")?;
        for (name, value) in command_line.iter().map_while(|it| parse_assignment(it)) {
            // The data directory is cached first, so that the program's `HOME` does not move it.
            let _ = directories::get_writable_directory();
            // SAFETY: the process has one thread, so nothing reads the environment concurrently.
            unsafe { std::env::set_var(name, value) };
        }
        Ok(Self::from_program(Program::find(name)?, arguments, keeps_rosetta))
    }

    pub fn from_program(program: Program, arguments: &[OsString], keeps_rosetta: bool) -> Self {
        let host = Host::current();
        let (game, mut inspection) = match program.resolve_game(arguments) {
            Ok(game) => (game.clone(), inspect_program(&game, host)),
            Err(error) => (program.clone(), Err(error)),
        };
        if let (Ok(inspection), true) = (&mut inspection, game.executable != program.executable) {
            // Steam starts the game in a container, which has its own files.
            inspection.errors.retain(|error| !error.is_missing_file());
        }
        Self { program, arguments: arguments.to_vec(), game, inspection, host, keeps_rosetta }
    }

    /// Finds what prevents injecting `library` into the game, on this host and in this environment.
    pub fn find_injection_errors(&self, library: &Path) -> Result<Vec<InjectionError>> {
        let inspection = self.inspection.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let mut errors = inspection.errors.clone();
        if inspection.system != self.host.system {
            return Ok(errors);
        }
        let inherited = get_inherited_libraries();
        let mut names = inherited.iter().filter_map(|library| library.file_name()?.to_str());
        if names.any(InjectionError::is_sanitizer) && !errors.contains(&InjectionError::Sanitizer) {
            errors.push(InjectionError::Sanitizer);
        }
        let provided = read_cpus(library)?;
        let missing = self.get_cpu(Some(library)).filter(|cpu| !provided.contains(cpu));
        errors.extend(missing.filter(|&cpu| cpu != Cpu::Arm64e).map(InjectionError::MissingSlice));
        let is_quarantined = InjectionError::check_quarantine(library).is_some();
        errors
            .extend(is_quarantined.then(|| InjectionError::QuarantinedLibrary(library.to_owned())));
        Ok(errors)
    }

    /// Like [`Self::find_injection_errors`], but a program for another system is an error too.
    pub fn find_launch_errors(&self, library: &Path) -> Result<Vec<InjectionError>> {
        match &self.inspection {
            Ok(inspection) if inspection.system != self.host.system && !inspection.is_script => {
                Ok(vec![InjectionError::WrongSystem(inspection.system)])
            }
            // Linux runs a bundle's script like any other.
            Ok(inspection) if inspection.system != self.host.system => Ok(Vec::new()),
            _ => self.find_injection_errors(library),
        }
    }

    /// Runs the quick self-test if `errors` allow injection, and prepends its failure to them.
    pub fn add_selftest_error(&self, library: &Path, errors: &mut Vec<InjectionError>) {
        if errors.iter().all(InjectionError::allows_injection) {
            errors.splice(..0, selftest::run_quick_checks(library, self.get_cpu(Some(library))));
        }
    }

    /// Builds the command, with `library` injected or else with every copy of the pool removed.
    pub fn build_command(&self, library: Option<&Path>) -> Result<Command> {
        let mut command = Command::new(&self.program.executable);
        command.arg0(&self.program.first_argument).args(&self.arguments);
        match library {
            Some(library) => inject::add_to_preload(&mut command, library)?,
            None => inject::remove_from_preload(&mut command),
        }
        if self.host.is_translated && self.get_cpu(library) == Some(Cpu::Arm64) {
            command = arch::run_as(Cpu::Arm64, &command);
        }
        signals::inherit_dispositions(&mut command);
        Ok(command)
    }

    fn get_cpu(&self, library: Option<&Path>) -> Option<Cpu> {
        let cpus = &self.inspection.as_ref().ok()?.cpus;
        select_cpu(self.host, cpus, || {
            // dyld kills a program for which an inserted library has no slice.
            let is_native = |path: &Path| read_cpus(path).is_ok_and(|it| it.contains(&Cpu::Arm64));
            !self.keeps_rosetta
                && library.is_none_or(is_native)
                && get_inherited_libraries().iter().all(|path| is_native(path))
        })
    }

    /// Whether the game is started by one of Steam's programs.
    pub fn is_indirect(&self) -> bool {
        self.game.executable != self.program.executable
    }

    pub fn is_for_this_system(&self) -> bool {
        self.inspection.as_ref().is_ok_and(|inspection| inspection.system == self.host.system)
    }
}

/// Returns `command_line` from the program on.
pub fn skip_assignments(command_line: &[OsString]) -> &[OsString] {
    &command_line[command_line.iter().map_while(|it| parse_assignment(it)).count()..]
}

/// Splits `NAME=value`, if `NAME` is an identifier in the shell's grammar.
fn parse_assignment(argument: &OsStr) -> Option<(&str, &OsStr)> {
    let mut parts = argument.as_bytes().splitn(2, |&byte| byte == b'=');
    let (name, value) = (str::from_utf8(parts.next()?).ok()?, parts.next()?);
    let is_identifier = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_identifier.then(|| (name, OsStr::from_bytes(value)))
}

/// Selects the game's slice. The child of a translated process is translated by default.
fn select_cpu(host: Host, cpus: &[Cpu], may_leave_rosetta: impl FnOnce() -> bool) -> Option<Cpu> {
    if host.is_translated && cpus.contains(&Cpu::X86_64) && !may_leave_rosetta() {
        Some(Cpu::X86_64)
    } else {
        host.select_slice(cpus)
    }
}

fn get_inherited_libraries() -> Vec<PathBuf> {
    inject::get_other_libraries(&Command::new("")).into_iter().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::System;

    const ROSETTA: Host = Host { system: System::MacOs, cpu: Cpu::Arm64, is_translated: true };

    #[test]
    fn a_universal_game_leaves_rosetta_if_its_libraries_can() {
        let universal = [Cpu::X86_64, Cpu::Arm64];
        assert_eq!(select_cpu(ROSETTA, &universal, || true), Some(Cpu::Arm64));
        assert_eq!(select_cpu(ROSETTA, &universal, || false), Some(Cpu::X86_64));
        assert_eq!(select_cpu(ROSETTA, &[Cpu::X86_64], || true), Some(Cpu::X86_64));
        assert_eq!(select_cpu(ROSETTA, &[Cpu::Arm64], || false), Some(Cpu::Arm64));
    }
}
