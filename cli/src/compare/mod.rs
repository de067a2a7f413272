//! Measures several allocators on one program, and compares their metrics.
//!
//! A module uses only those in the groups before it.

mod frames;
pub mod interleave;
pub mod pairs;
pub mod statistics;

mod mangohud;
mod pattern;
mod runs;

pub(crate) mod allocator;
mod comparison;

pub(crate) mod benchmark;
mod summary;
mod table;

pub use comparison::Comparison;
pub use mangohud::{Log, MangoHud};
pub use pattern::{FramePattern, MetricPattern, OutputMetric};
pub use runs::{AllocatorRuns, Game, Role, Run, list_matchups};
