//! This process's [`Record`]: in a mapped file if a directory was named, and in memory otherwise.

use core::ffi::{c_int, c_void};
use core::ptr::null_mut;
use core::slice::from_raw_parts;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spin::Once;
use tinymemmgr_protocol::profile::{self, Profile};
use tinymemmgr_protocol::record::{EXIT_PENDING, MAGIC, Record, State};
use tinymemmgr_protocol::settings::Settings;
use tinymemmgr_runtime::{POOL, errno};

use crate::os::process;
use crate::path_buffer::PathBuffer;
use crate::telemetry::record_file;

static IN_MEMORY: Record = Record::EMPTY;
/// Null, or a finished record (Release, then Acquire).
static IN_FILE: AtomicPtr<Record> = AtomicPtr::new(null_mut());
/// Null, or the profile that follows it in the file (Release, then Acquire).
static PROFILE: AtomicPtr<Profile> = AtomicPtr::new(null_mut());
static DIRECTORY: Once<PathBuffer> = Once::new();
/// As [`IN_FILE`], but a child of `fork` keeps its parent's until it has one of its own.
static NEAREST_FILE: AtomicPtr<Record> = AtomicPtr::new(null_mut());

#[inline(always)]
fn get_mapped<T>(pointer: &AtomicPtr<T>) -> Option<&'static T> {
    // SAFETY: each of the pointers above is null, or into a mapping that is never unmapped.
    unsafe { pointer.load(Acquire).as_ref() }
}

/// The record in a file that this process or an ancestor of the same program has made.
pub fn nearest_file() -> Option<&'static Record> {
    get_mapped(&NEAREST_FILE)
}

pub fn current() -> &'static Record {
    get_mapped(&IN_FILE).unwrap_or(&IN_MEMORY)
}

pub fn set_state(state: State) {
    current().state.store(state as u64, Relaxed);
}

pub fn profile() -> Option<&'static Profile> {
    get_mapped(&PROFILE)
}

/// Only start-up calls this.
pub fn open(directory: &[u8], settings: &Settings<'_>) {
    DIRECTORY.call_once(|| PathBuffer::absolute(directory));
    IN_MEMORY.counts_calls.store(settings.counts_calls().into(), Relaxed);
    process::with_program_path(|path| {
        let buffer = &IN_MEMORY.program[..IN_MEMORY.program.len() - 1];
        buffer.iter().zip(path).for_each(|(slot, &byte)| slot.store(byte, Relaxed));
    });
    process::with_starting_path(|path| IN_MEMORY.started_as.set(path));
    let template =
        if settings.profile { map_memory(size_of::<Profile>(), None).ok() } else { None };
    // SAFETY: `template` is a zeroed mapping of a profile's size, and is not used after `munmap`.
    unsafe {
        let profile = template.and_then(|template| template.cast::<Profile>().as_ref());
        profile.inspect(|profile| profile.magic.store(profile::MAGIC, Relaxed));
        move_to_new_file(profile);
        template.inspect(|&template| _ = libc::munmap(template, size_of::<Profile>()));
    }
}

/// Detaches the child of a `fork` from its parent's file. A sandbox may forbid opening files here,
/// so only a process whose calls are counted or sampled gets a new one.
pub fn reopen_after_fork() {
    let parent = IN_FILE.swap(null_mut(), Acquire);
    if !parent.is_null() {
        let profile = profile();
        PROFILE.store(null_mut(), Relaxed);
        // SAFETY: both are records, and the child has one thread. Concurrent updates by the parent
        // only make the copied counters inexact.
        unsafe { core::ptr::from_ref(&IN_MEMORY).cast_mut().copy_from_nonoverlapping(parent, 1) };
        if IN_MEMORY.counts_calls.load(Relaxed) != 0 || profile.is_some() {
            let _ = errno::preserve(|| move_to_new_file(profile));
        }
    }
}

/// Keeps the file's peak current, since a killed process runs no exit handler. Only an allocation
/// that has missed the thread's cache calls this.
#[inline(always)]
pub fn record_peak() {
    if let Some(record) = get_mapped(&IN_FILE) {
        update_if_new_peak(record);
    }
}

#[inline(never)]
fn update_if_new_peak(record: &Record) {
    if POOL.peak_resident_bytes() as u64 > record.peak_resident_bytes.load(Relaxed) {
        update();
    }
}

/// Copies the pool's metrics into the record.
#[cold]
pub fn update() {
    current().served_blocks.store(POOL.usage().served_blocks, Relaxed);
    update_footprint();
}

pub fn mark_exited() {
    current().exit_state.store(0, Relaxed);
}

pub fn update_footprint() {
    let record = current();
    for (metric, value) in [
        (&record.resident_bytes, POOL.resident_bytes() as u64),
        (&record.peak_resident_bytes, POOL.peak_resident_bytes() as u64),
        (&record.released_bytes, POOL.released_bytes(None)),
    ] {
        if metric.load(Relaxed) != value {
            metric.store(value, Relaxed);
        }
    }
}

/// Nanoseconds since 1970.
pub fn get_unix_time_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME, &raw mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Writes the record and any profile to a new file, and maps that. On a failure it stays in memory.
fn move_to_new_file(profile: Option<&Profile>) -> Option<()> {
    // SAFETY: `getpid` has no preconditions.
    IN_MEMORY.pid.store(unsafe { libc::getpid() } as u64, Relaxed);
    IN_MEMORY.started_at.store(get_unix_time_ns(), Relaxed);
    IN_MEMORY.magic.store(MAGIC, Relaxed);
    IN_MEMORY.exit_state.store(EXIT_PENDING, Relaxed);
    IN_MEMORY.children.iter().for_each(|child| child.pid.store(0, Relaxed));
    IN_MEMORY.successor.pid.store(0, Relaxed);

    // SAFETY: the bytes are a record's and a profile's, and only the kernel reads them.
    let parts = unsafe {
        let record = from_raw_parts(core::ptr::from_ref(&IN_MEMORY).cast(), size_of::<Record>());
        let bytes =
            |it: &Profile| from_raw_parts(core::ptr::from_ref(it).cast(), size_of::<Profile>());
        [record, profile.map_or(&[][..], bytes)]
    };
    let file = record_file::create(DIRECTORY.get()?, &IN_MEMORY, &parts)?;
    let mapped = map_memory(parts[0].len() + parts[1].len(), Some(file));
    // SAFETY: `file` is open, and is not used again.
    unsafe { libc::close(file) };
    let record = mapped.ok()?.cast::<Record>();
    IN_FILE.store(record, Release);
    NEAREST_FILE.store(record, Release);
    if profile.is_some() {
        PROFILE.store(record.wrapping_add(1).cast(), Release);
    }
    Some(())
}

/// Maps the start of a file, or zeros. The error is an `errno`.
pub fn map_memory(size: usize, file: Option<c_int>) -> Result<*mut c_void, c_int> {
    let flags = if file.is_some() { libc::MAP_SHARED } else { libc::MAP_PRIVATE | libc::MAP_ANON };
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: without `MAP_FIXED`, the call replaces no mapping.
    let mapped = unsafe { libc::mmap(null_mut(), size, protection, flags, file.unwrap_or(-1), 0) };
    if mapped == libc::MAP_FAILED { Err(errno::get()) } else { Ok(mapped) }
}
