//! Memory usage workloads. Waste is resident bytes minus live bytes.

use crate::block::Block;
use crate::gauge::MemoryGauge;
use crate::heap::Malloc;
use crate::input::Size;
use crate::levels::{FRAMES_PER_SECOND, FramePacer, Game, LEVEL_KIND_COUNT};
use crate::patterns::{Frame, append_blocks, churn, free_all};
use crate::random::Random;
use crate::report::{MIB, to_mib};
use crate::threads::run_on_threads;
use crate::{Input, Report, os};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

/// Allocates 256 MiB and frees nothing. The metric is the excess over the requests, each rounded
/// up to 16 bytes.
pub fn run_dense(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let count = sizes.count_blocks_in(input.scaled(256 * MIB));
    let mut blocks = Vec::<Block<Malloc>>::with_capacity(count);
    let gauge = MemoryGauge::start();
    append_blocks(&mut blocks, count, &sizes, &mut random);
    let rounded = blocks.iter().map(|block| block.size().next_multiple_of(16)).sum();
    let excess_mib = gauge.get_resident_mib() - to_mib(rounded);
    Report::new(rounded, &[("excess_percent", 100.0 * excess_mib / to_mib(rounded))])
}

/// What the game does for the twelve seconds after its last unload.
#[derive(Clone, Copy, PartialEq)]
pub enum IdleActivity {
    LightPlay,
    Sleep,
}

/// Five levels of 80 MiB, a quarter of a second each. Waste is read three seconds after the last,
/// and again after twelve, when every peer's purge delay has expired.
pub fn run_levels(input: Input, idle_activity: IdleActivity) -> Report {
    const PART_COUNT: usize = 4;
    let mut game = Game::<Malloc>::new(input, 80 * MIB, LEVEL_KIND_COUNT);
    let (mut gauge, mut pacer) = (MemoryGauge::start(), FramePacer::start());
    gauge.record_sample(0);
    for level in 0..LEVEL_KIND_COUNT {
        for _ in 0..PART_COUNT {
            game.load(level, PART_COUNT);
            pacer.wait_frames(2);
            gauge.record_sample(game.live_bytes);
        }
        game.unload();
        pacer.wait_frames(7);
        gauge.record_sample(game.live_bytes);
    }
    let mut pacer = FramePacer::start();
    let [early, late] = [3, 9].map(|seconds| {
        for frame in 1..=FRAMES_PER_SECOND * seconds {
            if idle_activity == IdleActivity::LightPlay {
                game.play_light_frame();
            }
            pacer.wait_frames(1);
            if frame.is_multiple_of(15) {
                gauge.record_sample(game.live_bytes);
            }
        }
        gauge.get_resident_mib() - to_mib(game.live_bytes)
    });
    let metrics = [
        ("early_waste_mib", early),
        ("waste_mib", late),
        ("firm_waste_mib", late - to_mib(os::get_reclaimable_bytes())),
        ("peak_mib", gauge.get_peak_mib()),
    ];
    let report = Report::new(game.checksum, &metrics);
    Report { timeline: gauge.timeline, ..report }
}

/// Each of 64 threads runs `bursts` frames of 10,000 blocks, keeps 20 blocks and waits. Memory is read after
/// a second, and includes the threads' stacks.
pub fn run_parked(input: Input, bursts: usize) -> Report {
    const THREAD_COUNT: usize = 64;
    const RETAINED_COUNT: usize = 20;
    let (mut random, sizes) = input.create_generators();
    let mut frames: Vec<_> = (0..THREAD_COUNT)
        .map(|_| Frame::<Malloc>::new(input.scaled(10_000), &mut random))
        .collect();
    let (started, parked) = (Barrier::new(THREAD_COUNT), Barrier::new(THREAD_COUNT + 1));
    let gauge = MemoryGauge::start();
    let (live_bytes, resident_mib) = thread::scope(|scope| {
        let observer = scope.spawn(|| {
            parked.wait();
            thread::sleep(Duration::from_secs(1));
            let resident_mib = gauge.get_resident_mib();
            parked.wait();
            resident_mib
        });
        let live_bytes = run_on_threads(&mut frames, &mut random, |frame, random| {
            let mut retained = [(); RETAINED_COUNT]
                .map(|()| Block::<Malloc>::new(sizes.sample(random.next_bits())));
            started.wait();
            for _ in 0..bursts {
                frame.play(1, &sizes, random);
                churn(&mut retained, RETAINED_COUNT, &sizes, random);
                thread::yield_now();
            }
            parked.wait();
            parked.wait();
            retained.into_iter().map(Block::free).sum()
        });
        (live_bytes, observer.join().expect("the observer finishes"))
    });
    Report::new(live_bytes, &[("waste_mib", resident_mib - to_mib(live_bytes))])
}

/// 1,000 levels of 3 MiB, among a number of survivors that is steady well before the 100th.
/// Compares the mean of the last ten loaded levels with that of the ten up to the 100th.
pub fn run_soak(input: Input) -> Report {
    const WINDOW_LEVEL_COUNT: usize = 2 * LEVEL_KIND_COUNT;
    let mut game = Game::<Malloc>::new(input, 3 * MIB, 20);
    let gauge = MemoryGauge::start();
    let mut run_levels = |levels: std::ops::Range<usize>| {
        let mut sum = 0.0;
        for level in levels.clone() {
            game.load(level, 1);
            if level + WINDOW_LEVEL_COUNT >= levels.end {
                sum += gauge.get_resident_mib();
            }
            game.unload();
        }
        sum / WINDOW_LEVEL_COUNT as f64
    };
    let (early, late) = (run_levels(0..100), run_levels(100..1000));
    let growth = 100.0 * (late - early) / early.max(f64::EPSILON);
    Report::new(game.checksum, &[("growth_percent", growth), ("resident_mib", late)])
}

