//! Decodes arbitrary bytes as a configuration and a list of steps, and runs them on the model.

use tinymemmgr_pool::{Advice, Class, Config};

use super::fake_os::{Call, FakeOs, OS_CONFIGS};
use super::{CallPath, LiveBlock, Model};

const THREAD_COUNT: usize = 4;
const MAX_LIVE_BLOCKS: usize = 20_000;
const MAX_LIVE_BYTES: usize = 64 << 20;
const MAX_BYTES_PER_STEP: usize = 3 << 20;
/// Exceeds the number of requests that the arena's backoff fails after an OS failure.
const MAX_RETRIES: usize = 5000;

pub struct Script<'a> {
    pub config: Config,
    /// Whether steps may inject OS failures.
    pub injects_failures: bool,
    /// The sizes that most requests use, so that slabs fill up.
    common_sizes: [usize; 4],
    steps: &'a [[u8; 4]],
}

#[derive(Debug)]
enum Step {
    Allocate {
        path: CallPath,
        size: usize,
        alignment: usize,
        count: usize,
    },
    /// Frees up to `count` live blocks, starting `first / 255` of the way through the list, and keeps
    /// every `keep_every`th unless that is 0.
    Free {
        path: CallPath,
        first: usize,
        count: usize,
        keep_every: usize,
    },
    /// Allocates and frees `count` blocks, `frames` times.
    Churn {
        path: CallPath,
        size: usize,
        count: usize,
        frames: usize,
    },
    Shuffle {
        seed: u64,
    },
    AdvanceClock {
        ms: u64,
    },
    EmptyCache(usize),
    UnregisterThread(usize),
    ReplaceThread(usize),
    RunFrames {
        path: CallPath,
        ms: u64,
    },
    ReleaseAll,
    /// Resizes the newest large block in place, if it can.
    Resize {
        path: CallPath,
        size: usize,
    },
    Shrink {
        includes_dirty: bool,
    },
    /// Sets the watch flag on the unit of the `index`th newest live block.
    Watch {
        index: usize,
    },
    InjectFailures {
        after: usize,
        count: usize,
    },
    Audit,
}

impl<'a> Script<'a> {
    pub const HEADER_BYTES: usize = 8;

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, steps) = bytes.split_first_chunk::<{ Script::HEADER_BYTES }>()?;
        let [system, _, delay, flags, sizes @ ..] = *header;
        let (has_flag, system) = (|bit: u8| flags >> bit & 1 == 1, choose(system, OS_CONFIGS));
        Some(Self {
            config: Config {
                release_delay_ms: choose(delay, [None, None, None, Some(0), Some(100), Some(2000)]),
                poison: has_flag(0) && has_flag(1),
                ..system
            },
            injects_failures: has_flag(2) && has_flag(3),
            common_sizes: sizes.map(decode_size),
            steps: steps.as_chunks().0,
        })
    }

    /// Returns the OS calls that the pool made.
    pub fn run(&self) -> Vec<Call> {
        self.run_failing(0..0)
    }

    /// As `run`, but the OS calls at the indices in `failing` fail.
    pub fn run_failing(&self, failing: std::ops::Range<usize>) -> Vec<Call> {
        let os = FakeOs::new(self.config);
        os.inject_failures(failing);
        let (mut model, mut live_blocks) = (Model::new(&os), Vec::new());
        if !model.is_open {
            return os.get_calls();
        }
        for step in self.steps.iter().map(|&bytes| self.decode_step(bytes)) {
            // A step that raises the peak may release pages of any age.
            let may_make_way =
                matches!(step, Step::Allocate { .. } | Step::Churn { .. } | Step::Resize { .. })
                    && self.config.release_delay_ms.is_none();
            let ignores_age = may_make_way || matches!(step, Step::ReleaseAll);
            step.run(&mut model, &mut live_blocks);
            let min_age_ms =
                if ignores_age { 0 } else { self.config.release_delay_ms.unwrap_or(1000) };
            let is_old_enough =
                os.take_min_discard_age_ms().is_none_or(|ms| ms >= min_age_ms.into());
            assert!(is_old_enough, "a freed block was discarded before the release delay");
        }
        model.drain_and_check();
        live_blocks.into_iter().for_each(|block| model.free(CallPath::Cache(0), block));
        model.drain_and_check();
        model.pool.shrink(true);
        let calls = model.os.get_calls();

        model.os.inject_failures(0..0);
        let block = (0..MAX_RETRIES).find_map(|_| model.allocate(CallPath::NoCache, 16, 16));
        assert!(block.is_some(), "allocation still fails after the OS recovered");
        model.audit();
        calls
    }

    fn decode_step(&self, [kind, caller_byte, size_byte, count_byte]: [u8; 4]) -> Step {
        let thread = usize::from(caller_byte) % THREAD_COUNT;
        let path = match caller_byte >> 4 {
            0 | 1 => CallPath::NoCache,
            2 => CallPath::Signal,
            _ => CallPath::Cache(thread),
        };
        // Roughly log-uniform, from 1 to about 8,000.
        let count = (usize::from(count_byte & 15) + 16) << (usize::from(count_byte >> 4) % 13) >> 4;
        let size = if (80..96).contains(&kind) {
            decode_size(size_byte)
        } else {
            choose(size_byte, self.common_sizes)
        };
        let size = size.max(1);
        // From 256 KiB to 3 MiB. Only Linux has large blocks, and not with poisoning.
        let large_size = Class::MAX_SIZE + 1 + usize::from(size_byte) * 11_000;
        let has_large = self.config.advice == Advice::Lazy && !self.config.poison;
        match kind {
            68..80 if has_large => {
                let alignment = if kind % 4 == 0 { 1 << (15 + caller_byte % 7) } else { 16 };
                let size = if kind == 68 { size } else { large_size };
                Step::Allocate {
                    path,
                    size,
                    alignment,
                    count: count.min(MAX_BYTES_PER_STEP / size.max(alignment)),
                }
            }
            0..96 => {
                let alignment = if kind % 8 == 0 { 1 << (caller_byte % 15) } else { 16 };
                let count = count.min(MAX_BYTES_PER_STEP / size.max(alignment));
                Step::Allocate { path, size, alignment, count }
            }
            96..184 => {
                let keep_every = choose(kind, [0, 0, 2, 9, 70, 500]);
                Step::Free { path, first: usize::from(size_byte), count, keep_every }
            }
            184..188 => Step::Shuffle { seed: size_byte.into() },
            188..204 => Step::AdvanceClock { ms: count as u64 },
            204..208 => Step::EmptyCache(thread),
            208..212 => Step::UnregisterThread(thread),
            212..214 => Step::ReplaceThread(thread),
            214..226 => Step::RunFrames { path, ms: count as u64 },
            226..228 | 244..248 => Step::Resize { path, size: large_size },
            228..232 => Step::ReleaseAll,
            232..236 => Step::Shrink { includes_dirty: kind != 232 },
            236..240 if self.injects_failures => {
                Step::InjectFailures { after: usize::from(size_byte % 8), count }
            }
            240 => {
                let count = count.min(MAX_BYTES_PER_STEP / size).min(2000);
                Step::Churn { path, size, count, frames: 9 }
            }
            241..244 => Step::Watch { index: count },
            _ => Step::Audit,
        }
    }
}

