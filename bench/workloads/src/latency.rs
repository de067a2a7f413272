//! Worst-case latency of single calls and of frames.
//!
//! A pause is measured in the thread's own CPU time, and a wait by its voluntary context switches.
//! Unlike wall time, neither depends on the machine's load.

use crate::block::Block;
use crate::gauge::MemoryGauge;
use crate::heap::{Heap, Malloc};
use crate::input::{Size, Sizes};
use crate::levels::{FRAMES_PER_SECOND, FramePacer, Game};
use crate::patterns::{Frame, append_blocks, free_all};
use crate::random::Random;
use crate::report::{MIB, to_mib, to_ms};
use crate::{Input, Report, os};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// A level of 512 MiB, of which one block in 100 (held out: 37) survives its unload.
struct LargeLevel {
    blocks: Vec<Block<Malloc>>,
    block_count: usize,
    input: Input,
}

impl LargeLevel {
    fn new(input: Input, sizes: &Sizes) -> Self {
        let block_count = sizes.count_blocks_in(input.scaled(512 * MIB));
        Self { blocks: Vec::with_capacity(block_count), block_count, input }
    }

    /// Held out, the blocks are then shuffled, so that they are not freed in allocation order.
    fn load(&mut self, sizes: &Sizes, random: &mut Random) {
        append_blocks(&mut self.blocks, self.block_count, sizes, random);
        if self.input.is_held_out() {
            random.shuffle(&mut self.blocks);
        }
    }

    /// Returns the bytes that stay live.
    fn unload(&mut self) -> usize {
        let (survivor_interval, mut live_bytes) = (self.input.select(100, 37), 0);
        for (index, block) in self.blocks.drain(..).enumerate() {
            if index.is_multiple_of(survivor_interval) {
                live_bytes += block.size();
            } else {
                block.free();
            }
        }
        live_bytes
    }
}

/// An audio thread allocates and frees 512 bytes every 5 ms (held out: 2,000 every 3 ms), while
/// the main thread loads and unloads a [`LargeLevel`] and then sleeps for 4 s. The first callback,
/// which creates the thread's cache, is not measured.
pub fn run_audio(input: Input) -> Report {
    const SLOW_CALLBACK: Duration = Duration::from_micros(250);
    let (mut random, sizes) = input.create_generators();
    let (mut level, is_done) = (LargeLevel::new(input, &sizes), AtomicBool::new(false));
    let (buffer_bytes, period_ms) = input.select((512, 5), (2000, 3));
    let run_callback = || Block::<Malloc>::new(Size::from_bytes(buffer_bytes)).free();
    thread::scope(|scope| {
        let audio_thread = scope.spawn(|| {
            let (mut worst_time, mut slow_count) = (Duration::ZERO, 0);
            run_callback();
            while !is_done.load(Relaxed) {
                thread::sleep(Duration::from_millis(period_ms));
                let (_, time) = measure_thread_time(run_callback);
                worst_time = worst_time.max(time);
                slow_count += u32::from(time > SLOW_CALLBACK);
            }
            [("worst_call_ms", to_ms(worst_time)), ("slow_calls", slow_count.into())]
        });
        level.load(&sizes, &mut random);
        let live_bytes = level.unload();
        thread::sleep(Duration::from_secs(4));
        is_done.store(true, Relaxed);
        Report::new(live_bytes, &audio_thread.join().expect("the audio thread does not panic"))
    })
}

/// Unloads a [`LargeLevel`], sleeps for 1.5 s (held out: 4 s), then plays frames of 500 blocks.
/// Waste is read after 3 s of play, and again after a further 3 s per 512 MiB.
pub fn run_after_unload(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let mut level = LargeLevel::new(input, &sizes);
    let mut frame = Frame::<Malloc>::new(input.select(500, 800), &mut random);
    let gauge = MemoryGauge::start();
    level.load(&sizes, &mut random);
    let (live_bytes, unload_time) = measure_thread_time(|| level.unload());
    thread::sleep(Duration::from_millis(input.select(1500, 4000)));

    let (mut worst_time, mut checksum) = (Duration::ZERO, live_bytes);
    let [early_waste, late_waste] = [3, input.scaled(3)].map(|seconds| {
        let mut pacer = FramePacer::start();
        for _ in 0..seconds * FRAMES_PER_SECOND {
            let (freed_bytes, time) = measure_thread_time(|| frame.play(1, &sizes, &mut random));
            checksum += freed_bytes;
            worst_time = worst_time.max(time);
            pacer.wait_frames(1);
        }
        gauge.get_resident_mib() - to_mib(live_bytes)
    });
    let metrics = [
        ("worst_frame_ms", to_ms(worst_time)),
        ("unload_ms", to_ms(unload_time)),
        ("early_waste_mib", early_waste),
        ("waste_mib", late_waste),
    ];
    Report::new(checksum, &metrics)
}