/// Allocates 60 MiB, frees it (held out: in reverse) and sleeps for 3 s without a call. The blocks
/// are too large for glibc's fastbins, which would keep it from trimming its heap.
pub fn run_sleeper(input: Input) -> Report {
    let block_bytes = input.select(256, 1500);
    let block_count = input.scaled(60 * MIB).div_ceil(block_bytes);
    let mut blocks = Vec::<Block<Malloc>>::with_capacity(block_count);
    let gauge = MemoryGauge::start();
    blocks.extend((0..block_count).map(|_| Block::new(Size::from_bytes(block_bytes))));
    if input.is_held_out() {
        blocks.reverse();
    }
    let checksum = free_all(&mut blocks);
    thread::sleep(Duration::from_secs(3));
    let waste_mib = gauge.get_resident_mib();
    let firm_waste_mib = waste_mib - to_mib(os::get_reclaimable_bytes());
    Report::new(checksum, &[("firm_waste_mib", firm_waste_mib), ("waste_mib", waste_mib)])
}

/// As a geometry library's arrays grow with its mesh: each of 120 frames replaces 16 buffers with
/// new ones, whose maximum size rises from 32 to 256 KiB (held out: falls). At most 4 MiB is live.
pub fn run_few_blocks(input: Input) -> Report {
    const FRAME_COUNT: usize = 120;
    const SIZE_RANGE: std::ops::Range<usize> = 32 << 10..256 << 10;
    let (mut random, _) = input.create_generators();
    let buffer_count = input.scaled(16);
    let mut buffers = Vec::<Block<Malloc>>::with_capacity(buffer_count.max(256));
    let (mut gauge, mut pacer, mut checksum) = (MemoryGauge::start(), FramePacer::start(), 0);
    for frame_index in 0..FRAME_COUNT {
        let step = input.select(frame_index + 1, FRAME_COUNT - frame_index);
        let max_extra_bytes = SIZE_RANGE.len() * step / FRAME_COUNT;
        for _ in 0..buffer_count {
            if buffers.len() == buffer_count {
                checksum += buffers.swap_remove(random.next_bits().to_index(buffer_count)).free();
            }
            let bytes = SIZE_RANGE.start + random.next_bits().to_index(max_extra_bytes);
            buffers.push(Block::new_filled(Size::from_bytes(bytes)));
        }
        gauge.record_sample(buffers.iter().map(Block::size).sum());
        pacer.wait_frames(1);
    }
    Report::new(checksum, &[("peak_mib", gauge.get_peak_mib())])
}

/// Each of 100 threads serves 200 requests, 15 ms apart. A request fills and frees four buffers of
/// up to 32 KiB (held out: seven of up to 20 KiB). The peak includes the threads' stacks.
pub fn run_idle_threads(input: Input) -> Report {
    let (mut random, _) = input.create_generators();
    let (buffer_count, max_bytes) = input.select((4, 32 << 10), (7, 20 << 10));
    let serve_requests = |_: &mut (), random: &mut Random| {
        let serve_request = |_| {
            thread::sleep(Duration::from_millis(15));
            let mut buffers = [const { None }; 7];
            for buffer in &mut buffers[..buffer_count] {
                let size = Size::from_bytes(random.next_bits().to_index(max_bytes));
                *buffer = Some(Block::<Malloc>::new_filled(size));
            }
            buffers.into_iter().flatten().map(Block::free).sum::<usize>()
        };
        (0..200).map(serve_request).sum()
    };
    let (mut states, mut gauge) = (vec![(); input.scaled(100)], MemoryGauge::start());
    thread::scope(|scope| {
        let server = scope.spawn(|| run_on_threads(&mut states, &mut random, serve_requests));
        while !server.is_finished() {
            gauge.record_sample(0);
            thread::sleep(Duration::from_millis(50));
        }
        let checksum = server.join().expect("the server does not panic");
        Report::new(checksum, &[("peak_mib", gauge.get_peak_mib())])
    })
}

/// Allocates 48 MiB at 6 MiB/s (held out: 8), and frees nothing. `base_page_percent` is the share
/// of the heap that is not on huge pages.
pub fn run_slow_load(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let blocks_per_frame = sizes.count_blocks_in(input.select(6, 8) * MIB / FRAMES_PER_SECOND);
    let frame_count = sizes.count_blocks_in(input.scaled(48 * MIB)).div_ceil(blocks_per_frame);
    let mut blocks = Vec::<Block<Malloc>>::with_capacity(frame_count * blocks_per_frame);
    let (gauge, initial_huge_bytes) = (MemoryGauge::start(), os::get_huge_page_bytes());
    let mut pacer = FramePacer::start();
    for _ in 0..frame_count {
        append_blocks(&mut blocks, blocks_per_frame, &sizes, &mut random);
        pacer.wait_frames(1);
    }
    let live_bytes = blocks.iter().map(Block::size).sum();
    let resident_mib = gauge.get_resident_mib();
    let huge_mib = to_mib(os::get_huge_page_bytes()) - to_mib(initial_huge_bytes);
    let metrics = [
        ("base_page_percent", 100.0 * (1.0 - huge_mib / resident_mib.max(f64::EPSILON))),
        ("waste_mib", resident_mib - to_mib(live_bytes)),
    ];
    Report::new(live_bytes, &metrics)
}
