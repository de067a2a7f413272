//! The timed runs of each allocator, and which allocators are compared.

use super::frames::Frames;
use crate::measure::Measurement;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    Pool,
    /// The pool with other settings.
    Variant,
    Rival,
}

/// The process that the pool was seen to serve.
#[derive(Clone)]
pub struct Game {
    pub path: std::path::PathBuf,
    /// What messages call it.
    pub subject: &'static str,
}

pub struct Run {
    pub measurement: Measurement,
    /// One for each metric.
    pub metrics: Vec<f64>,
    pub frames: Option<Frames>,
    /// The same for two runs that shared a core.
    pub pair: Option<usize>,
}

/// One allocator's runs.
pub struct AllocatorRuns {
    pub allocator: String,
    pub role: Role,
    pub finished: Vec<Run>,
    /// The error that excluded it from the remaining rounds.
    pub failure: Option<String>,
}

impl AllocatorRuns {
    pub fn new(allocator: &str, role: Role) -> Self {
        Self { allocator: allocator.into(), role, finished: Vec::new(), failure: None }
    }
}

/// Lists the `[subject, baseline]` indexes to compare: every allocator with the system, the pool
/// and its variants with each rival, and each variant with the pool.
pub fn list_matchups(all: &[AllocatorRuns]) -> Vec<[usize; 2]> {
    use Role::*;
    let all_pairs =
        (0..all.len()).flat_map(|subject| (0..all.len()).map(move |base| [subject, base]));
    let is_compared = |pair: &[usize; 2]| {
        let roles = pair.map(|index| all[index].role);
        matches!(
            roles,
            [Pool | Variant | Rival, System] | [Pool | Variant, Rival] | [Variant, Pool]
        )
    };
    all_pairs.filter(is_compared).collect()
}
