//! Multithreaded workloads. The metric is the elapsed time divided by all threads' operations.

use crate::block::{Block, List, Slot};
use crate::heap::Malloc;
use crate::input::Size;
use crate::patterns::{Frame, allocate_blocks, churn, free_all};
use crate::random::Random;
use crate::{Input, Report};
use std::ffi::c_void;
use std::io::{self, PipeReader, Read};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::sync_channel;
use std::sync::{Barrier, Mutex};
use std::{iter, mem, ptr, thread};

/// Runs `work` on each state in a new thread, and adds up the checksums.
pub fn run_on_threads<S: Send>(
    states: &mut [S],
    random: &mut Random,
    work: impl Fn(&mut S, &mut Random) -> usize + Sync,
) -> usize {
    thread::scope(|scope| {
        let spawn = |state| {
            let (work, mut stream) = (&work, random.fork());
            scope.spawn(move || work(state, &mut stream))
        };
        let threads: Vec<_> = states.iter_mut().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("the thread finishes")).sum()
    })
}

/// Generations of four threads. Each inherits 2,000 blocks, replaces 10,000 times and ends.
pub fn run_short_threads(input: Input) -> Report {
    const THREAD_COUNT: usize = 4;
    let (mut random, sizes) = input.create_generators();
    let (blocks, operation_count) = (input.scaled(2000), input.scaled(10_000));
    let mut block_sets =
        [(); THREAD_COUNT].map(|()| allocate_blocks::<Malloc>(blocks, &sizes, &mut random));
    Report::time_after_warmup(250, THREAD_COUNT * operation_count, |generations| {
        let run_thread =
            |blocks: &mut Vec<_>, random: &mut _| churn(blocks, operation_count, &sizes, random);
        (0..generations).map(|_| run_on_threads(&mut block_sets, &mut random, run_thread)).sum()
    })
}

/// Each of 64 threads runs jobs of 16 frames of 2,000 blocks, and yields between jobs.
pub fn run_oversubscribed(input: Input) -> Report {
    const FRAMES_PER_JOB: usize = 16;
    let (mut random, sizes) = input.create_generators();
    let (threads, blocks, jobs) = (64, input.scaled(2000), 12);
    let mut frames: Vec<_> =
        (0..threads).map(|_| Frame::<Malloc>::new(blocks, &mut random)).collect();
    let all_started = Barrier::new(threads);
    Report::time(threads * jobs * FRAMES_PER_JOB * blocks, || {
        run_on_threads(&mut frames, &mut random, |frame, random| {
            all_started.wait();
            let job = |_| {
                thread::yield_now();
                frame.play(FRAMES_PER_JOB, &sizes, random)
            };
            (0..jobs).map(job).sum()
        })
    })
}

/// One thread allocates adjacent blocks of each size for two others, which then churn privately.
/// An allocator that lets them keep reusing those blocks makes them share cache lines.
pub fn run_false_sharing(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let (blocks, operation_count) = (input.scaled(256), input.scaled(10_000_000));
    let mut block_sets = [(); 2].map(|()| Vec::with_capacity(blocks.max(256)));
    for _ in 0..blocks {
        let size = sizes.sample(random.next_bits());
        for owned_blocks in &mut block_sets {
            owned_blocks.push(Block::<Malloc>::new(size));
        }
    }
    Report::time(block_sets.len() * operation_count, || {
        run_on_threads(&mut block_sets, &mut random, |owned_blocks, random| {
            churn(owned_blocks, operation_count, &sizes, random)
        })
    })
}

