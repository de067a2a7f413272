//! `core`, with atomics and cells that are tracked by loom, or act as suspension points.
//!
//! Loom's own types cannot be const-initialized or read from zeroed memory, as the pool requires. These
//! types keep the standard layout, and look up a loom shadow object by their address.

pub use core::*;

mod shadows;
pub mod suspension;

pub use shadows::{start_execution, start_tracking, stop_tracking};

pub mod cell;

pub mod sync {
    pub mod atomic;
}
