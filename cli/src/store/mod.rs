//! The files that the command keeps: its library, the records of a run and the launch history.
//!
//! A module uses only those in the groups before it.

pub mod directories;
pub mod output_file;

pub mod library;
pub mod records;

pub mod history;