/// Runs `generations` of `threads`. Each allocates `blocks`, owns at most `max_owned_count` at a
/// time, swaps one in four through a shared slot, and frees those that it owns before it exits.
pub fn run_block_exchange(
    input: Input,
    generations: usize,
    threads: usize,
    blocks: usize,
    max_owned_count: usize,
) -> Report {
    let (mut random, sizes) = input.create_generators();
    let (blocks, max_owned_count) = (input.scaled(blocks), input.scaled(max_owned_count));
    let shared_slots = allocate_blocks::<Malloc>(input.scaled(1000), &sizes, &mut random);
    let shared_slots: Vec<_> = shared_slots.into_iter().map(Slot::new).collect();
    let mut block_sets: Vec<_> =
        (0..threads).map(|_| Vec::with_capacity(max_owned_count)).collect();
    let run_thread = |owned_blocks: &mut Vec<Block<Malloc>>, random: &mut Random| {
        let mut checksum = 0;
        for step in 0..blocks {
            let bits = random.next_bits();
            if owned_blocks.len() < max_owned_count {
                owned_blocks.push(Block::new(sizes.sample(bits)));
            } else {
                checksum +=
                    owned_blocks[bits.to_index(max_owned_count)].replace(sizes.sample(bits));
            }
            if step % 4 == 0 {
                let swap_index = random.next_bits().to_index(owned_blocks.len());
                shared_slots[random.next_bits().to_index(shared_slots.len())]
                    .swap(&mut owned_blocks[swap_index]);
            }
        }
        checksum + free_all(owned_blocks)
    };
    let report = Report::time(generations * threads * blocks, || {
        (0..generations).map(|_| run_on_threads(&mut block_sets, &mut random, run_thread)).sum()
    });
    let remaining_bytes: usize =
        shared_slots.into_iter().map(|slot| slot.into_block().free()).sum();
    Report { checksum: report.checksum + remaining_bytes, ..report }
}

/// Two threads allocate lists of 4,096 blocks of 64 bytes, and two others free them.
pub fn run_producers(input: Input) -> Report {
    const BATCH_SIZE: usize = 4096;
    let (batches, size) = (input.scaled(1000), Size::from_bytes(64));
    let (sender, receiver) = sync_channel(64);
    let receiver = Mutex::new(receiver);
    let receive = || receiver.lock().expect("no thread panics").recv().expect("the queue is open");
    let work = |is_producer: &mut bool, _: &mut Random| {
        let batch = |_| match is_producer {
            true => sender
                .send(List::<Malloc>::build(iter::repeat_n(size, BATCH_SIZE)))
                .map_or(1, |()| 0),
            false => List::free(receive()),
        };
        (0..batches).map(batch).sum()
    };
    Report::time(2 * batches * BATCH_SIZE, || {
        run_on_threads(&mut [true, false, true, false], &mut Random::new(input.seed), work)
    })
}

/// Each thread uses four blocks of four sizes, waits for all the others and ends. The metric is for
/// one thread. Rust's own threads take four mappings each, too many for Linux at 20,000.
pub fn run_thread_creation(input: Input, threads: usize) -> Report {
    static PARKED_COUNT: AtomicUsize = AtomicUsize::new(0);
    /// Waits on a pipe, since the kernel's time for a futex grows with its waiters.
    extern "C" fn run_thread(pipe_reader: *mut c_void) -> *mut c_void {
        for bytes in [24, 72, 200, 640] {
            let blocks = [(); 4].map(|()| Block::<Malloc>::new(Size::from_bytes(bytes)));
            blocks.into_iter().for_each(|block| _ = block.free());
        }
        PARKED_COUNT.fetch_add(1, Relaxed);
        // SAFETY: the reader lasts until this thread has been joined.
        let mut pipe_reader = unsafe { &*pipe_reader.cast::<PipeReader>() };
        assert_eq!(pipe_reader.read(&mut [0]).ok(), Some(0), "expected end of file on the pipe");
        ptr::null_mut()
    }
    let mut handles = vec![0; input.scaled(threads)];
    let (reader, writer) = io::pipe().expect("a pipe opens");
    // SAFETY: the attributes are set up before use, and each thread is joined once.
    Report::time(handles.len(), || unsafe {
        let (mut attributes, pipe_reader) = (mem::zeroed(), (&raw const reader).cast_mut().cast());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 256 << 10);
        for handle in &mut handles {
            assert_eq!(
                libc::pthread_create(handle, &attributes, run_thread, pipe_reader),
                0,
                "pthread_create failed"
            );
        }
        while PARKED_COUNT.load(Relaxed) < handles.len() {
            thread::yield_now();
        }
        drop(writer);
        handles.iter().filter(|&&handle| libc::pthread_join(handle, ptr::null_mut()) == 0).count()
    })
}

/// Background load for other workloads: occupies one core with random writes to 16 MiB, until
/// standard input is closed.
pub fn run_until_end_of_input(input: Input) -> Report {
    let (mut random, mut words) = (Random::new(input.seed), vec![0_u64; 2 << 20]);
    let reader = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    while !reader.is_finished() {
        let index = random.next_bits().to_index(words.len());
        *std::hint::black_box(&mut words[index]) += 1;
    }
    Report::default()
}