impl Step {
    fn run(self, model: &mut Model, live_blocks: &mut Vec<LiveBlock>) {
        match self {
            Self::Allocate { path, size, alignment, count } => {
                let remaining_bytes = MAX_LIVE_BYTES.saturating_sub(model.live_bytes());
                let count = count
                    .min(MAX_LIVE_BLOCKS - live_blocks.len())
                    .min(remaining_bytes / size.max(alignment));
                live_blocks
                    .extend((0..count).filter_map(|_| model.allocate(path, size, alignment)));
            }
            Self::Free { path, first, count, keep_every } => {
                let first = live_blocks.len().saturating_sub(count) * first / 255;
                let mut index = 0;
                let is_freed = |_: &mut LiveBlock| {
                    index += 1;
                    keep_every == 0 || index % keep_every != 0
                };
                let range = first..live_blocks.len().min(first + count);
                live_blocks.extract_if(range, is_freed).for_each(|block| model.free(path, block));
            }
            Self::Churn { path, size, count, frames } => {
                let mut frame = Vec::new();
                for _ in 0..frames {
                    frame.extend((0..count).filter_map(|_| model.allocate(path, size, 16)));
                    frame.drain(..).for_each(|block| model.free(path, block));
                }
            }
            Self::Shuffle { seed } => fastrand::Rng::with_seed(seed).shuffle(live_blocks),
            Self::AdvanceClock { ms } => model.os.advance_clock(ms),
            Self::EmptyCache(thread) => model.empty_cache(thread),
            Self::UnregisterThread(thread) => model.unregister_thread(thread),
            Self::ReplaceThread(thread) => model.replace_thread(thread),
            Self::RunFrames { path, ms } => model.run_frames(path, ms, 3),
            Self::Resize { path, size } => {
                let is_large =
                    |live: &&mut LiveBlock| model.pool.get_large_block(live.address()).is_some();
                live_blocks
                    .iter_mut()
                    .rfind(is_large)
                    .into_iter()
                    .for_each(|live| _ = model.resize(path, live, size));
            }
            Self::ReleaseAll => _ = model.pool.release_all(),
            Self::Shrink { includes_dirty } => _ = model.pool.shrink(includes_dirty),
            Self::InjectFailures { after, count } => model.os.inject_failures(after..after + count),
            Self::Watch { index } => {
                let arena = model.pool.arena();
                for live in live_blocks.iter().rev().skip(index).take(1) {
                    arena.set_watched(live.address() + live.size - 1, true);
                    // SAFETY: the block is live.
                    let slab_offset = unsafe { arena.slab_offset_for_free(live.address()) };
                    assert!(
                        arena.is_watched(live.address())
                            && slab_offset.unwrap().block_class().is_none()
                    );
                }
            }
            Self::Audit => _ = model.audit(),
        }
    }
}

fn choose<T: Copy, const N: usize>(byte: u8, choices: [T; N]) -> T {
    choices[usize::from(byte) % N]
}

/// Maps `byte` to a roughly log-uniform size in `5..=Class::MAX_SIZE`.
fn decode_size(byte: u8) -> usize {
    let (steps, halvings) = (usize::from(byte % 16), byte / 16);
    let max_size = Class::MAX_SIZE >> halvings;
    max_size - steps * max_size / 32
}
