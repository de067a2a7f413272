//! `tinymemmgr doctor`.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueHint};
use serde::Serialize;

use crate::inspect::{Bypass, Host, InjectionError, Linking, Program, System, find_bypasses};
use crate::launch::Launch;
use crate::output;
use crate::selftest::summary;
use crate::store::library;
use crate::text::{escape_controls, quote};

#[derive(Args)]
pub struct Doctor {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Check this build of the library instead of the embedded one
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// A command, a path, an .app bundle or a game's directory (default: check this machine)
    #[arg(value_hint = ValueHint::AnyPath)]
    program: Option<OsString>,
    /// After --, the program's arguments, which matter if it is one of Steam's launchers
    #[arg(last = true, requires = "program")]
    arguments: Vec<OsString>,
}

#[derive(Serialize)]
struct Diagnosis {
    program: String,
    executable: String,
    system: System,
    architectures: Vec<String>,
    is_script: bool,
    /// Whether the system can start it at all.
    starts: bool,
    loads: bool,
    obstacles: Vec<Finding>,
    /// Why it may help little even so.
    bypasses: Vec<Bypass>,
    /// Only for a program that can be injected, or that may launch one.
    steam_launch_option: Option<String>,
}

#[derive(Serialize)]
struct Finding {
    id: &'static str,
    reason: String,
    fix: String,
}

impl Doctor {
    /// Returns exit status 0 if the library will load, and 1 if not.
    pub fn execute(self) -> Result<i32> {
        let library = self.library.map_or_else(library::install_for_launch, Ok);
        let Some(name) = self.program else { return summary::execute(library, self.json) };
        let library = library?;
        let path = Path::new(&name);
        let program = match path.is_file() || (path.is_dir() && which::which(path).is_err()) {
            true => Program::from_path_or_directory(&std::path::absolute(path)?),
            false => Program::find(&name),
        };
        let launch = Launch::from_program(program?, &self.arguments, false);
        let mut obstacles = launch.find_injection_errors(&library)?;
        if launch.is_for_this_system() {
            launch.add_selftest_error(&library, &mut obstacles);
        }
        // This fails only for a file that is executable but not readable.
        let linking =
            Linking::inspect(&launch.game.executable, Host::current()).unwrap_or_default();
        if !linking.missing.is_empty() && !launch.is_indirect() {
            obstacles.push(InjectionError::MissingLibraries(linking.missing));
        }
        let own_path = match launch.is_for_this_system() {
            true => std::env::current_exe()?,
            false => "/path/to/tinymemmgr".into(),
        };
        let Launch { game, inspection, .. } = launch;
        let inspection = inspection?;
        let to_finding = |it: &InjectionError| Finding {
            id: it.id(),
            reason: it.get_reason(),
            fix: it.get_fix(&game),
        };
        let suits_steam = obstacles.iter().all(|it| it.is_missing_file() || it.allows_children());
        let diagnosis = Diagnosis {
            program: game.outermost_path().display().to_string(),
            executable: game.executable.display().to_string(),
            system: inspection.system,
            architectures: inspection.cpus.iter().map(ToString::to_string).collect(),
            is_script: inspection.is_script,
            starts: !obstacles.iter().any(InjectionError::is_fatal),
            loads: obstacles.is_empty(),
            obstacles: obstacles.iter().map(to_finding).collect(),
            bypasses: find_bypasses(&game, &linking.libraries).unwrap_or_default(),
            steam_launch_option: suits_steam.then(|| format_launch_option(&own_path)),
        };
        output::print_output(&diagnosis, self.json)?;
        Ok(i32::from(!diagnosis.loads))
    }
}

/// Steam requires an absolute path, and on macOS supports only double quotes.
fn format_launch_option(own_path: &Path) -> String {
    let escape = |c: char| if "\"$`\\".contains(c) { format!("\\{c}") } else { c.into() };
    let path: String = own_path.to_string_lossy().chars().map(escape).collect();
    format!("\"{path}\" run %command%")
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut line =
            |label: &str, text: &str| writeln!(out, "{label:9}{}", escape_controls(text));
        let kind = match (self.is_script, self.architectures.join(", ")) {
            (true, _) => "script".into(),
            (false, cpus) if cpus.is_empty() => "program".into(),
            (false, cpus) => format!("program for {cpus}"),
        };
        line("Program:", &format!("{} ({} {kind})", self.executable, self.system))?;
        if !self.starts {
            line("Starts:", "no, with the pool or without")?;
        }
        line("Loads:", if self.loads { "yes" } else { "no" })?;
        for finding in &self.obstacles {
            line("Because:", &finding.reason)?;
            line("Fix:", &finding.fix)?;
        }
        if !self.bypasses.is_empty() {
            line("Helps:", "only in part, because much of its memory bypasses malloc")?;
        } else if self.loads && self.is_script {
            line("Helps:", "that depends on what the script starts; ask about that program too")?;
        } else if self.loads {
            line("Helps:", "likely, if it makes many small allocations")?;
        }
        for bypass in &self.bypasses {
            line("", bypass.effect)?;
        }
        if let Some(option) = &self.steam_launch_option {
            line("Measure:", &format!("tinymemmgr compare -- {}", quote(&self.program)))?;
            line("Steam:", option)?;
        }
        Ok(())
    }
}
