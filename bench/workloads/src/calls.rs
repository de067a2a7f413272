//! Single-threaded timings beyond the six patterns.

use crate::heap::{Heap, Malloc};
use crate::levels::FramePacer;
use crate::patterns::{allocate_blocks, append_blocks, free_all, run_tight_loop};
use crate::report::{MIB, to_ms};
use crate::{Input, Report, os};
use std::cell::Cell;
use std::hint::black_box;
use std::time::Duration;
use std::{ptr, slice};

/// Runs the tight loop on two empty functions, which gives the harness's overhead per pair.
pub fn run_empty_calls(input: Input) -> Report {
    type Calls = (extern "C" fn(usize) -> *mut u8, extern "C" fn(*mut u8));
    static CALLS: Calls = (allocate_nothing, free_nothing);
    static mut SCRATCH: [usize; 1 << 13] = [0; 1 << 13];

    extern "C" fn allocate_nothing(_size: usize) -> *mut u8 {
        (&raw mut SCRATCH).cast()
    }
    extern "C" fn free_nothing(_block: *mut u8) {}

    /// Loads each function's address, as a call into a shared library does.
    struct Empty;
    // SAFETY: the blocks overlap, which the tight loop tolerates: it runs on one thread and only
    // adds up what it reads. The scratch space is as large as any size.
    unsafe impl Heap for Empty {
        #[inline(always)]
        fn allocate(size: usize) -> *mut u8 {
            // SAFETY: `CALLS` is an initialized, immutable static.
            unsafe { ptr::read_volatile(&CALLS.0)(size) }
        }

        #[inline(always)]
        unsafe fn free(block: *mut u8, _size: usize) {
            // SAFETY: `CALLS` is an initialized, immutable static.
            unsafe { ptr::read_volatile(&CALLS.1)(block) }
        }
    }
    run_tight_loop::<Empty>(input)
}

/// 256 buffers grow in random order by 8 to 64 bytes. Each is freed once it exceeds a limit of
/// 64 bytes plus four times a size from the mix. The metric is for one `realloc`.
pub fn run_realloc(input: Input) -> Report {
    #[derive(Clone, Copy)]
    struct Buffer {
        start: *mut u8,
        size: usize,
        limit: usize,
    }
    let (mut random, sizes) = input.create_generators();
    let mut buffers = vec![Buffer { start: ptr::null_mut(), size: 0, limit: 0 }; input.scaled(256)];
    Report::time_after_warmup(input.scaled(5_000_000), 1, |steps| {
        let (buffers, mut stream, mut checksum) = (&mut buffers[..], random.fork(), 0);
        for _ in 0..steps {
            let bits = stream.next_bits();
            let buffer = &mut buffers[bits.to_index(buffers.len())];
            if buffer.size == 0 {
                buffer.limit = 64 + 4 * sizes.sample(stream.next_bits()).bytes();
            }
            let old_size = buffer.size;
            buffer.size += 8 + 8 * (bits.middle_bits() % 8);
            // SAFETY: `start` is null or live. Both accesses lie within the new size, and the first
            // step wrote the first word.
            unsafe {
                buffer.start = libc::realloc(buffer.start.cast(), buffer.size).cast();
                assert!(!buffer.start.is_null(), "out of memory");
                buffer.start.add(old_size).cast::<usize>().write_volatile(buffer.size);
                if buffer.size > buffer.limit {
                    checksum += buffer.start.cast::<usize>().read_volatile();
                    libc::free(buffer.start.cast());
                    (buffer.start, buffer.size) = (ptr::null_mut(), 0);
                }
            }
        }
        checksum
    })
}

/// 8,000 buffers grow round-robin by 64 bytes, to 32 KiB. The metric is for one `realloc`.
pub fn run_growing(input: Input) -> Report {
    const STEP_BYTES: usize = 64;
    const STEP_COUNT: usize = 512;
    let mut buffers = vec![ptr::null_mut::<usize>(); input.scaled(8000)];
    Report::time(buffers.len() * STEP_COUNT, || {
        let mut checksum = 0;
        for step in 0..STEP_COUNT {
            for buffer in &mut buffers {
                // SAFETY: the buffer is null or live. Both accesses lie within the new size, and the
                // first step wrote the first word.
                unsafe {
                    *buffer = libc::realloc(buffer.cast(), (step + 1) * STEP_BYTES).cast();
                    assert!(!buffer.is_null(), "out of memory");
                    buffer.byte_add(step * STEP_BYTES).write_volatile(step + 1);
                    checksum += buffer.read_volatile();
                }
            }
        }
        checksum
    })
}

