//! Distinguishes a signal to the whole process group, such as Ctrl-C, from one to this process.
//!
//! Linux gives a keyboard signal no sender. macOS reports the process that wrote to the terminal,
//! so there an idle child in the same group is asked whether it received the signal too.
//!
//! That child also kills the program if this process is killed, like Linux's `PR_SET_PDEATHSIG`.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr, thread};

/// The signals that a terminal's keys send.
pub const KEYBOARD_SIGNALS: [c_int; 2] = [libc::SIGINT, libc::SIGQUIT];
/// The kernel signals a group's members one by one, so the monitor polls for up to 20 ms.
const POLL_COUNT: u32 = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct SignalMonitor {
    pid: libc::pid_t,
    /// Each message is an integer: a signal to query, or the negated PID of the child to kill.
    socket: UnixStream,
    /// Kept open, so that a write raises no `SIGPIPE` after the monitor was killed.
    _peer: UnixStream,
}

impl SignalMonitor {
    pub fn start() -> io::Result<Self> {
        let (socket, peer) = UnixStream::pair()?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        // SAFETY: a zeroed `sigset_t` is valid, and the child makes only async-signal-safe calls.
        let pid = unsafe {
            let (mut all, mut before) = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let pid = libc::fork();
            if pid == 0 {
                drop(socket);
                let mut child_pid = 0;
                let _ = serve_queries(&peer, &mut child_pid);
                if child_pid > 0 {
                    libc::kill(child_pid, libc::SIGKILL);
                }
                libc::_exit(0);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            pid
        };
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { pid, socket, _peer: peer })
    }

    /// Whether the monitor received `signal`, one of [`KEYBOARD_SIGNALS`]. Async-signal-safe.
    pub fn has_received(&self, signal: c_int) -> bool {
        let (mut socket, mut byte) = (&self.socket, [0]);
        socket.write_all(&signal.to_ne_bytes()).and_then(|()| socket.read_exact(&mut byte)).is_ok()
            && byte == [1]
    }

    /// Sets the PID to kill if this process dies. 0 clears it.
    pub fn set_child_pid(&self, child_pid: libc::pid_t) {
        let _ = (&self.socket).write_all(&(-child_pid).to_ne_bytes());
    }
}

impl Drop for SignalMonitor {
    fn drop(&mut self) {
        // SAFETY: `pid` is a child that nothing else reaps, and `waitpid` accepts a null status.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            libc::waitpid(self.pid, ptr::null_mut(), 0);
        }
    }
}

/// The monitor's main loop, which ends when the parent dies. Other signals stay blocked.
fn serve_queries(mut socket: &UnixStream, child_pid: &mut libc::pid_t) -> io::Result<()> {
    /// A bit for each signal that has arrived and has not been queried.
    static PENDING: AtomicU32 = AtomicU32::new(0);
    extern "C" fn record_signal(signal: c_int) {
        PENDING.fetch_or(1 << signal, Relaxed);
    }
    // SAFETY: `record_signal` is async-signal-safe, and a zeroed `sigset_t` is empty.
    unsafe {
        let mut unblocked = mem::zeroed();
        for signal in KEYBOARD_SIGNALS {
            libc::signal(signal, record_signal as *const () as libc::sighandler_t);
            libc::sigaddset(&mut unblocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &unblocked, ptr::null_mut());
    }
    let mut message = [0; 4];
    loop {
        socket.read_exact(&mut message)?;
        let bit = match c_int::from_ne_bytes(message) {
            signal @ 1.. => 1 << signal,
            negated => {
                *child_pid = -negated;
                continue;
            }
        };
        let has_arrived = (0..POLL_COUNT).any(|_| {
            thread::sleep(POLL_INTERVAL);
            PENDING.fetch_and(!bit, Relaxed) & bit != 0
        });
        socket.write_all(&[has_arrived.into()])?;
    }
}
