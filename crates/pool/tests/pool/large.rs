//! Large blocks, and how they share pages with slabs.

use tinymemmgr_pool::UNIT_SIZE;

use crate::model::fake_os::{FakeOs, LINUX};
use crate::model::{CallPath, Model};

const MIB: usize = 1 << 20;
const THREAD: CallPath = CallPath::Cache(0);

#[test]
fn memory_freed_at_one_size_serves_any_other() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    for size in [1000, MIB, 40_000, 3 * MIB + 1, 1000, 24 * MIB, 300_000] {
        let blocks = model.allocate_many(THREAD, 24 * MIB, size);
        let end = blocks.iter().map(|block| block.address() + block.size).max().unwrap();
        assert!(end - os.base() <= 28 * MIB, "at size {size}");
        model.free_all(THREAD, blocks);
        model.empty_cache(0);
    }
}

#[test]
fn buffers_of_every_frame_keep_their_pages() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut run_frames = |count| {
        for _ in 0..count {
            let buffers = model.allocate_many(THREAD, 20 * MIB, 4_000_000);
            model.allocate(THREAD, 1200, 16);
            model.free_all(THREAD, buffers);
            os.advance_clock(100);
        }
        os.get_calls().len()
    };
    let (warm_count, final_count) = (run_frames(6), run_frames(25));
    // The blocks shift a little, as the slabs of the small ones come between them.
    assert!(final_count - warm_count <= 10, "{} calls", final_count - warm_count);
}

#[test]
fn block_grows_in_place_until_a_neighbour_is_live() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut block = model.allocate(CallPath::NoCache, MIB / 2, 16).unwrap();
    for size in [MIB, MIB + 1, 9 * MIB, 32 * MIB, 2 * MIB] {
        assert!(model.resize(THREAD, &mut block, size), "to {size} bytes");
    }
    let neighbour = model.allocate(THREAD, MIB, 16).unwrap();
    assert_eq!(neighbour.address(), block.address() + 2 * MIB);
    assert!(!model.resize(THREAD, &mut block, 2 * MIB + 1));
    model.free(THREAD, neighbour);
    assert!(model.resize(THREAD, &mut block, 2 * MIB + 1));
    model.audit();
}

#[test]
fn lowest_gap_is_found_wherever_it_crosses_a_chunk() {
    for (first_unit, unit_count) in [(55, 18), (63, 17), (48, 17), (17, 47), (64, 64), (60, 140)] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        let sizes = [first_unit, unit_count, 20, 200].map(|count| count * UNIT_SIZE);
        let [_, gap, _, last] =
            sizes.map(|size| model.allocate(CallPath::NoCache, size, 16).unwrap());
        let address = gap.address();
        model.free_all(CallPath::NoCache, [gap, last]);
        assert_eq!(model.allocate(CallPath::NoCache, sizes[1], 16).unwrap().address(), address);
    }
}

#[test]
fn pages_of_large_blocks_are_not_reported_as_resident() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let blocks = model.allocate_many(THREAD, 20 * MIB, MIB);
    assert_eq!(model.pool.count_live_bytes(), 20 * MIB);
    model.free_all(THREAD, blocks);
    assert_eq!(model.pool.count_live_bytes(), 0);
    assert!(model.pool.peak_resident_bytes() < MIB);
    model.allocate_many(THREAD, 4 * MIB, 1024);
    assert!((4 * MIB..5 * MIB).contains(&model.pool.resident_bytes()));
}

#[test]
fn queue_of_frames_needs_no_system_call() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut queue =
        std::collections::VecDeque::from(model.allocate_many(THREAD, 36 * MIB, 12 * MIB));
    let mut run_frames = |count| {
        for _ in 0..count {
            model.free(THREAD, queue.pop_front().unwrap());
            queue.extend(model.allocate(THREAD, 12 * MIB, 16));
            os.advance_clock(120);
        }
        os.get_calls().len()
    };
    assert_eq!(run_frames(2), run_frames(8));
}
