//! Interposes the `exec` functions, to record each call and forward it unchanged. glibc's variants
//! call each other directly, so each needs its own export.
//!
//! `posix_spawn` is not interposed: glibc has two symbol versions of it, and one export would
//! replace both.

use core::arch::naked_asm;
use core::ffi::{c_char, c_int};

use super::next::{self, StringArray};
use crate::os::process;
use crate::telemetry::exec::with_exec_recorded;

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(
    path: *const c_char,
    arguments: StringArray,
    environment: StringArray,
) -> c_int {
    // SAFETY: `exec` requires a C string, and null-terminated lists of C strings.
    unsafe {
        with_exec_recorded(path, environment, || next::EXECVE.get()(path, arguments, environment))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: StringArray) -> c_int {
    // SAFETY: `exec` requires a C string, and null-terminated lists of C strings.
    unsafe {
        with_exec_recorded(path, process::get_environment(), || next::EXECV.get()(path, arguments))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, arguments: StringArray) -> c_int {
    // SAFETY: `exec` requires a C string, and null-terminated lists of C strings.
    unsafe {
        with_exec_recorded(name, process::get_environment(), || next::EXECVP.get()(name, arguments))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(
    name: *const c_char,
    arguments: StringArray,
    environment: StringArray,
) -> c_int {
    // SAFETY: `exec` requires a C string, and null-terminated lists of C strings.
    unsafe {
        with_exec_recorded(name, environment, || next::EXECVPE.get()(name, arguments, environment))
    }
}

/// Exports a variadic `exec` function. `VaList` would need a copy into an array of unbounded
/// length, so a trampoline instead pushes the register arguments directly below the stack
/// arguments, and passes all of them to `$body` as one array. `$body` is not exported, so no object
/// can interpose it.
macro_rules! define_variadic_exec {
    (fn $name:ident($path:ident, $arguments:ident) $body:block) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            unsafe extern "C" fn exec_with_array($path: *const c_char, $arguments: StringArray) -> c_int {
                // SAFETY: `exec` requires a C string, and null-terminated lists of C strings.
                unsafe { $body }
            }
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "pop rax; push r9; push r8; push rcx; push rdx; push rsi",
                "mov rsi, rsp; push rax; call {}",
                "pop rcx; add rsp, 40; push rcx; ret",
                sym exec_with_array
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x29, x30, [sp, #-80]!; mov x29, sp; str x1, [sp, #24]",
                "stp x2, x3, [sp, #32]; stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
                "add x1, sp, #24; bl {}",
                "ldp x29, x30, [sp], #80; ret",
                sym exec_with_array
            );
        }
    };
}

define_variadic_exec! {
    fn execl(path, arguments) {
        with_exec_recorded(path, process::get_environment(), || next::EXECV.get()(path, arguments))
    }
}

define_variadic_exec! {
    fn execlp(name, arguments) {
        with_exec_recorded(name, process::get_environment(), || next::EXECVP.get()(name, arguments))
    }
}

define_variadic_exec! {
    fn execle(path, arguments) {
        // As in glibc, a null first argument does not terminate the list.
        let argument_count = (1..).take_while(|&index| !arguments.add(index).read().is_null()).count() + 1;
        let environment = arguments.add(argument_count + 1).read().cast();
        with_exec_recorded(path, environment, || next::EXECVE.get()(path, arguments, environment))
    }
}