/// Frees 96 MiB in random order. The metric is for one `free`.
pub fn run_teardown(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let count = sizes.count_blocks_in(input.scaled(96 * MIB));
    let mut blocks = allocate_blocks::<Malloc>(count, &sizes, &mut random);
    random.shuffle(&mut blocks);
    Report::time(count, || free_all(&mut blocks))
}

/// Times 5,000 failing calls of `malloc(1 << 60)` with 100 MiB live.
pub fn run_failing_malloc(input: Input) -> Report {
    let (mut random, sizes) = input.create_generators();
    let _heap = allocate_blocks::<Malloc>(
        sizes.count_blocks_in(input.scaled(100 * MIB)),
        &sizes,
        &mut random,
    );
    let requests = input.scaled(5000);
    let is_null = |_: &usize| black_box(Malloc::allocate(black_box(1 << 60))).is_null();
    Report::time(requests, || (0..requests).filter(is_null).count())
}

/// Fills and frees 32 MiB every `period_frames`. The metric is the mean of bursts four to six.
pub fn run_bursts(input: Input, period_frames: u32) -> Report {
    let (random, sizes) = input.create_generators();
    let block_count = sizes.count_blocks_in(input.scaled(32 * MIB));
    let mut blocks = Vec::with_capacity(block_count);
    let (mut pacer, mut checksum) = (FramePacer::start(), 0);
    let times = [0, 1, 1, 1, 1, 1].map(|period_count| {
        pacer.wait_frames(period_count * period_frames);
        let start = os::get_process_cpu_time();
        append_blocks::<Malloc>(&mut blocks, block_count, &sizes, &mut random.clone());
        checksum += free_all(&mut blocks);
        os::get_process_cpu_time() - start
    });
    let mean_time = times[3..].iter().sum::<Duration>() / 3;
    Report::new(checksum, &[("cpu_ms", to_ms(mean_time))])
}

/// Five times, allocates a million blocks and then frees them in order (held out: in reverse).
/// The first round's page faults are included.
pub fn run_bulk(input: Input) -> Report {
    const ROUND_COUNT: usize = 5;
    let (mut random, sizes) = input.create_generators();
    let block_count = input.scaled(1_000_000);
    let mut blocks = Vec::with_capacity(block_count);
    Report::time(ROUND_COUNT * block_count, || {
        let run_round = |_| {
            append_blocks::<Malloc>(&mut blocks, block_count, &sizes, &mut random);
            if input.is_held_out() {
                blocks.reverse();
            }
            free_all(&mut blocks)
        };
        (0..ROUND_COUNT).map(run_round).sum()
    })
}

/// Swaps each row of a square grid of 8-byte cells with its column. Each row is one block, so rows
/// with equal offsets within a page compete for the same cache sets. The metric is for one cell.
pub fn run_grid(input: Input) -> Report {
    let allocate_row = |cell_count: usize| {
        let row = Malloc::allocate(cell_count * size_of::<usize>()).cast::<Cell<usize>>();
        assert!(!row.is_null(), "out of memory");
        // SAFETY: the block has `cell_count` aligned words, all written here, and is never freed.
        unsafe {
            (0..cell_count).for_each(|index| row.add(index).write(Cell::new(index)));
            slice::from_raw_parts(row, cell_count)
        }
    };
    let grids = input.select([500, 1000, 2000], [750, 1020, 1530]).map(|side_length: usize| {
        let rows: Vec<_> = (0..side_length).map(|_| allocate_row(side_length)).collect();
        (rows, input.scaled(8_000_000).div_ceil(side_length.pow(2)))
    });
    let cell_count = grids.iter().map(|(rows, pass_count)| rows.len().pow(2) * pass_count).sum();
    Report::time(cell_count, || {
        let mut checksum = 0;
        for (rows, pass_count) in &grids {
            for column_index in (0..*pass_count).flat_map(|_| 0..rows.len()) {
                for (cell, row) in rows[column_index].iter().zip(rows) {
                    cell.set(row[column_index].replace(cell.get()));
                    checksum += cell.get();
                }
            }
        }
        checksum
    })
}
