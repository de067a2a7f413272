//! Blocks of 256 KiB and more.

use crate::block::Block;
use crate::heap::Malloc;
use crate::input::Size;
use crate::report::{MIB, to_ms};
use crate::{Input, Report, os};

/// Allocates and frees one buffer of 1 MiB in a loop. Held out, it cycles through three sizes.
pub fn run_temporaries(input: Input) -> Report {
    let sizes = input.select([MIB; 3], [300_000, 5 * MIB + 24, 1_700_000]).map(Size::from_bytes);
    Report::time_after_warmup(input.scaled(100_000), sizes.len(), |round_count| {
        let run_round = |_| sizes.iter().map(|&size| Block::<Malloc>::new(size).free());
        (0..round_count).flat_map(run_round).sum()
    })
}

/// Grows a buffer of 1 MiB by up to 16 bytes per call (held out: 3 MB by up to 200), and shrinks it
/// back after 64 KiB. A larger buffer is freed first, so that glibc keeps this one in its heap.
pub fn run_realloc(input: Input) -> Report {
    let (mut random, _) = input.create_generators();
    let (base_bytes, max_step_bytes) = input.select((MIB, 16), (3_000_000, 200));
    Block::<Malloc>::new(Size::from_bytes(2 * base_bytes)).free();
    let mut buffer = Block::<Malloc>::new_filled(Size::from_bytes(base_bytes));
    Report::time_after_warmup(input.scaled(500_000), 1, |call_count| {
        let resize = |_| {
            let extra_bytes = buffer.size() - base_bytes + 1;
            let extra_bytes = extra_bytes + random.next_bits().to_index(max_step_bytes);
            buffer.resize(Size::from_bytes(base_bytes + extra_bytes % (64 << 10)))
        };
        (0..call_count).map(resize).sum()
    })
}

/// Three times, grows a buffer from 64 KiB to 64 MiB by an eighth at a time (held out: a third),
/// writes each new part, and frees it. The metric is the mean for one buffer.
pub fn run_growing(input: Input) -> Report {
    const BUFFER_COUNT: u32 = 3;
    let (final_bytes, growth_divisor) = (input.scaled(64 * MIB), input.select(8, 3));
    let (start, mut checksum) = (os::get_process_cpu_time(), 0);
    for _ in 0..BUFFER_COUNT {
        let mut buffer = Block::<Malloc>::new_filled(Size::from_bytes(64 << 10));
        while buffer.size() < final_bytes {
            let new_bytes = final_bytes.min(buffer.size() + buffer.size() / growth_divisor);
            checksum += buffer.resize(Size::from_bytes(new_bytes));
        }
        checksum += buffer.free();
    }
    let mean_time = (os::get_process_cpu_time() - start) / BUFFER_COUNT;
    Report::new(checksum, &[("cpu_ms", to_ms(mean_time))])
}
