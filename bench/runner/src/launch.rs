//! Runs a benchmark's program once, under one allocator, in a new home directory.

use std::ffi::OsString;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tinymemmgr_cli::inject;
use tinymemmgr_cli::measure::{Measurement, measure_unsampled};
use tinymemmgr_workloads::Input;

use crate::allocators::AllocatorConfig;
use crate::benchmarks::Benchmark;
use crate::dependencies::{Dependencies, Unavailable};
use crate::options::Options;
use crate::sampler::{self, MemoryUsage};
use crate::workload::Workload;

const MACHO_RUNNER: &str = "TINYMEMMGR_MACHO_RUNNER";
const NOBODY_ID: u32 = 65534;
/// A run is killed after this long, times a scale above 1, and counts as a failure.
const TIMEOUT_SECONDS: usize = 180;
/// Prefixes of the variables that change an allocator's defaults or point to the user's files.
const REMOVED_PREFIXES: [&str; 9] = [
    inject::PRELOAD_VARIABLE,
    "GLIBC_TUNABLES",
    "JE_MALLOC_",
    "MALLOC_",
    "MIMALLOC_",
    "Malloc",
    "TCMALLOC_",
    "TINYMEMMGR_",
    "XDG_",
];

/// A benchmark that is ready to run.
#[derive(Clone)]
pub struct Launcher {
    pub benchmark: &'static Benchmark,
    pub workload: Workload,
    /// Whether `workload` is a game in its long form.
    pub is_long_game: bool,
    pub input: Input,
    /// A command that starts the program, such as a profiler.
    pub wrapper: Vec<OsString>,
    program: PathBuf,
    /// A command that takes `NAME=VALUE... PROGRAM`, so that no wrapper gets the allocator.
    env_command: Vec<String>,
    disables_huge_pages: bool,
}

/// A run that has succeeded.
pub struct CompletedRun {
    pub measurement: Measurement,
    pub memory: MemoryUsage,
    pub home: TempDir,
    /// The path at which this run loaded the allocator's library.
    pub library: Option<PathBuf>,
}

impl Launcher {
    pub fn new(
        benchmark: &'static Benchmark,
        options: &Options,
        dependencies: &mut Dependencies,
    ) -> Result<Self> {
        let env_command = match benchmark.workload {
            Workload::MachO(_) => get_macho_runner(options)?,
            _ => vec!["env".to_owned()],
        };
        let short_workload = benchmark.short_workload.filter(|_| options.short);
        Ok(Self {
            benchmark,
            workload: short_workload.unwrap_or(benchmark.workload),
            is_long_game: benchmark.short_workload.is_some() && !options.short,
            input: options.get_input(),
            wrapper: Vec::new(),
            program: dependencies.get_path(benchmark.workload.get_program_name())?,
            env_command,
            disables_huge_pages: options.as_on_mac,
        })
    }

    pub fn run(&self, allocator: &AllocatorConfig) -> Result<CompletedRun> {
        let home = tempfile::tempdir()?;
        let (mut wrapper, mut library) = (self.wrapper.clone(), allocator.library.clone());
        // SAFETY: `geteuid` has no precondition.
        let is_root = unsafe { libc::geteuid() } == 0;
        if is_root && matches!(self.workload, Workload::Program(it) if it.refuses_root) {
            chown(&home, Some(NOBODY_ID), Some(NOBODY_ID))?;
            let setpriv = format!("setpriv --reuid={NOBODY_ID} --regid={NOBODY_ID} --clear-groups");
            wrapper.extend(setpriv.split(' ').map(OsString::from));
            // That user may have no read permission on the checkout.
            if let Some(library) = &mut library {
                let copy = home.path().join("allocator.so");
                fs::copy(std::mem::replace(library, copy.clone()), copy)?;
            }
        }
        let mut command = self.build_command(wrapper, allocator, library.as_deref());
        command.current_dir(&home).env("HOME", home.path());
        self.workload.set_up(&mut command, self.input, home.path())?;
        if let Workload::Direct(_) = self.workload {
            command.args(["--calls", allocator.calls]);
        }
        self.set_process_limits(&mut command);

        let needs_samples =
            self.benchmark.metrics.iter().any(|it| matches!(*it, "peak_mib" | "menu_mib"));
        let (measurement, memory) = if needs_samples {
            sampler::sample_during(command, home.path(), measure_unsampled)?
        } else {
            (measure_unsampled(command)?, MemoryUsage::default())
        };
        let last_stderr_line = measurement.stderr.lines().last().unwrap_or_default();
        ensure!(measurement.succeeded(), "{}; {last_stderr_line}", measurement.status);
        Ok(CompletedRun { measurement, memory, home, library })
    }

    fn build_command(
        &self,
        mut arguments: Vec<OsString>,
        allocator: &AllocatorConfig,
        library: Option<&Path>,
    ) -> Command {
        let is_mach_o = matches!(self.workload, Workload::MachO(_));
        let preload_name =
            if is_mach_o { "DYLD_INSERT_LIBRARIES" } else { inject::PRELOAD_VARIABLE };
        let allocator_variables =
            allocator.environment.iter().map(|(name, value)| (&name[..], &value[..]));
        let mut variables: Vec<(_, OsString)> = self
            .benchmark
            .environment
            .iter()
            .copied()
            .chain(allocator_variables)
            .map(|(name, it)| (name, it.into()))
            .collect();
        variables.extend(library.map(|library| (preload_name, library.into())));
        if is_mach_o || !arguments.is_empty() {
            arguments.extend(self.env_command.iter().map(OsString::from));
            let assignments =
                variables.drain(..).map(|(name, it)| format!("{name}={}", it.display()));
            arguments.extend(assignments.map(OsString::from));
        }
        arguments.push(self.program.clone().into());

        let mut command = Command::new(&arguments[0]);
        for (name, _) in env::vars_os() {
            if REMOVED_PREFIXES.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.args(&arguments[1..]).envs(variables);
        command
    }

    /// Sets the timeout and, for `--as-on-mac`, disables huge pages. `exec` preserves both.
    fn set_process_limits(&self, command: &mut Command) {
        let seconds = self.input.scaled(TIMEOUT_SECONDS).max(TIMEOUT_SECONDS) as u32;
        let disables_huge_pages = self.disables_huge_pages;
        // SAFETY: the hook calls only `alarm` and `prctl`, which are async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                libc::alarm(seconds);
                if disables_huge_pages {
                    #[cfg(target_os = "linux")]
                    if libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64) != 0 {
                        return Err(std::io::Error::last_os_error());
                    }
                }
                Ok(())
            });
        }
    }
}

fn get_macho_runner(options: &Options) -> Result<Vec<String>> {
    if cfg!(target_os = "macos") {
        bail!(Unavailable("on a Mac, libmalloc is the system allocator of every row".to_owned()));
    }
    let arguments = shlex::split(&env::var(MACHO_RUNNER).unwrap_or_default());
    let arguments = arguments.with_context(|| format!("{MACHO_RUNNER} has an unclosed quote"))?;
    let is_ready = !arguments.is_empty() && options.fair_libmalloc;
    ensure!(is_ready, Unavailable(format!("it needs {MACHO_RUNNER} and --fair-libmalloc")));
    Ok(arguments)
}
