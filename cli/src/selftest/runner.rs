//! Runs one check in a child, which may crash or hang.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Output};
use std::{env, io};

use anyhow::Result;
use tinymemmgr_protocol::settings::PREFIX;

use super::child::{Check, Outcome, TIMEOUT_SECONDS};
use crate::inject;
use crate::inspect::{Cpu, Host};
use crate::os::{arch, signals};

/// A failure is attributed to the library only if the same check passes without it. A timeout is
/// then retried, since the first child also waits for Rosetta's translation and for malware scans.
pub fn run_check(check: &Check, library: &Path, cpu: Cpu) -> Outcome {
    let output = run_child(check, Some(library), cpu);
    let outcome = parse_outcome(&output);
    if !matches!(outcome, Outcome::Failed(_)) {
        return outcome;
    }
    match parse_outcome(&run_child(check, None, cpu)) {
        Outcome::Failed(reason) => {
            Outcome::Skipped(format!("it fails without the library: {reason}"))
        }
        _ if output.is_ok_and(|it| has_timed_out(&it)) => {
            parse_outcome(&run_child(check, Some(library), cpu))
        }
        _ => outcome,
    }
}

fn has_timed_out(output: &Output) -> bool {
    output.status.signal() == Some(libc::SIGALRM)
}

/// The child inherits no other library and no `TINYMEMMGR_*` setting, so it writes no record.
fn run_child(check: &Check, library: Option<&Path>, cpu: Cpu) -> Result<Output> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["check-child", check.id]);
    command.env_remove(inject::PRELOAD_VARIABLE).env_remove("RUST_BACKTRACE");
    // libmalloc's debugging variables would switch the pool off.
    let is_setting =
        |name: &[u8]| name.starts_with(PREFIX.as_bytes()) || name.starts_with(b"Malloc");
    for (name, _) in env::vars_os().filter(|(name, _)| is_setting(name.as_bytes())) {
        command.env_remove(name);
    }
    match library {
        Some(library) => command.env(inject::PRELOAD_VARIABLE, inject::get_preload_path(library)?),
        None => command.arg("--without-library"),
    };
    if cpu != Host::current().get_process_cpu() {
        command = arch::run_as(cpu, &command);
    }
    // SAFETY: `set_limits` makes only async-signal-safe calls.
    unsafe { command.pre_exec(set_limits) };
    Ok(signals::with_default_sigchld(|| command.output())?)
}

/// The alarm survives `exec`, so it also terminates a library that hangs before `main`.
fn set_limits() -> io::Result<()> {
    signals::disable_core_dumps();
    // SAFETY: a zeroed `sigset_t` is empty, and `SIG_DFL` is a valid disposition.
    unsafe {
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(TIMEOUT_SECONDS);
    }
    Ok(())
}

/// Parses the child's result, and appends the first line of its stderr to a failure.
fn parse_outcome(output: &Result<Output>) -> Outcome {
    let output = match output {
        Ok(output) => output,
        Err(error) => return Outcome::Failed(format!("{error:#}")),
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    let reported = stdout.lines().last().and_then(|line| serde_json::from_str(line).ok());
    let reason = match reported.filter(|_| output.status.success()) {
        Some(Outcome::Failed(reason)) => reason,
        Some(other) => return other,
        None if has_timed_out(output) => format!("it hung for {TIMEOUT_SECONDS} seconds"),
        None => format!("it ended with {}", output.status),
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    Outcome::Failed(match stderr.lines().map(str::trim).find(|line| !line.is_empty()) {
        Some(message) => format!("{reason}: {}", message.trim_end_matches('.')),
        None => reason,
    })
}
