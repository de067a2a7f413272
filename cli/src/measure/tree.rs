//! The processes that make up a run.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use libc::pid_t;

use super::timeline::Timeline;
use crate::os::snapshot::{Snapshot, Usage};
use crate::os::system;

/// One process of a run, as last sampled.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: pid_t,
    pub name: String,
    /// `None` if the kernel does not report it.
    pub executable: Option<PathBuf>,
    pub usage: Usage,
    pub peak_bytes: u64,
    pub memory: Timeline<u64>,
    pub has_exited: bool,
    /// Set by [`ProcessTree::follow`]: the CPU time of the process that this one succeeds.
    inherited_cpu: Option<Duration>,
}

impl Process {
    fn get_total_cpu(&self) -> Duration {
        self.usage.cpu + self.inherited_cpu.unwrap_or_default()
    }
}

/// The root process, its descendants, and every other member of a process group that it leads.
#[derive(Default)]
pub struct ProcessTree {
    root: pid_t,
    live_processes: HashMap<pid_t, Process>,
    /// The PIDs that have been classified, so that each is examined once.
    known_pids: HashSet<pid_t>,
    busiest_exited: Option<Process>,
    exited_usage: Usage,
    pub(super) largest_peak_bytes: u64,
    elapsed: Duration,
    pub(super) is_ended_early: bool,
}

impl ProcessTree {
    /// `existing` holds the PIDs from before the run began.
    pub(super) fn new(root: pid_t, existing: HashSet<pid_t>) -> Self {
        let mut tree = Self { root, known_pids: existing, ..Self::default() };
        tree.adopt(root);
        tree
    }

    /// Counts `pid` as part of the run, even if its parent has gone.
    pub fn adopt(&mut self, pid: pid_t) {
        self.live_processes.entry(pid).or_insert_with(|| Process { pid, ..Process::default() });
    }

    /// The process that has used the most CPU so far.
    pub fn find_busiest_process(&self) -> Option<&Process> {
        let is_known = |it: &&Process| it.memory.last().is_some() || it.inherited_cpu.is_some();
        self.busiest_exited
            .iter()
            .chain(self.live_processes.values().filter(is_known))
            .max_by_key(|process| process.get_total_cpu())
    }

    /// Makes `pid` the successor of the busiest process. For as long as it is the busiest, the run
    /// waits for it even outside the process group.
    pub fn follow(&mut self, pid: pid_t) {
        let busiest_cpu = self.find_busiest_process().map(Process::get_total_cpu);
        if let Some(process) = self.live_processes.get_mut(&pid) {
            process.inherited_cpu.get_or_insert(busiest_cpu.unwrap_or_default());
        }
    }

    pub fn is_following(&self) -> bool {
        self.find_busiest_process()
            .is_some_and(|it| it.inherited_cpu.is_some() && self.is_live(it.pid))
    }

    pub fn is_live(&self, pid: pid_t) -> bool {
        self.live_processes.contains_key(&pid)
    }

    /// Whether the root of a foreground run has exited, and every other process has left the group.
    pub fn has_only_detached_processes(&self) -> bool {
        !self.is_live(self.root) && self.list_live_pids_in(get_process_group(0)).next().is_none()
    }

    /// The time of the last sample.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    pub fn cpu(&self) -> Duration {
        self.usage().cpu
    }

    pub(super) fn usage(&self) -> Usage {
        self.live_processes.values().fold(self.exited_usage, |sum, process| sum + process.usage)
    }

    /// Ends the run as if it had reached its time limit.
    pub fn end_early(&mut self) {
        self.is_ended_early = true;
    }

    pub(super) fn list_live_pids(&self) -> impl Iterator<Item = pid_t> {
        self.live_processes.keys().copied()
    }

    /// The live processes that are still in `group`. A daemon leaves it.
    pub(super) fn list_live_pids_in(&self, group: pid_t) -> impl Iterator<Item = pid_t> {
        self.list_live_pids().filter(move |&pid| get_process_group(pid) == group)
    }

    pub(super) fn sample(&mut self, elapsed: Duration) {
        self.elapsed = elapsed;
        self.discover_processes();
        for (pid, mut process) in std::mem::take(&mut self.live_processes) {
            let Some(now) = system::take_snapshot(pid) else {
                self.record_exit(process);
                continue;
            };
            process.name = now.name;
            process.executable = now.executable;
            process.usage = now.usage;
            process.peak_bytes = process.peak_bytes.max(now.peak_bytes);
            process.memory.push(elapsed.as_secs_f64(), now.bytes);
            self.largest_peak_bytes = self.largest_peak_bytes.max(process.peak_bytes);
            self.live_processes.insert(pid, process);
        }
    }

    fn record_exit(&mut self, process: Process) {
        self.exited_usage = self.exited_usage + process.usage;
        let is_busiest = self
            .busiest_exited
            .as_ref()
            .is_none_or(|other| other.get_total_cpu() < process.get_total_cpu());
        if is_busiest && process.memory.last().is_some() {
            self.busiest_exited = Some(Process { has_exited: true, ..process });
        }
    }

    fn discover_processes(&mut self) {
        let all = system::list_pids();
        let new_pids = all.difference(&self.known_pids);
        let mut new_processes: Vec<_> =
            new_pids.filter_map(|&pid| Some((pid, system::take_snapshot(pid)?))).collect();
        let executable = self.find_busiest_process().and_then(|it| it.executable.clone());
        // The parent of a daemon may exit before the child has run at all.
        let is_orphaned_fork = |pid, snapshot: &Snapshot| {
            let group = get_process_group(0);
            executable.is_some()
                && snapshot.executable == executable
                && get_process_group(pid) == group
                && get_process_group(snapshot.parent) != group
        };
        while let Some(index) = new_processes.iter().position(|(pid, snapshot)| {
            self.live_processes.contains_key(&snapshot.parent)
                || get_process_group(*pid) == self.root
                || is_orphaned_fork(*pid, snapshot)
        }) {
            self.adopt(new_processes.swap_remove(index).0);
        }
        self.known_pids = all;
    }
}

/// 0 stands for this process.
pub(super) fn get_process_group(pid: pid_t) -> pid_t {
    // SAFETY: the call touches no memory.
    unsafe { libc::getpgid(pid) }
}
