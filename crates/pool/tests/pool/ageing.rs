//! When idle pages are purged, tested with a fake clock.

use tinymemmgr_pool::Config;

use crate::model::fake_os::{APPLE_SILICON, Call, FakeOs, LINUX, ROSETTA};
use crate::model::{CallPath, Model};

const MIB: usize = 1 << 20;
const MAIN_THREAD: CallPath = CallPath::Cache(0);

fn allocate_and_free(model: &mut Model, bytes: usize) {
    let blocks = model.allocate_many(MAIN_THREAD, bytes, 1000);
    model.free_all(MAIN_THREAD, blocks);
}

#[test]
fn freed_pages_are_kept_for_1s_and_released_within_3s() {
    for (config, blocks_per_frame) in [(LINUX, 1), (APPLE_SILICON, 5000), (ROSETTA, 30)] {
        let os = FakeOs::new(config);
        let mut model = Model::new(&os);
        allocate_and_free(&mut model, 30 * MIB);
        model.run_frames(MAIN_THREAD, 1000, blocks_per_frame);
        assert!(!os.get_calls().contains(&Call::Discard));
        model.run_frames(MAIN_THREAD, 2000, blocks_per_frame);
        assert!(os.touched_bytes() <= MIB / 4, "{config:?}");
    }
}

#[test]
fn pages_are_released_at_any_uptime() {
    for days in [24, 25, 49, 50, 80] {
        let os = FakeOs::new(LINUX);
        os.advance_clock(days * 24 * 3_600_000);
        let mut model = Model::new(&os);
        allocate_and_free(&mut model, 8 * MIB);
        model.run_frames(MAIN_THREAD, 3000, 1);
        assert!(os.touched_bytes() <= MIB / 4, "after {days} days");
    }
}

#[test]
fn idle_pages_of_sparse_slabs_are_released() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut blocks = model.allocate_many(MAIN_THREAD, 16 * MIB, 256);
    let mut indices = 0..;
    let freed: Vec<_> = blocks.extract_if(.., |_| indices.next().unwrap() % 64 != 0).collect();
    model.free_all(MAIN_THREAD, freed);
    model.run_frames(MAIN_THREAD, 3000, 10);
    assert!(os.touched_bytes() <= blocks.len() * 4096 + MIB / 8);
    let discard_count = os.get_calls().iter().filter(|&&call| call == Call::Discard).count();
    assert!(discard_count <= blocks.len() + 64, "{discard_count} discards: runs are not maximal");
}

#[test]
fn large_drop_is_advised_without_further_calls() {
    for (config, is_shuffled) in [(LINUX, false), (LINUX, true), (APPLE_SILICON, true)] {
        let os = FakeOs::new(config);
        let mut model = Model::new(&os);
        let mut blocks = model.allocate_many(MAIN_THREAD, 60 * MIB, 1000);
        if is_shuffled {
            fastrand::Rng::with_seed(1).shuffle(&mut blocks);
        }
        model.free_all(MAIN_THREAD, blocks);
        assert!(os.touched_bytes() <= 16 * MIB, "{} of {config:?}", os.touched_bytes());
        assert!(!os.get_calls().contains(&Call::Discard), "pages were discarded, not advised");
        assert!(model.pool.advised_bytes() >= 44 * MIB);
    }
}

#[test]
fn large_drop_over_several_scan_periods_is_advised() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut blocks = model.allocate_many(MAIN_THREAD, 100 * MIB, 1000);
    model.run_frames(MAIN_THREAD, 600, 10);
    while !blocks.is_empty() {
        model.free_all(MAIN_THREAD, blocks.split_off(blocks.len().saturating_sub(1200)));
        os.advance_clock(10);
    }
    assert!(os.touched_bytes() <= 16 * MIB, "{}", os.touched_bytes());
}

#[test]
fn periodically_reused_pages_are_kept_until_reuse_stops() {
    for (config, period_ms) in [(LINUX, 0), (LINUX, 1100), (APPLE_SILICON, 1500), (LINUX, 5000)] {
        let os = FakeOs::new(config);
        let mut model = Model::new(&os);
        let mut burst = || {
            allocate_and_free(&mut model, 48 * MIB);
            model.run_frames(MAIN_THREAD, period_ms, 10);
            // Before a pause the pages are advised, since the program might sleep. That costs no fault.
            os.get_calls().iter().filter(|&&call| period_ms == 0 || call == Call::Discard).count()
        };
        let [.., fifth, _, seventh] = [(); 7].map(|()| burst());
        assert!(seventh - fifth <= 20, "{} calls at {period_ms} ms", seventh - fifth);
        model.run_frames(MAIN_THREAD, 8000, 10);
        assert!(os.touched_bytes() <= MIB / 4);
    }
}

#[test]
fn fixed_release_delay_overrides_adaptive_policy() {
    for ms in [0, 100, 5000] {
        let os = FakeOs::new(Config { release_delay_ms: Some(ms), ..LINUX });
        let mut model = Model::new(&os);
        for _ in 0..3 {
            allocate_and_free(&mut model, 48 * MIB);
            model.run_frames(MAIN_THREAD, u64::from(ms) + if ms < 500 { 40 } else { 600 }, 100);
            assert!(os.touched_bytes() <= MIB / 4);
            assert!(os.take_min_discard_age_ms() >= Some(ms.into()));
        }
        assert!(!os.get_calls().contains(&Call::Advise));
    }
}

#[test]
fn steady_state_makes_no_system_calls() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let mut run_frames = |frames| {
        for _ in 0..frames {
            allocate_and_free(&mut model, MIB);
            os.advance_clock(16);
        }
        os.get_calls().len()
    };
    assert_eq!(run_frames(200), run_frames(600));
}

#[test]
fn purge_delay_holds_across_clock_wraparound() {
    let os = FakeOs::new(LINUX);
    os.advance_clock((1 << 32) - 3_600_000 - 500);
    let mut model = Model::new(&os);
    allocate_and_free(&mut model, 8 * MIB);
    model.run_frames(MAIN_THREAD, 1000, 10);
    assert!(os.touched_bytes() >= 8 * MIB);
    model.run_frames(MAIN_THREAD, 7000, 10);
    assert!(os.touched_bytes() <= MIB / 4);
}

#[test]
fn second_job_is_advised_like_the_first() {
    for pause_ms in [0, 3000] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        for _ in 0..2 {
            os.advance_clock(pause_ms);
            allocate_and_free(&mut model, 40 * MIB);
        }
        assert!(os.touched_bytes() <= 16 * MIB, "after {pause_ms} ms");
    }
}

#[test]
fn main_thread_releases_what_an_exited_thread_freed() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let (main_thread, caller) = (CallPath::Cache(1), model.get_caller(CallPath::Cache(1)));
    model.pool.set_main_thread(caller);
    allocate_and_free(&mut model, 20 * MIB);
    model.unregister_thread(0);
    model.run_frames(main_thread, 5000, 1);
    assert!(model.pool.committed_bytes() <= MIB / 4);
}
