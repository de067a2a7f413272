//! The six main patterns, and the building blocks that other workloads share.

use crate::block::{Block, List};
use crate::heap::Heap;
use crate::input::Sizes;
use crate::metadata::prefetch;
use crate::random::Random;
use crate::report::MIB;
use crate::{Input, Report};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::thread;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Pattern {
    /// Eight temporaries at a time
    TightLoop,
    /// 30,000 blocks a frame, freed in random order
    Frame,
    /// Random replacement among 4,096 blocks
    SmallHeap,
    /// Random replacement in 256 MiB
    LargeHeap,
    /// Building, walking and freeing lists on a fragmented heap
    Linked,
    /// One thread allocates and another frees
    ProducerConsumer,
}

impl Pattern {
    pub fn run<H: Heap>(self, input: Input) -> Report {
        match self {
            Self::TightLoop => run_tight_loop::<H>(input),
            Self::Frame => run_frame::<H>(input),
            Self::SmallHeap => run_small_heap::<H>(input),
            Self::LargeHeap => run_large_heap::<H>(input),
            Self::Linked => run_linked::<H>(input),
            Self::ProducerConsumer => run_producer_consumer::<H>(input),
        }
    }
}

/// Allocates eight temporaries and frees them in reverse, as a scope does.
#[inline(never)]
pub fn run_tight_loop<H: Heap>(input: Input) -> Report {
    const BLOCK_COUNT: usize = 8;
    let (_, sizes) = input.create_generators();
    Report::time_after_warmup(input.scaled(2_500_000), BLOCK_COUNT, |rounds| {
        let mut checksum = 0;
        for round in 0..rounds {
            let mut blocks = [const { None }; BLOCK_COUNT];
            for (index, block) in blocks.iter_mut().enumerate() {
                *block = Some(Block::<H>::new(
                    sizes.get_wrapping(round * BLOCK_COUNT % Sizes::COUNT + index),
                ));
            }
            for block in blocks.iter_mut().rev() {
                checksum += block.take().map_or(0, Block::free);
            }
        }
        checksum
    })
}

fn run_frame<H: Heap>(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let blocks = input.scaled(30_000);
    let mut frame = Frame::<H>::new(blocks, &mut random);
    Report::time_after_warmup(250, blocks, |frames| frame.play(frames, &sizes, &mut random))
}

fn run_small_heap<H: Heap>(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let mut blocks = allocate_blocks::<H>(input.scaled(4096), &sizes, &mut random);
    Report::time_after_warmup(input.scaled(12_000_000), 1, |count| {
        churn(&mut blocks, count, &sizes, &mut random)
    })
}

fn run_large_heap<H: Heap>(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let count = sizes.count_blocks_in(input.scaled(256 * MIB));
    let mut blocks = allocate_blocks::<H>(count, &sizes, &mut random);
    churn_with_prefetch(&mut blocks, count, &sizes, &mut random);
    let operation_count = input.scaled(1_500_000);
    Report::time(operation_count, || {
        churn_with_prefetch(&mut blocks, operation_count, &sizes, &mut random)
    })
}

/// One operation is one node: allocated, visited `WALK_COUNT` times and freed.
fn run_linked<H: Heap>(input: Input) -> Report {
    const LIST_COUNT: usize = 4;
    const WALK_COUNT: usize = 4;
    let (mut random, sizes) = input.create_generators();
    let _live_blocks = build_fragmented_heap::<H>(input.scaled(96 * MIB), &sizes, &mut random);
    let nodes = input.scaled(100_000);
    Report::time(LIST_COUNT * nodes, || {
        let mut checksum = 0;
        for _ in 0..LIST_COUNT {
            let list = List::<H>::build((0..nodes).map(|_| sizes.sample(random.next_bits())));
            checksum += (0..WALK_COUNT).map(|_| list.walk()).sum::<usize>();
            checksum += list.free();
        }
        checksum
    })
}

/// Blocks cross in batches, so the queue costs each block one store and one load.
fn run_producer_consumer<H: Heap>(input: Input) -> Report {
    const BATCH_SIZE: usize = 512;
    const BATCHES_IN_FLIGHT: usize = 8;
    let (mut random, sizes) = input.create_generators();
    let (to_consumer, full) = sync_channel::<Vec<Block<H>>>(BATCHES_IN_FLIGHT);
    let (to_producer, empty) = sync_channel(BATCHES_IN_FLIGHT);
    for _ in 0..BATCHES_IN_FLIGHT {
        to_producer.send(Vec::with_capacity(BATCH_SIZE)).expect("the receiver is in scope");
    }
    let consumer = thread::spawn(move || {
        let mut checksum = 0;
        while let Some(mut batch) = receive_spinning(&full) {
            checksum += free_all(&mut batch);
            to_producer.send(batch).expect("the producer waits for this thread");
        }
        checksum
    });
    let report = Report::time_after_warmup(input.scaled(8000), BATCH_SIZE, |batches| {
        for _ in 0..batches {
            let mut batch = receive_spinning(&empty).expect("the consumer is running");
            append_blocks(&mut batch, BATCH_SIZE, &sizes, &mut random);
            to_consumer.send(batch).expect("the consumer is running");
        }
        0
    });
    drop(to_consumer);
    Report { checksum: consumer.join().expect("the consumer finishes"), ..report }
}

