//! Runs the scripts of the pool's property tests on coverage-guided input.

#![no_main]

#[expect(dead_code, reason = "the pool's tests use the other items")]
#[path = "../../../crates/pool/tests/pool/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(script) = model::script::Script::parse(bytes) {
        script.run();
    }
});
