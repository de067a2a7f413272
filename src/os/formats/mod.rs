//! Parsers for the parts of ELF and Mach-O that no crate reads in place without an allocator. Their
//! tests run on every platform.

#[cfg(any(test, target_os = "macos"))]
pub mod export_trie;
#[cfg(any(test, target_os = "linux"))]
pub mod hash_table;
#[cfg(any(test, target_os = "macos"))]
pub mod slices;
