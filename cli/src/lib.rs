//! The `tinymemmgr` command. The public modules are those that `main` and the benchmark use.
//!
//! A module uses only those in the groups before it.

#![cfg_attr(not(feature = "profile"), allow(dead_code, unused_imports))]

mod os;
mod output;
mod text;

pub mod measure;
mod store;

pub mod inject;

mod inspect;

mod selftest;

mod launch;

#[cfg(feature = "profile")]
mod profile;

pub mod compare;

#[cfg(feature = "profile")]
pub mod report;

pub mod commands;
