//! Model-checks the pool's unmodified source with loom, and suspends it at every atomic operation.

#[expect(dead_code, reason = "the pool's tests use the other items")]
#[path = "../../../../crates/pool/tests/pool/model/fake_os.rs"]
mod fake_os;

mod explore;
mod program;
mod races;
mod suspension;
