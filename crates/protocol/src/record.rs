//! The metrics that a process keeps in a mapped file, so that they outlive a crash or a kill.
//!
//! With `TINYMEMMGR_RECORD=DIR`, each program that loads the library creates one file
//! `DIR/N.record`, with `N` among its [`file_numbers`]. If all of those are taken, it replaces
//! the file of a process that has ended. An `exec` starts a new file with the same `pid`. A child of
//! `fork` has a file of its own only while calls are counted or sampled.

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// The first word of a finished record. It changes whenever the layout does.
pub const MAGIC: u64 = u64::from_le_bytes(*b"tmmrec02");
/// Version 0.1.0's magic. Its records end before [`Record::started_as`].
pub const MAGIC_V1: u64 = u64::from_le_bytes(*b"tmmrec01");
/// The initial [`Record::exit_state`].
pub const EXIT_PENDING: u64 = u64::from_le_bytes(*b"running\x7f");
pub const EXTENSION: &str = "record";
/// The file in a record directory that holds the command's own seccomp status lines.
pub const FILTERS: &str = "seccomp";
/// Bounds the directory of a program that starts children without end.
const MAX_FILES: u64 = 1024;
pub const MAX_CLASSES: usize = 128;
/// Shells and the tools that scripts call stay below this peak, and games go above it.
const LARGE_BYTES: u64 = 4 << 20;

/// The numbers that a process's files may have, in the order in which it tries them.
pub fn file_numbers(pid: u64) -> impl Iterator<Item = u64> {
    (0..32).map(move |attempt| (pid % MAX_FILES + attempt * 33) % MAX_FILES)
}

/// Whether `path` is in a system directory for commands, where no game is installed.
pub fn is_system_tool(path: &[u8]) -> bool {
    let path = path.strip_prefix(b"/usr").unwrap_or(path);
    path.starts_with(b"/bin/") || path.starts_with(b"/sbin/")
}

/// Whether a process uses the pool, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The pool is ready. Only [`Record::served_blocks`] shows that calls reach it.
    Ready = 1,
    SwitchedOff = 2,
    /// The system refused the address range or a thread key.
    Refused = 3,
    /// The program calls another allocator directly, and may give it any block.
    OwnAllocator = 4,
    /// One of Apple's heap debugging tools is in use, and would not see pool blocks.
    HeapDebugger = 5,
}

impl State {
    /// Returns why the pool is off, if it is. The text needs no escaping in JSON.
    pub fn get_off_reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Ready => return None,
            Self::SwitchedOff => "the pool was switched off",
            Self::Refused => "the system refused the pool its address range or thread key",
            Self::OwnAllocator => "the program calls an allocator of its own directly",
            Self::HeapDebugger => {
                "a heap debugging tool is in use (Instruments, leaks, Guard Malloc or a variable \
                 such as MallocStackLogging), and would not see pool blocks"
            }
        })
    }
}

/// All zeros is a valid record, and so is any other bit pattern.
#[repr(C)]
pub struct Record {
    /// [`MAGIC`], once the fields up to `program` are written.
    pub magic: AtomicU64,
    pub pid: AtomicU64,
    /// Nanoseconds since 1970.
    pub started_at: AtomicU64,
    /// A [`State`].
    pub state: AtomicU64,
    /// 1 if every call is counted.
    pub counts_calls: AtomicU64,
    /// The executable's path, padded with zeros.
    pub program: [AtomicU8; 1024],

    /// Blocks that the pool has handed to threads. Non-zero from the first pooled allocation on.
    /// It and the next three are exact at exit, and while calls are counted. Otherwise they are
    /// written whenever the peak rises.
    pub served_blocks: AtomicU64,
    /// The pool's pages that are in memory, its own tables included.
    pub resident_bytes: AtomicU64,
    pub peak_resident_bytes: AtomicU64,
    /// Returned to the system so far.
    pub released_bytes: AtomicU64,

