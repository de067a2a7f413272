//! The `tinymemmgr` command.

// Rust's runtime ignores SIGPIPE and reopens closed standard streams before `main`. A launched
// program must inherit both unchanged, so the runtime is bypassed.
#![no_main]

// SAFETY: no other symbol in the program is named `main`.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    std::process::exit(tinymemmgr_cli::commands::main())
}