/// Each of 180 frames grows the heap by 5,000 blocks. Meanwhile a loader thread at the lowest
/// priority allocates and frees up to 2 million blocks, and one spinning thread per core starves it.
pub fn run_loader(input: Input) -> Report {
    const FRAME_COUNT: usize = 180;
    const LOADER_BATCH_SIZE: usize = 1000;
    let (mut random, sizes) = input.create_generators();
    let (level_block_count, blocks_per_frame) = (input.scaled(2_000_000), input.scaled(5000));
    let mut level = Vec::with_capacity(level_block_count + LOADER_BATCH_SIZE);
    let mut blocks = Vec::with_capacity(FRAME_COUNT * blocks_per_frame);
    let (is_done, mut loader_random) = (AtomicBool::new(false), random.fork());
    thread::scope(|scope| {
        scope.spawn(|| {
            os::lower_thread_priority();
            while !is_done.load(Relaxed) {
                append_blocks::<Malloc>(&mut level, LOADER_BATCH_SIZE, &sizes, &mut loader_random);
                if level.len() >= level_block_count {
                    free_all(&mut level);
                }
            }
        });
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        // Thread start-up maps stacks, and so would block the first frame.
        thread::sleep(Duration::from_millis(200));
        let (mut worst_time, mut worst_wall_time) = (Duration::ZERO, Duration::ZERO);
        let (mut pacer, mut sleeping_count) = (FramePacer::start(), 0);
        for _ in 0..FRAME_COUNT {
            let (switch_count, start) = (os::count_voluntary_switches(), Instant::now());
            let ((), time) = measure_thread_time(|| {
                append_blocks::<Malloc>(&mut blocks, blocks_per_frame, &sizes, &mut random);
            });
            worst_time = worst_time.max(time);
            worst_wall_time = worst_wall_time.max(start.elapsed());
            sleeping_count += u32::from(os::count_voluntary_switches() != switch_count);
            pacer.wait_frames(1);
        }
        is_done.store(true, Relaxed);
        let mut metrics =
            vec![("worst_frame_ms", to_ms(worst_time)), ("worst_wall_ms", to_ms(worst_wall_time))];
        metrics.extend(
            os::count_voluntary_switches().map(|_| ("sleeping_frames", sleeping_count.into())),
        );
        Report::new(blocks.iter().map(Block::size).sum(), &metrics)
    })
}

/// Frees one buffer of 8 MiB, which raises glibc's mmap threshold. Then fills 512 textures of 1 MiB
/// and one that stays live, frees the 512, allocates 200,000 blocks of 128 bytes, and loads the
/// textures again. Times every call from the first texture's `free` on.
pub fn run_after_textures(input: Input) -> Report {
    let (texture_bytes, texture_count, small_bytes) =
        input.select((MIB, 512, 128), (2700 << 10, 150, 72));
    let (texture_count, small_count) = (input.scaled(texture_count), input.scaled(200_000));
    let load_texture = |_| Block::<Timed>::new_filled(Size::from_bytes(texture_bytes));
    let mut textures = Vec::with_capacity(texture_count);
    let mut small_blocks = Vec::with_capacity(small_count);
    CALL_NANOSECONDS.set(Vec::with_capacity(3 * texture_count + small_count));

    Block::<Malloc>::new_filled(Size::from_bytes(8 * MIB)).free();
    textures.extend((0..texture_count).map(load_texture));
    let _resident_texture = load_texture(0);
    CALL_NANOSECONDS.with_borrow_mut(Vec::clear);
    let checksum = free_all(&mut textures);
    small_blocks
        .extend((0..small_count).map(|_| Block::<Timed>::new(Size::from_bytes(small_bytes))));
    textures.extend((0..texture_count).map(load_texture));
    let worst_ns = CALL_NANOSECONDS.take().into_iter().max().unwrap_or(0);
    Report::new(checksum, &[("worst_call_ms", f64::from(worst_ns) / 1e6)])
}

/// Times every call while two levels of 48 MiB load and unload, and through 75 frames of light
/// play. The times include one read of the clock.
pub fn run_pauses(input: Input) -> Report {
    const LEVEL_BYTES: usize = 48 * MIB;
    let mut game = Game::<Timed>::new(input, LEVEL_BYTES, 2);
    CALL_NANOSECONDS.set(Vec::with_capacity(input.scaled(LEVEL_BYTES) / 8 + 100_000));
    for level in 0..2 {
        game.load(level, 1);
        game.unload();
    }
    let mut pacer = FramePacer::start();
    for _ in 0..75 {
        game.play_light_frame();
        pacer.wait_frames(1);
    }
    let mut times = CALL_NANOSECONDS.take();
    times.sort_unstable();
    let get_us = |rank: usize| f64::from(times[times.len() - 1 - rank]) / 1000.0;
    let metrics = [("p9999_us", get_us(times.len() / 10_000)), ("worst_us", get_us(0))];
    Report::new(game.checksum, &metrics)
}

/// Returns the result of `work`, and the CPU time that the calling thread spent on it.
fn measure_thread_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = os::get_thread_cpu_time();
    let result = hint::black_box(work());
    (result, os::get_thread_cpu_time() - start)
}

thread_local! {
    static CALL_NANOSECONDS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

/// [`Malloc`], with each call's duration appended to [`CALL_NANOSECONDS`].
struct Timed;

impl Timed {
    fn record_call<T>(call: impl FnOnce() -> T) -> T {
        let (result, time) = measure_thread_time(call);
        let nanoseconds = time.as_nanos().try_into().unwrap_or(u32::MAX);
        CALL_NANOSECONDS.with_borrow_mut(|times| times.push(nanoseconds));
        result
    }
}

// SAFETY: both calls forward to `Malloc`, which meets the contract.
unsafe impl Heap for Timed {
    fn allocate(size: usize) -> *mut u8 {
        Self::record_call(|| Malloc::allocate(size))
    }

    unsafe fn free(block: *mut u8, size: usize) {
        // SAFETY: `block` came from `Self::allocate(size)`, which is `Malloc::allocate`.
        Self::record_call(|| unsafe { Malloc::free(block, size) });
    }
}
