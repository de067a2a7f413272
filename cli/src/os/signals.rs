//! Forwards the signals that this process receives to the child that it waits for.

use std::ffi::{c_int, c_void};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::{mem, ptr};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, pid_t};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::os::signal_monitor::{KEYBOARD_SIGNALS, SignalMonitor};

const FORWARDED_SIGNALS: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// The PID that signals are forwarded to, or 0.
static TARGET_PID: AtomicI32 = AtomicI32::new(0);
static LAST_SIGNAL: AtomicI32 = AtomicI32::new(0);
/// Null, or the current forwarder's monitor. Stored with Release and loaded with Acquire.
static MONITOR: AtomicPtr<SignalMonitor> = AtomicPtr::new(ptr::null_mut());

/// Handles signals until dropped. Forwarders may be nested, and share the last signal received.
pub struct SignalForwarder {
    saved_actions: Vec<(c_int, libc::sigaction)>,
    monitor: Option<Arc<SignalMonitor>>,
}

impl SignalForwarder {
    /// Installs the handlers. Ignored signals stay ignored, so that a child inherits that state.
    /// `shares_group` is true if the child will be in this process group.
    pub fn start(shares_group: bool) -> Self {
        // Without a monitor the child may receive a keyboard signal twice, but never misses one.
        let needs_monitor = shares_group && cfg!(target_os = "macos");
        let monitor = needs_monitor.then(SignalMonitor::start).and_then(Result::ok).map(Arc::new);
        MONITOR.store(monitor.as_ref().map_or(ptr::null(), Arc::as_ptr).cast_mut(), Release);
        // With SIGCHLD ignored, the kernel would discard the child's exit status.
        let mut saved_actions = vec![(SIGCHLD, get_action(SIGCHLD))];
        // SAFETY: `SIG_DFL` is a valid disposition for any signal.
        unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
        for signal in FORWARDED_SIGNALS {
            let mut action = get_action(signal);
            if action.sa_sigaction != libc::SIG_IGN {
                saved_actions.push((signal, action));
                action.sa_sigaction = forward_signal as *const () as libc::sighandler_t;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                // SAFETY: `forward_signal` is async-signal-safe.
                unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
            }
        }
        Self { saved_actions, monitor }
    }

    /// Forwards every later signal to `target`, and the last one that arrived while it was
    /// starting. Pass `None` when it has exited, since its PID may be reused.
    pub fn set_target_pid(&self, target: Option<pid_t>) {
        let missed_signal = self.last_signal();
        TARGET_PID.store(target.unwrap_or(0), Relaxed);
        self.monitor.iter().for_each(|monitor| monitor.set_child_pid(target.unwrap_or(0)));
        target.zip(missed_signal).map(|(target, signal)| send(target, signal));
    }

    pub fn last_signal(&self) -> Option<c_int> {
        Some(LAST_SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
    }
}

impl Drop for SignalForwarder {
    fn drop(&mut self) {
        TARGET_PID.store(0, Relaxed);
        MONITOR.store(ptr::null_mut(), Release);
        for (signal, action) in &self.saved_actions {
            // SAFETY: `action` was returned by `sigaction` for this signal.
            unsafe { libc::sigaction(*signal, action, ptr::null_mut()) };
        }
    }
}

extern "C" fn forward_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    LAST_SIGNAL.store(signal, Relaxed);
    let target = TARGET_PID.load(Relaxed);
    // SAFETY: the kernel passes a valid `info` to an `SA_SIGINFO` handler. The monitor is dropped
    // only after the child is reaped, when no other thread can be in this handler.
    let is_from_keyboard = KEYBOARD_SIGNALS.contains(&signal)
        && unsafe {
            let monitor = MONITOR.load(Acquire).as_ref();
            monitor.map_or_else(|| (*info).si_pid() == 0, |monitor| monitor.has_received(signal))
        };
    // The terminal signals the whole process group, so the child already has a keyboard signal.
    if target > 0 && !is_from_keyboard {
        send(target, signal);
    }
}

/// Runs `work` with SIGCHLD at its default, so that the exit statuses of children are kept.
pub fn with_default_sigchld<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: `SIG_DFL` is a valid disposition for any signal.
    let before = unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
    let result = work();
    // SAFETY: `before` was returned by `signal` for SIGCHLD.
    unsafe { libc::signal(SIGCHLD, before) };
    result
}

/// Installs an empty handler for `signal`. Unlike `SIG_IGN`, a handler is reset by `exec`.
pub fn install_empty_handler(signal: c_int) {
    extern "C" fn do_nothing(_: c_int) {}
    if get_action(signal).sa_sigaction == libc::SIG_DFL {
        // SAFETY: an empty handler is async-signal-safe.
        unsafe { libc::signal(signal, do_nothing as *const () as libc::sighandler_t) };
    }
}

fn get_action(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the call writes only to it.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// Calls `kill(2)`, and returns whether it succeeded.
pub fn send(target: pid_t, signal: c_int) -> bool {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(target, signal) == 0 }
}

/// Passes the inherited dispositions of SIGPIPE and SIGCHLD to the child. The standard library
/// would reset the first, and a [`SignalForwarder`] the second.
pub fn inherit_dispositions(command: &mut Command) {
    let inherited =
        [libc::SIGPIPE, SIGCHLD].map(|signal| (signal, get_action(signal).sa_sigaction));
    // SAFETY: `signal` is async-signal-safe, and each disposition was returned by `sigaction`.
    unsafe {
        command.pre_exec(move || {
            for (signal, disposition) in inherited {
                libc::signal(signal, disposition);
            }
            Ok(())
        });
    }
}

pub fn disable_core_dumps() {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}

/// Terminates this process with `signal`, so that the parent sees the child's cause of death.
pub fn reraise_signal(signal: c_int) {
    disable_core_dumps();
    // SAFETY: `SIG_DFL` is a valid disposition for any signal.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
