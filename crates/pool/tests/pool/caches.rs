//! The capacity policy of thread caches.

use tinymemmgr_pool::CACHE_BUDGET_BYTES;

use crate::model::fake_os::{FakeOs, LINUX};
use crate::model::{CallPath, Model, THREAD_COUNT};

/// In each frame, allocates and then frees `block_count` blocks of each of 16 sizes. Returns the number
/// of blocks taken from slabs.
fn count_misses(model: &mut Model, thread: usize, block_count: usize, frames: usize) -> u64 {
    let (path, before) = (CallPath::Cache(thread), model.pool.usage().served_blocks);
    for size in (1..=16).map(|step| 16 * step).cycle().take(16 * frames) {
        let frame = model.allocate_many(path, block_count * size, size);
        model.free_all(path, frame);
    }
    model.pool.usage().served_blocks - before
}

#[test]
fn bin_grows_to_frame_working_set() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    assert!(count_misses(&mut model, 0, 100, 5) > 0);
    assert_eq!(count_misses(&mut model, 0, 100, 5), 0);
}

#[test]
fn busy_threads_share_the_budget() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut max_reserved_bytes = 0;
    for _ in 0..6 {
        for path in (0..THREAD_COUNT).map(CallPath::Cache).cycle().take(2 * THREAD_COUNT) {
            let frame = model.allocate_many(path, 2 << 20, 1024);
            model.free_all(path, frame);
        }
        os.advance_clock(100);
        max_reserved_bytes = max_reserved_bytes.max(model.audit().reserved_cache_bytes);
    }
    assert!(max_reserved_bytes > CACHE_BUDGET_BYTES / 2, "{max_reserved_bytes}");
    for thread in 0..THREAD_COUNT {
        count_misses(&mut model, thread, 1, 40);
        assert_eq!(
            count_misses(&mut model, thread, 1, 1),
            0,
            "thread {thread} has no cache capacity"
        );
    }
}

#[test]
fn caches_of_medium_blocks_stay_small() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    for path in (0..THREAD_COUNT).map(CallPath::Cache).cycle().take(8 * THREAD_COUNT) {
        for size in [2000, 20_000, 200_000] {
            let blocks = model.allocate_many(path, 4 * size, size);
            model.free_all(path, blocks);
        }
    }
    assert!((1..=10 << 18).contains(&model.cached_bytes()), "{}", model.cached_bytes());
}

#[test]
fn idle_thread_cache_is_collected_by_a_busy_thread() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    (1..THREAD_COUNT).for_each(|thread| _ = count_misses(&mut model, thread, 100, 2));
    assert!(model.cached_bytes() > 100_000);
    model.run_frames(CallPath::Cache(0), 1100, 100);
    model.empty_cache(0);
    assert_eq!((model.cached_bytes(), model.audit().reserved_cache_bytes), (0, 0));
}

#[test]
fn blocks_below_low_water_mark_are_collected() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    count_misses(&mut model, 0, 100, 5);
    model.run_frames(CallPath::Cache(0), 1100, 100);
    assert!((16..=32).contains(&model.cached_bytes()), "{}", model.cached_bytes());
}

#[test]
fn free_only_thread_has_small_cache() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    count_misses(&mut model, 0, 400, 5);
    let blocks = model.allocate_many(CallPath::NoCache, 1 << 20, 16);
    let before = model.cached_bytes();
    model.free_all(CallPath::Cache(0), blocks);
    assert!(model.cached_bytes() <= before + 64 * 16);
}

#[test]
fn first_blocks_of_two_threads_share_no_cache_line() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let [first, second] =
        [0, 1].map(|thread| model.allocate(CallPath::Cache(thread), 16, 16).unwrap());
    assert!(first.address().abs_diff(second.address()) > 128);
}
