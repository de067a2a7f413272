//! Game-like allocation workloads. Each takes an [`Input`] and returns a [`Report`], and is
//! independent of the allocator that serves it.
//!
//! A workload leaks whatever is live when its measurement ends, since the process ends there too.

pub mod block;
pub mod calls;
pub mod gauge;
pub mod heap;
pub mod input;
pub mod large;
pub mod latency;
pub mod levels;
pub mod memory;
pub mod metadata;
pub mod os;
pub mod patterns;
pub mod random;
pub mod report;
pub mod threads;

pub use input::Input;
pub use report::Report;
