//! Someone else's Rust, as a static library with or without `std`.

#![cfg_attr(bare, no_std)]

#[cfg(not(bare))]
#[unsafe(no_mangle)]
extern "C" fn other_rust_works() -> i32 {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(1))).is_err().into()
}

#[cfg(bare)]
#[unsafe(no_mangle)]
extern "C" fn other_rust_works() -> i32 {
    [1, 0][core::hint::black_box(0)]
}

#[cfg(bare)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

#[cfg(bare)]
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
