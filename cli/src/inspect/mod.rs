//! Identifies a program, and whether the pool can be injected into it. Nothing here modifies it.
//!
//! A module uses only those in the groups before it.

mod bundle;
mod names;
mod segments;
mod steam;

mod elf;
mod macho;
mod script;

mod format;

mod directory;
mod linking;

mod locate;

mod bypass;
mod injection_error;

mod inspection;

pub use crate::os::host::{Cpu, Host, System};
pub use bypass::{Bypass, find_bypasses};
pub use format::{Format, Image, read_cpus};
pub use injection_error::InjectionError;
pub use inspection::{Inspection, inspect_program};
pub use linking::Linking;
pub use locate::Program;
pub use names::{is_build_tool, is_shell, is_wine};
