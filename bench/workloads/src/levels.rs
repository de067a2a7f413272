//! A game that loads and unloads levels, each with its own mix of sizes.

use crate::Input;
use crate::block::Block;
use crate::heap::Heap;
use crate::input::{BAND_COUNT, Sizes};
use crate::patterns::{Frame, append_blocks};
use crate::random::Random;
use std::thread;
use std::time::{Duration, Instant};

/// Multipliers of the mix's band weights, per level. The last level has the unmodified mix.
const LEVEL_BAND_WEIGHTS: [[usize; BAND_COUNT]; 5] =
    [[8, 2, 1, 1, 1], [1, 1, 1, 8, 2], [1, 8, 1, 1, 1], [1, 1, 4, 1, 12], [1; BAND_COUNT]];
pub const LEVEL_KIND_COUNT: usize = LEVEL_BAND_WEIGHTS.len();
const BLOCKS_PER_SURVIVOR: usize = 500;
const BLOCKS_IN_LIGHT_FRAME: usize = 500;
pub const FRAMES_PER_SECOND: usize = 60;
const FRAME_TIME: Duration = Duration::from_nanos(1_000_000_000 / FRAMES_PER_SECOND as u64);

pub struct Game<H> {
    random: Random,
    sizes: [Sizes; LEVEL_KIND_COUNT],
    level_bytes: usize,
    level: Vec<Block<H>>,
    /// Once this is full, each new survivor evicts a random one.
    survivors: Vec<Block<H>>,
    light_frame: Frame<H>,
    pub live_bytes: usize,
    pub checksum: usize,
}

impl<H: Heap> Game<H> {
    /// Reserves capacity for the survivors of `survivor_level_count` levels. Allocates no block.
    pub fn new(input: Input, level_bytes: usize, survivor_level_count: usize) -> Self {
        let mut random = Random::new(input.seed);
        let sizes =
            LEVEL_BAND_WEIGHTS.map(|band_weights| Sizes::new(input.mix, band_weights, &mut random));
        let level_bytes = input.scaled(level_bytes);
        let max_block_count =
            sizes.iter().map(|sizes| sizes.count_blocks_in(level_bytes)).fold(0, usize::max);
        let survivors = max_block_count.div_ceil(BLOCKS_PER_SURVIVOR) * survivor_level_count;
        Self {
            light_frame: Frame::new(BLOCKS_IN_LIGHT_FRAME, &mut random),
            level: Vec::with_capacity(max_block_count),
            survivors: Vec::with_capacity(survivors),
            random,
            sizes,
            level_bytes,
            live_bytes: 0,
            checksum: 0,
        }
    }

    /// Loads one of `part_count` equal parts of the level with index `level`.
    pub fn load(&mut self, level: usize, part_count: usize) {
        let (sizes, loaded_count) = (&self.sizes[level % LEVEL_KIND_COUNT], self.level.len());
        append_blocks(
            &mut self.level,
            sizes.count_blocks_in(self.level_bytes) / part_count,
            sizes,
            &mut self.random,
        );
        self.live_bytes += self.level[loaded_count..].iter().map(Block::size).sum::<usize>();
    }

    /// Frees the level in random order, except for one block in [`BLOCKS_PER_SURVIVOR`].
    pub fn unload(&mut self) {
        self.random.shuffle(&mut self.level);
        let mut freed = 0;
        for (index, block) in self.level.drain(..).enumerate() {
            if !index.is_multiple_of(BLOCKS_PER_SURVIVOR) {
                freed += block.free();
            } else if self.survivors.len() < self.survivors.capacity() {
                self.survivors.push(block);
            } else {
                let evicted_index = self.random.next_bits().to_index(self.survivors.len());
                freed += std::mem::replace(&mut self.survivors[evicted_index], block).free();
            }
        }
        self.live_bytes -= freed;
        self.checksum += freed;
    }

    pub fn play_light_frame(&mut self) {
        self.checksum +=
            self.light_frame.play(1, &self.sizes[LEVEL_KIND_COUNT - 1], &mut self.random);
    }
}

/// Paces frames at 60 Hz, so that every allocator's purge timers see the same elapsed time.
pub struct FramePacer {
    deadline: Instant,
}

impl FramePacer {
    pub fn start() -> Self {
        Self { deadline: Instant::now() }
    }

    /// Advances the deadline by `frame_count` frames, and sleeps until it.
    pub fn wait_frames(&mut self, frame_count: u32) {
        self.deadline += FRAME_TIME * frame_count;
        thread::sleep(self.deadline.saturating_duration_since(Instant::now()));
    }
}
