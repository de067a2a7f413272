//! Starts a command and samples its processes until they end.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::{Context, Result, bail};
use libc::pid_t;

use super::measurement::Measurement;
use super::tree::{ProcessTree, get_process_group};
use crate::os::signals::{self, SignalForwarder};
use crate::os::system;

/// The sampling interval is 1% of the elapsed time, within these bounds.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(5);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The time between SIGTERM and SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time that a backgrounded program has to create its record after the root exits.
const FINAL_SAMPLE_DELAY: Duration = Duration::from_millis(50);

/// Whether the command is in this process's group or in one of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupMode {
    /// Shares this process's terminal and group, and receives forwarded signals.
    Foreground,
    /// Runs in a new process group, which is terminated at `limit` or on a signal to this process.
    OwnGroup { limit: Option<Duration> },
}

/// How the root process exited.
struct Exit {
    status: ExitStatus,
    usage: libc::rusage,
    time: Instant,
}

impl Exit {
    fn to_measurement(&self, started: Instant) -> Measurement {
        Measurement {
            status: self.status,
            wall: self.time - started,
            cpu: to_duration(self.usage.ru_utime) + to_duration(self.usage.ru_stime),
            system: to_duration(self.usage.ru_stime),
            faults: (self.usage.ru_minflt + self.usage.ru_majflt) as u64,
            peak_bytes: system::get_max_resident_bytes(&self.usage),
            ..Measurement::default()
        }
    }
}

/// Measures `command` with the input and output that it was given, calling `observe` after each
/// sample. The run lasts until the processes that a script left in the background have ended too.
pub fn watch(
    mut command: Command,
    mode: GroupMode,
    mut observe: impl FnMut(&mut ProcessTree),
) -> Result<Measurement> {
    let existing = system::list_pids();
    let forwarder = SignalForwarder::start(mode == GroupMode::Foreground);
    let started = Instant::now();
    let is_foreground = mode == GroupMode::Foreground;
    let root = spawn(if is_foreground { &mut command } else { command.process_group(0) })?;
    forwarder.set_target_pid(is_foreground.then_some(root));
    // A separate thread waits, so that the exit time is exact.
    let (sender, exits) = mpsc::channel();
    thread::spawn(move || sender.send(wait_for_exit(root)).is_ok());
    let mut tree = ProcessTree::new(root, existing);
    let (group, limit) = match mode {
        GroupMode::Foreground => (get_process_group(0), None),
        GroupMode::OwnGroup { limit } => (root, limit),
    };

    let mut exit = None;
    let mut ended = started;
    let reached_limit = loop {
        let remaining =
            limit.map_or(Duration::MAX, |limit| limit.saturating_sub(started.elapsed()));
        let interval = (started.elapsed() / 100)
            .clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL)
            .min(remaining);
        if exit.is_some() {
            thread::sleep(interval);
            ended = Instant::now();
        } else if let Ok(found) = exits.recv_timeout(interval) {
            forwarder.set_target_pid(None);
            ended = exit.insert(found?).time;
            if is_foreground {
                thread::sleep(FINAL_SAMPLE_DELAY);
                observe(&mut tree);
            }
        }
        tree.sample(started.elapsed());
        observe(&mut tree);

        let is_interrupted = forwarder.last_signal().is_some();
        if is_interrupted && !is_foreground {
            terminate_all(&mut tree, group);
            bail!("interrupted");
        }
        let is_running = tree.is_following() || tree.list_live_pids_in(group).next().is_some();
        if exit.is_some() && (is_interrupted || !is_running) {
            break false;
        }
        if tree.is_ended_early || limit.is_some_and(|limit| started.elapsed() >= limit) {
            ended = Instant::now();
            break true;
        }
    };

    let (busiest_process, sampled) = (tree.find_busiest_process().cloned(), tree.usage());
    let is_largest = |bytes| bytes == tree.largest_peak_bytes;
    let sampled_peak = busiest_process.as_ref().map(|it| it.peak_bytes);
    let is_exact_peak_usable = !reached_limit && sampled_peak.is_some_and(is_largest);
    if reached_limit {
        terminate_all(&mut tree, group);
    }
    let exit = match exit {
        Some(exit) => exit,
        None => exits.recv()??,
    };
    let exact_peak = system::get_exact_peak_bytes(&exit.usage).filter(|_| is_exact_peak_usable);
    let at_exit = exit.to_measurement(started);
    // Samples miss each process's last interval, and `wait4` misses unreaped processes.
    let reaped = if reached_limit { &Measurement::default() } else { &at_exit };
    Ok(Measurement {
        reached_limit,
        wall: ended - started,
        cpu: sampled.cpu.max(reaped.cpu),
        system: sampled.system.max(reaped.system),
        faults: sampled.faults.max(reaped.faults),
        peak_bytes: sampled_peak.max(exact_peak).unwrap_or(at_exit.peak_bytes),
        final_bytes: busiest_process.as_ref().and_then(|it| it.memory.last().copied()),
        busiest_process,
        ..at_exit
    })
}

/// Runs `command` in this process group, without sampling or signal forwarding.
pub(super) fn run_until_exit(mut command: Command) -> Result<Measurement> {
    let started = Instant::now();
    Ok(wait_for_exit(spawn(&mut command)?)?.to_measurement(started))
}

/// Runs `command` in the foreground without taking samples.
pub fn run_unsampled_in_foreground(mut command: Command) -> Result<ExitStatus> {
    let forwarder = SignalForwarder::start(true);
    let pid = spawn(&mut command)?;
    forwarder.set_target_pid(Some(pid));
    Ok(wait_for_exit(pid)?.status)
}

fn spawn(command: &mut Command) -> Result<pid_t> {
    // A hook also forces `fork`. After `posix_spawn`, `ru_maxrss` would include our own peak.
    let hook = || {
        system::set_parent_death_signal();
        Ok(())
    };
    // SAFETY: the hook makes at most one system call, and does not allocate.
    let child = unsafe { command.pre_exec(hook) }.spawn();
    let describe = || format!("cannot start {}", command.get_program().display());
    Ok(child.with_context(describe)?.id() as pid_t)
}

fn wait_for_exit(pid: pid_t) -> io::Result<Exit> {
    let mut status = 0;
    // SAFETY: zeros are a valid `rusage`.
    let mut usage = unsafe { mem::zeroed() };
    // SAFETY: `status` and `usage` are valid out-pointers.
    while unsafe { libc::wait4(pid, &mut status, 0, &mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(Exit { status: ExitStatus::from_raw(status), usage, time: Instant::now() })
}

/// Terminates every process of the run, with SIGTERM and then SIGKILL.
fn terminate_all(tree: &mut ProcessTree, group: pid_t) {
    // A foreground run shares its group with this process and its callers.
    let group = Some(group).filter(|&group| group != get_process_group(0));
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        group.inspect(|group| _ = signals::send(-group, signal));
        for pid in tree.list_live_pids().filter(|&pid| Some(get_process_group(pid)) != group) {
            signals::send(pid, signal);
        }
        let sent_at = Instant::now();
        while tree.list_live_pids().next().is_some() && sent_at.elapsed() < KILL_TIMEOUT {
            thread::sleep(MIN_SAMPLE_INTERVAL);
            tree.sample(tree.elapsed());
        }
    }
}

fn to_duration(time: libc::timeval) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)
}
