//! The bins pointer and the thread state. Rust's `thread_local!` would make a shared library call
//! `__tls_get_addr`, which may allocate.
//!
//! The injected library uses the initial-exec TLS model. A plug-in cannot, as all its thread-locals
//! would then have to fit in glibc's small static TLS surplus. So the linked pool uses a TLS
//! descriptor, which the linker relaxes to a constant offset in an executable.

use core::arch::asm;
use core::ffi::c_void;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

/// The `.tbss` section makes it thread-local, so only the assembly below may access it. As a Rust item,
/// it has a distinct symbol in each copy of this crate that a program links.
#[unsafe(link_section = ".tbss.tinymemmgr_words")]
static mut WORDS: u128 = 0;

const BINS_POINTER: usize = 0;
const THREAD_STATE: usize = 8;

/// Exists only for its destructor.
static EXIT_KEY: AtomicU32 = AtomicU32::new(0);

/// glibc stores the values of keys up to this one without allocating.
const LAST_INLINE_KEY: libc::pthread_key_t = 31;

/// Creates key 31 or higher, and leaves the lower ones free. The program's destructors then run before
/// ours, and a program that uses an uninitialized key (0) does not overwrite ours.
pub fn create_keys(on_exit: unsafe extern "C" fn(*mut c_void)) -> bool {
    let (mut key, mut skipped_keys) = (0, 0u32);
    // SAFETY: `key` is writable, and only keys created by this loop are deleted.
    unsafe {
        let mut created;
        loop {
            created = libc::pthread_key_create(&raw mut key, Some(on_exit)) == 0;
            if !created || key >= LAST_INLINE_KEY {
                break;
            }
            skipped_keys |= 1 << key;
        }
        for key in (0..LAST_INLINE_KEY).filter(|key| skipped_keys & 1 << key != 0) {
            libc::pthread_key_delete(key);
        }
        EXIT_KEY.store(key, Relaxed);
        created
    }
}

/// Makes `on_exit` run when this thread exits. glibc may call `calloc` here.
pub fn register_exit_handler() -> bool {
    // SAFETY: `create_keys` created the key, and its value is never dereferenced.
    unsafe { libc::pthread_setspecific(EXIT_KEY.load(Relaxed), core::ptr::dangling()) == 0 }
}

/// Static TLS outlives the key destructors, so there is nothing to restore.
pub fn restore_thread_state(_value: *mut c_void) {}

#[inline(always)]
pub fn get_bins_pointer() -> usize {
    read::<BINS_POINTER>()
}

#[inline(always)]
pub fn set_bins_pointer(value: usize) {
    write::<BINS_POINTER>(value);
}

#[inline(always)]
pub fn get_thread_state() -> usize {
    read::<THREAD_STATE>()
}