    // The rest stays zero unless calls are counted.
    pub forwarded_allocations: AtomicU64,
    /// Frees of blocks that are not the pool's.
    pub foreign_frees: AtomicU64,
    /// [`EXIT_PENDING`] until the process's exit handler has run, whether or not calls are counted.
    /// Earlier versions stored 0 or a byte count here.
    pub exit_state: AtomicU64,
    /// In pooled blocks that the program holds, each rounded up to its class.
    pub live_bytes: AtomicU64,
    pub peak_bytes: AtomicU64,
    /// By class index, which is not in order of size.
    pub classes: [ClassRecord; MAX_CLASSES],

    // These two hold whether or not calls are counted.
    /// 1 if `TINYMEMMGR_ONLY` is in force.
    pub pools_only_some: AtomicU64,
    /// The set of its [names](crate::modules::Names) that have matched a module so far.
    pub matched_names: AtomicU64,

    /// The path by which the program was started, which may be a link's or a script's.
    pub started_as: ShortPath,
    /// The program that replaced this one, in the same process.
    pub successor: Exec,
    /// The last programs that its children started, apart from system tools that kept the library.
    pub children: [Exec; 8],
    pub children_started: AtomicU64,
}

/// An `exec` of a program, which creates its own record if it loads the library.
#[repr(C)]
pub struct Exec {
    /// 0 if the entry is unused.
    pub pid: AtomicU64,
    /// Nanoseconds since 1970.
    pub at: AtomicU64,
    /// 1 if the library was still on the loader's list.
    pub keeps_library: AtomicU64,
    /// As it was given to `exec`.
    pub program: ShortPath,
}

/// Padded with zeros. A longer path loses its beginning.
#[repr(C)]
pub struct ShortPath([AtomicU8; 256]);

impl ShortPath {
    pub fn set(&self, path: &[u8]) {
        let path = &path[path.len().saturating_sub(self.0.len())..];
        let padded = path.iter().chain(core::iter::repeat(&0));
        self.0.iter().zip(padded).for_each(|(slot, &byte)| slot.store(byte, Relaxed));
    }

    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        self.0.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0)
    }
}

#[repr(C)]
pub struct ClassRecord {
    /// Read only from version 0.1.0's profiles, whose size classes differ.
    pub v1_block_size: AtomicU64,
    pub pooled_allocations: AtomicU64,
    pub live_bytes: AtomicU64,
    pub peak_bytes: AtomicU64,
}

impl Record {
    #[expect(clippy::declare_interior_mutable_const, reason = "a template for new records")]
    // SAFETY: every field is an integer.
    pub const EMPTY: Self = unsafe { core::mem::zeroed() };

    /// The record at the start of a file and what follows it, unless it is unfinished or from a
    /// later version. The fields that an earlier version lacks are zero.
    pub fn from_bytes(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let size = Self::size_for(u64::from_ne_bytes(*bytes.first_chunk()?))?;
        let ((known, rest), mut record) = (bytes.split_at_checked(size)?, Self::EMPTY);
        record.as_bytes_mut()[..size].copy_from_slice(known);
        Some((record, rest))
    }

    /// The size of the records that start with this word, if this version knows them.
    pub fn size_for(magic: u64) -> Option<usize> {
        match magic {
            MAGIC => Some(size_of::<Self>()),
            MAGIC_V1 => Some(core::mem::offset_of!(Self, started_as)),
            _ => None,
        }
    }

    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: a record has no padding, and any bit pattern is one.
        unsafe { core::slice::from_raw_parts_mut((&raw mut *self).cast(), size_of::<Self>()) }
    }

    pub fn state(&self) -> Option<State> {
        let code = self.state.load(Relaxed);
        [State::Ready, State::SwitchedOff, State::Refused, State::OwnAllocator, State::HeapDebugger]
            .into_iter()
            .find(|&s| s as u64 == code)
    }

    pub fn program(&self) -> impl Iterator<Item = u8> {
        self.program.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0)
    }

    /// Whether the pool's peak has reached [`LARGE_BYTES`].
    pub fn is_large(&self) -> bool {
        self.peak_resident_bytes.load(Relaxed) >= LARGE_BYTES
    }

    /// Whether the process is running, or has ended without calling `exit`.
    pub fn is_exit_pending(&self) -> bool {
        self.exit_state.load(Relaxed) == EXIT_PENDING
    }

    pub fn pooled_allocations(&self) -> u64 {
        self.classes.iter().map(|class| class.pooled_allocations.load(Relaxed)).sum()
    }
}
