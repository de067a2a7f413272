//! The checks themselves, each of which runs in a process of its own.
//!
//! A module uses only those in the groups before it.

mod heap;
mod outcome;

mod malloc_api;

#[cfg(target_os = "macos")]
mod apple;
mod footprint;

use anyhow::{Context, Result};

use heap::Heap;
pub use outcome::{Outcome, TIMEOUT_SECONDS};

pub struct Check {
    /// A stable name, for scripts.
    pub id: &'static str,
    /// What a pass proves.
    pub claim: &'static str,
    /// Whether `run` does it before a first launch.
    pub is_quick: bool,
    body: Body,
}

type Body = fn(Heap) -> Result<Outcome>;

/// The others depend on the first.
pub const CHECKS: &[Check] = &[
    quick("loads", "the library loads", |_| Ok(Outcome::Passed)),
    quick("serves", "the pool serves small blocks", malloc_api::check_small_blocks),
    quick("foreign", "the system's blocks go back to it", malloc_api::check_foreign_blocks),
    #[cfg(target_os = "macos")]
    quick("zones", "blocks pass between zones and the pool", apple::check_zones),
    #[cfg(target_os = "macos")]
    quick("typed", "the typed calls reach the pool", apple::check_typed),
    quick("threads", "threads free each other's blocks", malloc_api::check_threads),
    quick("fork", "the child of a fork allocates", malloc_api::check_fork),
    slow("footprint", "freed memory leaves the footprint", footprint::check_release),
    slow("footprint-fork", "it does so after a fork too", footprint::check_release_after_fork),
    #[cfg(target_os = "macos")]
    slow("core-foundation", "CoreFoundation frees pool blocks", apple::check_core_foundation),
    #[cfg(target_os = "macos")]
    slow("objective-c", "Objective-C objects are pooled", apple::check_objective_c),
    #[cfg(target_os = "macos")]
    slow("sqlite", "the system's SQLite works", apple::check_sqlite),
    #[cfg(target_os = "macos")]
    slow("apple-child", "one of Apple's programs starts as a child", apple::check_child),
];

const fn quick(id: &'static str, claim: &'static str, body: Body) -> Check {
    Check { id, claim, is_quick: true, body }
}

const fn slow(id: &'static str, claim: &'static str, body: Body) -> Check {
    Check { id, claim, is_quick: false, body }
}

/// Runs check `id` in this process. Without the library, it asserts nothing about the pool.
pub fn execute(id: &str, has_library: bool) -> Result<Outcome> {
    let check = CHECKS.iter().find(|check| check.id == id).context("unknown check id")?;
    let outcome = Heap::find(has_library).and_then(check.body);
    Ok(outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))))
}
