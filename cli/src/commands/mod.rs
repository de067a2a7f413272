//! The command line, with one module for each subcommand.

mod compare;
mod demo;
mod doctor;
#[cfg(feature = "profile")]
mod profile;
mod run;
mod status;

use std::io::{Write, stdout};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use clap::{Arg, CommandFactory, Parser, Subcommand};

use crate::os::signals;
use crate::store::library;
use crate::{inject, selftest, text};

/// The exit status of any subcommand but `run` on an error.
const ERROR_STATUS: i32 = 2;

/// Runs a game or any other program on a fast, lean small-block allocator
#[derive(Parser)]
#[command(name = "tinymemmgr", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Start a program or an .app bundle with the pool
    Run(run::Run),
    /// Check that the pool works on this machine, or that it can be injected into a program
    Doctor(doctor::Doctor),
    /// Show the last launches: which processes were pooled, or why not
    Status(status::Status),
    /// Measure a program with and without the pool
    #[command(mut_args(|it| hide_if_any(it, &compare::REFUSED_FLAGS)))]
    Compare(compare::Compare),
    /// Say whether a program's memory grows, and in which kind of memory and which call stacks
    #[command(mut_args(|it| hide_if_any(it, &["off"])))]
    #[cfg(feature = "profile")]
    Profile(profile::Profile),
    /// Measure a built-in game-like workload with and without the pool
    #[command(mut_args(|it| hide_if_any(it, &compare::REFUSED_FLAGS)))]
    #[command(mut_arg("runs", |it| it.default_value(demo::DEFAULT_RUNS)))]
    Demo(demo::Demo),
    /// Print the path of the library, for use without this command
    LibraryPath,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    DemoWorkload,
    #[command(hide = true)]
    CheckChild {
        id: String,
        #[arg(long)]
        without_library: bool,
    },
}

/// Removes a flag from the help of a subcommand that accepts it only to explain its refusal.
fn hide_if_any(argument: Arg, names: &[&str]) -> Arg {
    if names.contains(&argument.get_id().as_str()) { argument.hide(true) } else { argument }
}

/// Runs the subcommand in this process's arguments, and returns the exit status.
pub fn main() -> i32 {
    // Under `ulimit -f`, a write must fail with an error and not terminate this process.
    signals::install_empty_handler(libc::SIGXFSZ);
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr()
            && std::env::args_os().nth(1).is_some_and(|argument| argument == "run")
        {
            run::record_usage_error(&error);
        }
        error.exit()
    });
    execute(arguments.action).unwrap_or_else(|error| {
        text::print_warning(&format!("{error:#}"));
        ERROR_STATUS
    })
}

fn execute(action: Action) -> Result<i32> {
    match action {
        Action::Run(run) => return Ok(run.execute()),
        Action::Doctor(doctor) => return doctor.execute(),
        Action::Status(status) => status.execute()?,
        Action::Compare(compare) => compare.execute()?,
        #[cfg(feature = "profile")]
        Action::Profile(profile) => return profile.execute(),
        Action::Demo(demo) => demo.execute()?,
        Action::DemoWorkload => demo::run_workload()?,
        Action::CheckChild { id, without_library } => {
            let outcome = selftest::child::execute(&id, !without_library)?;
            writeln!(stdout(), "\n{}", serde_json::to_string(&outcome)?)?;
        }
        Action::LibraryPath => {
            let path = inject::get_preload_path(&library::install()?)?;
            stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
        }
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "tinymemmgr", &mut script);
            stdout().write_all(&script)?;
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Arguments::command().debug_assert();
    }
}
