//! Text output without allocation.

use core::ffi::c_int;
use core::fmt::{self, Write};

use crate::errno;

/// A buffered writer for a file descriptor. It flushes when dropped.
pub struct Output {
    descriptor: c_int,
    buffer: [u8; 512],
    length: usize,
    failed: bool,
}

impl Output {
    pub fn new(descriptor: c_int) -> Self {
        Self { descriptor, buffer: [0; 512], length: 0, failed: false }
    }

    /// # Errors
    /// This or an earlier write has failed; `errno` has the cause.
    pub fn flush(&mut self) -> fmt::Result {
        let mut remaining = &self.buffer[..core::mem::take(&mut self.length)];
        while !remaining.is_empty() && !self.failed {
            // SAFETY: `remaining` is a slice of `remaining.len()` readable bytes.
            let written =
                unsafe { libc::write(self.descriptor, remaining.as_ptr().cast(), remaining.len()) };
            match usize::try_from(written) {
                Ok(written) => remaining = &remaining[written..],
                Err(_) => self.failed = errno::get() != libc::EINTR,
            }
        }
        if self.failed { Err(fmt::Error) } else { Ok(()) }
    }
}

impl Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.length == self.buffer.len() {
                self.flush()?;
            }
            self.buffer[self.length] = byte;
            self.length += 1;
        }
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ignored_error = self.flush();
    }
}

/// Prints `message` on stderr, prefixed with `tinymemmgr: `.
pub fn print_warning(message: fmt::Arguments<'_>) {
    let _ignored_error = writeln!(Output::new(libc::STDERR_FILENO), "tinymemmgr: {message}");
}

/// Prints `message` as [`print_warning`] does, and aborts.
#[cold]
pub fn abort_with_message(message: fmt::Arguments<'_>) -> ! {
    print_warning(message);
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}
