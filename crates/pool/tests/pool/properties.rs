//! Property tests on seeded random scripts. `POOL_SEEDS=FIRST..END` selects the seeds.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tinymemmgr_pool::Config;

use crate::model::fake_os::{Call, OS_CONFIGS};
use crate::model::script::Script;

const STEP_COUNT: usize = 300;
const FALLIBLE_CALLS: [Call; 4] = [Call::Map, Call::Unmap, Call::Discard, Call::Advise];

fn get_seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("POOL_SEEDS") else { return default };
    let parse = |(first, end): (&str, &str)| Some(first.parse().ok()?..end.parse().ok()?);
    text.split_once("..").and_then(parse).expect("POOL_SEEDS should look like 0..1000")
}

fn with_script<R>(seed: u64, steps: usize, test: impl FnOnce(Script) -> R) -> R {
    let mut bytes = vec![0; Script::HEADER_BYTES + steps * 4];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    let outcome = catch_unwind(AssertUnwindSafe(|| test(Script::parse(&bytes).unwrap())));
    outcome.unwrap_or_else(|payload| {
        let error = payload.downcast_ref::<tinymemmgr_pool::HeapError>();
        panic!("repeat with POOL_SEEDS={seed}..{}; heap error: {error:?}", seed + 1)
    })
}

fn select_os_config(script: &mut Script, seed: u64) {
    let system = OS_CONFIGS[seed as usize % OS_CONFIGS.len()];
    let poison = script.config.poison;
    script.config = Config { release_delay_ms: script.config.release_delay_ms, poison, ..system };
}

#[test]
fn pool_matches_model_on_each_os_config() {
    for seed in get_seeds(0..60) {
        with_script(seed, STEP_COUNT, |mut script| {
            select_os_config(&mut script, seed);
            script.run();
        });
    }
}

/// Each OS call fails once alone, and once together with all later calls.
#[test]
fn no_leak_when_any_system_call_fails() {
    let mut failed = Vec::new();
    for seed in get_seeds(0..6) {
        with_script(seed, 24, |mut script| {
            select_os_config(&mut script, seed);
            script.injects_failures = false;
            let calls = script.run();
            for (index, _) in calls.iter().enumerate().filter(|(_, call)| **call != Call::Reuse) {
                script.run_failing(index..index + 1);
                script.run_failing(index..usize::MAX);
            }
            failed.extend(calls);
        });
    }
    let is_default = std::env::var("POOL_SEEDS").is_err();
    assert!(
        !is_default || FALLIBLE_CALLS.iter().all(|call| failed.contains(call)),
        "a kind of call was never made to fail"
    );
}