/// Polls `queue`, because a blocked thread's wake-up latency equals a whole batch's time.
fn receive_spinning<T>(queue: &Receiver<T>) -> Option<T> {
    loop {
        match queue.try_recv() {
            Ok(item) => return Some(item),
            Err(TryRecvError::Empty) => thread::yield_now(),
            Err(TryRecvError::Disconnected) => return None,
        }
    }
}

/// Blocks that are allocated together and freed in a random order.
pub struct Frame<H> {
    blocks: Vec<Option<Block<H>>>,
    free_order: Vec<u32>,
}

impl<H: Heap> Frame<H> {
    pub fn new(blocks: usize, random: &mut Random) -> Self {
        Self {
            blocks: (0..blocks).map(|_| None).collect(),
            free_order: random.generate_permutation(blocks),
        }
    }

    #[inline(never)]
    pub fn play(&mut self, frames: usize, sizes: &Sizes, random: &mut Random) -> usize {
        let (blocks, mut stream, mut checksum) = (&mut self.blocks[..], random.fork(), 0);
        for _ in 0..frames {
            for block in blocks.iter_mut() {
                *block = Some(Block::new(sizes.sample(stream.next_bits())));
            }
            for &index in &self.free_order {
                checksum += blocks[index as usize].take().map_or(0, Block::free);
            }
        }
        checksum
    }
}

#[inline(never)]
pub fn append_blocks<H: Heap>(
    blocks: &mut Vec<Block<H>>,
    count: usize,
    sizes: &Sizes,
    random: &mut Random,
) {
    let mut stream = random.fork();
    blocks.extend((0..count).map(move |_| Block::new(sizes.sample(stream.next_bits()))));
}

pub fn allocate_blocks<H: Heap>(count: usize, sizes: &Sizes, random: &mut Random) -> Vec<Block<H>> {
    let mut blocks = Vec::with_capacity(count);
    append_blocks(&mut blocks, count, sizes, random);
    blocks
}

/// Returns the sum of the sizes.
pub fn free_all<H: Heap>(blocks: &mut Vec<Block<H>>) -> usize {
    blocks.drain(..).map(Block::free).sum()
}

/// Replaces a random block with one of a random size, `count` times.
#[inline(never)]
pub fn churn<H: Heap>(
    blocks: &mut [Block<H>],
    count: usize,
    sizes: &Sizes,
    random: &mut Random,
) -> usize {
    replace_at_random(blocks, count, sizes, random.fork(), |_| {})
}

/// As [`churn`], for a table of handles too large for the cache. It is fetched ahead, so that
/// the misses which remain are those on the blocks and in the allocator.
#[inline(never)]
fn churn_with_prefetch<H: Heap>(
    blocks: &mut [Block<H>],
    count: usize,
    sizes: &Sizes,
    random: &mut Random,
) -> usize {
    let stream = random.fork();
    let mut lookahead = stream.clone();
    for _ in 0..16 {
        lookahead.next_bits();
    }
    replace_at_random(blocks, count, sizes, stream, move |blocks| {
        prefetch(&blocks[lookahead.next_bits().to_index(blocks.len())]);
    })
}

#[inline(always)]
fn replace_at_random<H: Heap>(
    blocks: &mut [Block<H>],
    count: usize,
    sizes: &Sizes,
    mut stream: Random,
    mut before_each: impl FnMut(&[Block<H>]),
) -> usize {
    let mut checksum = 0;
    for _ in 0..count {
        before_each(blocks);
        let bits = stream.next_bits();
        checksum += blocks[bits.to_index(blocks.len())].replace(sizes.sample(bits));
    }
    checksum
}

/// Grows a heap to `bytes`, replaces as many blocks as it has, and frees a random half of them.
/// Returns the other half.
fn build_fragmented_heap<H: Heap>(
    bytes: usize,
    sizes: &Sizes,
    random: &mut Random,
) -> Vec<Block<H>> {
    let count = sizes.count_blocks_in(bytes);
    let mut blocks = allocate_blocks(count, sizes, random);
    churn_with_prefetch(&mut blocks, count, sizes, random);
    random.shuffle(&mut blocks);
    for block in blocks.drain(count / 2..) {
        block.free();
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{Aligned, Malloc};
    use crate::input::Mix;
    use clap::ValueEnum;

    #[test]
    fn the_work_depends_on_the_seed_and_not_on_the_heap() {
        let input = Input { seed: 1, scale: 0.001, mix: Mix::HeldOut };
        for pattern in Pattern::value_variants() {
            let checksum = pattern.run::<Malloc>(input).checksum;
            assert_eq!(checksum, pattern.run::<Aligned>(input).checksum);
            assert_ne!(checksum, pattern.run::<Malloc>(Input { seed: 2, ..input }).checksum);
        }
    }
}