#[inline(always)]
pub fn set_thread_state(value: usize) {
    write::<THREAD_STATE>(value);
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn read<const WORD: usize>() -> usize {
    let value;
    // SAFETY: `fs` plus the offset is this thread's `WORDS`, and `WORD` is 0 or 8.
    unsafe {
        asm!(
            "mov {value}, fs:[{value} + {word}]",
            value = inout(reg) get_tls_offset() => value,
            word = const WORD,
            options(nostack, readonly, preserves_flags),
        );
    }
    value
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn write<const WORD: usize>(value: usize) {
    // SAFETY: `fs` plus the offset is this thread's `WORDS`, and `WORD` is 0 or 8.
    unsafe {
        asm!(
            "mov fs:[{offset} + {word}], {value}",
            offset = in(reg) get_tls_offset(),
            value = in(reg) value,
            word = const WORD,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn read<const WORD: usize>() -> usize {
    // SAFETY: the address is in this thread's `WORDS`, as `WORD` is 0 or 8.
    unsafe { get_word_address(WORD).read_volatile() }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn write<const WORD: usize>(value: usize) {
    // SAFETY: the address is in this thread's `WORDS`, as `WORD` is 0 or 8.
    unsafe { get_word_address(WORD).write_volatile(value) }
}

/// Not `pure`, nor is [`get_tls_offset`]: a fiber can migrate to another thread between two calls that
/// are inlined together.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn get_word_address(word: usize) -> *mut usize {
    let thread: usize;
    // SAFETY: reading `tpidr_el0` has no side effect.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, nomem, preserves_flags)) };
    core::ptr::with_exposed_provenance_mut(thread.wrapping_add(get_tls_offset()) + word)
}

/// Returns the offset of `WORDS` from the thread pointer.
#[cfg(feature = "initial-exec")]
#[inline(always)]
fn get_tls_offset() -> usize {
    let offset;
    // SAFETY: it only reads a GOT entry that the loader has initialized.
    unsafe {
        asm!(
            #[cfg(target_arch = "x86_64")]
            "mov {offset}, [rip + {words}@GOTTPOFF]",
            #[cfg(target_arch = "aarch64")]
            "adrp {offset}, :gottprel:{words}; ldr {offset}, [{offset}, :gottprel_lo12:{words}]",
            offset = out(reg) offset,
            words = sym WORDS,
            options(nostack, nomem, preserves_flags),
        );
    }
    offset
}

/// In an executable, the linker relaxes the `lea` to the offset, which is negative. In a shared library
/// it yields the descriptor, handled out of line: the descriptor's second word is the offset if glibc
/// allocated static TLS, and otherwise a pointer, in which case its resolver is called.
#[cfg(all(not(feature = "initial-exec"), target_arch = "x86_64"))]
#[inline(always)]
fn get_tls_offset() -> usize {
    let offset;
    // SAFETY: the resolver is called on an aligned stack, below the red zone. It preserves all other
    // registers, except that before glibc 2.40 a thread's first call may clobber the vector registers.
    unsafe {
        asm!(
            "lea rax, [rip + {words}@TLSDESC]",
            "test rax, rax",
            "jns 3f",
            "2:",
            ".subsection 1",
            "3: cmp qword ptr [rax + 8], 0",
            "jns 4f",
            "mov rax, [rax + 8]",
            "jmp 2b",
            "4: lea rsp, [rsp - 128]",
            "push rbp",
            "mov rbp, rsp",
            "and rsp, -16",
            "call [rax]",
            "leave",
            "lea rsp, [rsp + 128]",
            "jmp 2b",
            ".previous",
            words = sym WORDS,
            out("rax") offset,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            out("xmm16") _, out("xmm17") _, out("xmm18") _, out("xmm19") _,
            out("xmm20") _, out("xmm21") _, out("xmm22") _, out("xmm23") _,
            out("xmm24") _, out("xmm25") _, out("xmm26") _, out("xmm27") _,
            out("xmm28") _, out("xmm29") _, out("xmm30") _, out("xmm31") _,
            out("k1") _, out("k2") _, out("k3") _, out("k4") _,
            out("k5") _, out("k6") _, out("k7") _, out("k0") _,
            options(nostack, nomem),
        );
    }
    offset
}

/// In an executable, the linker relaxes `adrp` and `ldr` to the offset, leaving `x16` zero. In a shared
/// library they yield the descriptor's resolver, which is called out of line.
#[cfg(all(not(feature = "initial-exec"), target_arch = "aarch64"))]
#[inline(always)]
fn get_tls_offset() -> usize {
    let offset;
    // SAFETY: the resolver preserves all other registers, and AArch64 Linux has no red zone.
    unsafe {
        asm!(
            "adrp x0, :tlsdesc:{words}",
            "ldr x16, [x0, :tlsdesc_lo12:{words}]",
            "cbnz x16, 3f",
            "2:",
            ".subsection 1",
            "3: add x0, x0, :tlsdesc_lo12:{words}",
            "stp x1, x30, [sp, -16]!",
            "blr x16",
            "ldp x1, x30, [sp], 16",
            "b 2b",
            ".previous",
            words = sym WORDS,
            out("x0") offset,
            inout("x16") 0usize => _,
            out("x17") _,
            options(nostack, nomem),
        );
    }
    offset
}
