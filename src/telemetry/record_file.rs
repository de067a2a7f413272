//! Creates a process's file in the record directory. Every failure is silent: the program must run
//! as it would without a record. A `fork` may call this on a small stack, so large buffers are
//! static.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;

use spin::mutex::SpinMutex;
use tinymemmgr_protocol::record::{EXTENSION, FILTERS, Record, file_numbers};
use tinymemmgr_runtime::errno;

use crate::path_buffer::PathBuffer;

/// Returns the descriptor of a new file that holds `parts`. Writing them allocates the disk space,
/// whose lack would otherwise cause a `SIGBUS` later.
pub fn create(directory: &PathBuffer, record: &Record, parts: &[&[u8]]) -> Option<c_int> {
    let size: u64 = parts.iter().map(|part| part.len() as u64).sum();
    if (cfg!(target_os = "linux") && has_extra_seccomp_filter(directory))
        || size > get_file_size_limit()
    {
        return None;
    }
    let flags = libc::O_RDWR | libc::O_CREAT | libc::O_EXCL;
    // SAFETY: the path is a C string.
    let unlink = |path: &CStr| unsafe { libc::unlink(path.as_ptr()) };
    let try_create = |number| (number, open(directory, number, flags));
    let mut attempts = file_numbers(record.pid.load(Relaxed)).map(try_create);
    let (number, file) = attempts.find(|(_, file)| *file != Err(libc::EEXIST)).or_else(|| {
        let number = find_file_to_evict(directory, record)?;
        with_path(directory, append_file_name(number), unlink);
        Some(try_create(number))
    })?;
    let file = file.ok()?;
    // SAFETY: `file` is open, and each pointer and length are a slice's.
    unsafe {
        let write = |part: &&[u8]| libc::write(file, part.as_ptr().cast(), part.len());
        if parts.iter().all(|part| part.is_empty() || write(part) == part.len() as isize) {
            return Some(file);
        }
        libc::close(file);
    }
    // A partial file would read as a process that never allocated.
    with_path(directory, append_file_name(number), unlink);
    None
}

/// Whether this process has a seccomp filter that the command lacks, which might kill it for
/// creating a file. A plain `tinymemmgr run` writes the `Seccomp` lines of its own status into the
/// directory. The check uses only system calls that the loader has just made.
fn has_extra_seccomp_filter(directory: &PathBuffer) -> bool {
    // SAFETY: the path is a C string.
    let is_writable = |path: &CStr| unsafe { libc::access(path.as_ptr(), libc::W_OK) == 0 };
    // A sandbox that hides the directory hides those lines too.
    if !directory.as_c_str().is_some_and(is_writable) {
        return true;
    }
    let mut lines = [0; 64];
    let file = with_path(directory, |path| path.push(FILTERS.as_bytes()), Reader::open).flatten();
    let lines = file.map(|file| file.read(&mut lines)).unwrap_or_default();
    !lines.is_empty() && !Reader::open(c"/proc/self/status").is_some_and(|it| it.contains(lines))
}

/// A write beyond this many bytes ends the process with `SIGXFSZ`.
fn get_file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes only to `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    limit.rlim_cur
}

/// The file to replace when the directory is full. Its process has ended. The first choice is a small
/// process whose program has another record, and the second is the one with the lowest peak.
fn find_file_to_evict(directory: &PathBuffer, own_record: &Record) -> Option<u64> {
    static LAST_TWO: SpinMutex<[Record; 2]> = SpinMutex::new([Record::EMPTY, Record::EMPTY]);
    let (mut smallest, mut last_two) = (None, LAST_TWO.try_lock()?);
    let [mut other, mut previous] = last_two.each_mut();
    for number in file_numbers(own_record.pid.load(Relaxed)) {
        let Some(()) = read(directory, number, other) else { continue };
        let pid = other.pid.load(Relaxed);
        if pid == own_record.pid.load(Relaxed) || has_ended(pid) {
            let is_repeat =
                [own_record, previous].iter().any(|it| it.program().eq(other.program()));
            if is_repeat && !other.is_large() {
                return Some(number);
            }
            let candidate = (other.peak_resident_bytes.load(Relaxed), number);
            smallest = Some(smallest.unwrap_or(candidate).min(candidate));
        }
        (other, previous) = (previous, other);
    }
    smallest.map(|(_, number)| number)
}

fn has_ended(pid: u64) -> bool {
    // SAFETY: signal 0 is never sent.
    unsafe { libc::kill(pid as libc::pid_t, 0) != 0 && errno::get() == libc::ESRCH }
}

/// Reads the fields that every version's records have.
fn read(directory: &PathBuffer, number: u64, record: &mut Record) -> Option<()> {
    let file = with_path(directory, append_file_name(number), Reader::open)??;
    let length = file.read(record.as_bytes_mut()).len();
    (length >= Record::size_for(record.magic.load(Relaxed))?).then_some(())
}

/// A file that is open for reading.
struct Reader(c_int);

impl Reader {
    fn open(path: &CStr) -> Option<Self> {
        let flags = libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        let file = unsafe { libc::open(path.as_ptr(), flags) };
        (file >= 0).then(|| Self(file))
    }

    /// The next bytes, or none at the end or after an error.
    fn read<'a>(&self, buffer: &'a mut [u8]) -> &'a [u8] {
        // SAFETY: the pointer and length are the slice's.
        let length = unsafe { libc::read(self.0, buffer.as_mut_ptr().cast(), buffer.len()) };
        buffer.get(..length as usize).unwrap_or_default()
    }

    /// Whether some line of the file, with those after it, starts with `lines`.
    fn contains(&self, lines: &[u8]) -> bool {
        let (mut buffer, mut rest) = ([0; 512], Some(lines));
        while let bytes @ [_, ..] = self.read(&mut buffer) {
            for &byte in bytes {
                rest = match rest.and_then(|rest| rest.strip_prefix(&[byte])) {
                    Some([]) => return true,
                    None if byte == b'\n' => Some(lines),
                    rest => rest,
                };
            }
        }
        false
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // SAFETY: the reader owns the descriptor.
        unsafe { libc::close(self.0) };
    }
}

/// The error is an `errno`.
fn open(directory: &PathBuffer, number: u64, flags: c_int) -> Result<c_int, c_int> {
    // SAFETY: the path is a C string.
    let open = |path: &CStr| unsafe { libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o600) };
    let file = with_path(directory, append_file_name(number), open).ok_or(libc::ENAMETOOLONG)?;
    if file < 0 { Err(errno::get()) } else { Ok(file) }
}

fn append_file_name(number: u64) -> impl FnOnce(&mut PathBuffer) -> &mut PathBuffer {
    move |path| path.push_number(number).push(b".").push(EXTENSION.as_bytes())
}

fn with_path<R>(
    directory: &PathBuffer,
    append_name: impl FnOnce(&mut PathBuffer) -> &mut PathBuffer,
    callback: impl FnOnce(&CStr) -> R,
) -> Option<R> {
    static PATH: SpinMutex<PathBuffer> = SpinMutex::new(PathBuffer::EMPTY);
    let mut path = PATH.try_lock()?;
    append_name(path.clear().push(directory.as_c_str()?.to_bytes()).push(b"/"))
        .as_c_str()
        .map(callback)
}
