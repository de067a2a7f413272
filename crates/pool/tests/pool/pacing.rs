//! Which threads do background work, and how much of it in one call and in one frame.

use crate::model::fake_os::{APPLE_SILICON, Call, FakeOs, LINUX};
use crate::model::{CallPath, Model};

const MIB: usize = 1 << 20;
const LOADER: CallPath = CallPath::Cache(0);
const OTHER: CallPath = CallPath::Cache(1);

/// Frees all but one block in 20 of `bytes`.
fn unload(model: &mut Model, bytes: usize) {
    let blocks = model.allocate_many(LOADER, bytes, 1024);
    model.free_all(
        LOADER,
        blocks.into_iter().enumerate().filter(|(index, _)| index % 20 != 0).map(|(_, block)| block),
    );
}

#[test]
fn thread_that_allocates_little_makes_no_system_call() {
    for config in [LINUX, APPLE_SILICON] {
        let os = FakeOs::new(config);
        let mut model = Model::new(&os);
        let run_callbacks = |model: &mut Model, count| {
            for _ in 0..count {
                let blocks = model.allocate_many(OTHER, 4 * 512, 512);
                model.free_all(OTHER, blocks);
                os.advance_clock(5);
            }
        };
        run_callbacks(&mut model, 10);
        unload(&mut model, 32 * MIB);
        let call_count = os.get_calls().len();
        run_callbacks(&mut model, 4000);
        assert_eq!(os.get_calls().len(), call_count);
    }
}

#[test]
fn backlog_after_a_pause_is_spread_over_calls_and_frames() {
    for path in [LOADER, OTHER] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        unload(&mut model, 64 * MIB);
        os.advance_clock(60_000);
        for _ in 0..20 {
            let (frame_bytes, frame_calls) = (model.pool.committed_bytes(), os.get_calls().len());
            for _ in 0..500 {
                let bytes = model.pool.committed_bytes();
                let block = model.allocate(path, 16, 16).unwrap();
                assert!(bytes.saturating_sub(model.pool.committed_bytes()) <= MIB + MIB / 4);
                model.free(path, block);
            }
            assert!(frame_bytes.saturating_sub(model.pool.committed_bytes()) <= 8 * MIB);
            assert!(os.get_calls().len() - frame_calls <= 450);
            os.advance_clock(16);
        }
        assert!(model.pool.committed_bytes() <= 13 * MIB);
    }
}

#[test]
fn large_cache_is_collected_over_several_calls() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    for _ in 0..16 {
        let blocks = model.allocate_many(LOADER, 8000 * 16, 16);
        model.free_all(LOADER, blocks);
    }
    assert!(model.pool.usage().held_blocks >= 8000);
    for call_index in 0..10_000 {
        let held_blocks = model.pool.usage().held_blocks;
        model.allocate(OTHER, 32, 16).into_iter().for_each(|block| model.free(OTHER, block));
        assert!(held_blocks.saturating_sub(model.pool.usage().held_blocks) <= 800);
        os.advance_clock(u64::from(call_index % 8 == 0));
    }
    assert!(model.pool.usage().held_blocks < 100);
}

#[test]
fn idle_pages_make_way_for_another_allocator_unless_they_are_hot_and_it_grows_slowly() {
    for (frame_count, step, keeps_pages) in
        [(1, MIB / 2, false), (6, MIB / 2, true), (6, 64 * MIB, false)]
    {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        for _ in 0..frame_count {
            let blocks = model.allocate_many(LOADER, 24 * MIB, 1024);
            model.free_all(LOADER, blocks);
        }
        let caller = model.get_caller(LOADER);
        for _ in 0..64 * MIB / step {
            model.pool.resize_external_block(0, step);
            model.pool.tick(step, caller);
        }
        let committed_mib = model.pool.committed_bytes() / MIB;
        assert!(
            if keeps_pages { committed_mib >= 23 } else { committed_mib <= 9 },
            "{committed_mib} MiB"
        );
    }
}

#[test]
fn retained_pages_stay_until_an_explicit_release() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    model.pool.set_retained_bytes(usize::MAX);
    unload(&mut model, 24 * MIB);
    model.run_frames(LOADER, 10_000, 100);
    assert!(os.touched_bytes() >= 24 * MIB && !os.get_calls().contains(&Call::Advise));
    assert!(model.pool.release_all() >= 19 * MIB);
}
