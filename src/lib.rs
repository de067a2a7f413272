//! The injectable library: it interposes the `malloc` API, serves small blocks from the pool and
//! forwards all other requests to the system allocator.
//!
//! Each layer uses only those before it: `limits`, `path_buffer`, `os::formats`, `os::process`,
//! `environment`, `telemetry`, `profile`, `malloc_api`, `module_filter`, `os::hooks`, `init`.

#![no_std]
#![cfg_attr(
    test,
    allow(dead_code, unused_imports, reason = "unit tests leave out the entry points")
)]

#[cfg(test)]
extern crate std;

mod environment;
mod limits;
mod malloc_api;
mod os;
mod path_buffer;
mod profile;
mod telemetry;

// These would replace the allocator of the unit test executable.
#[cfg(not(test))]
mod init;
#[cfg(not(test))]
mod module_filter;

#[cfg(not(test))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    tinymemmgr_runtime::output::abort_with_message(format_args!("internal error: {info}"))
}

// The prebuilt `core` references the unwinder's personality routine, which is never called.
#[cfg(all(not(test), target_os = "linux"))]
core::arch::global_asm!(
    ".globl rust_eh_personality",
    ".hidden rust_eh_personality",
    "rust_eh_personality: ret"
);
#[cfg(all(not(test), target_os = "macos"))]
core::arch::global_asm!(".private_extern _rust_eh_personality", "_rust_eh_personality: ret");
