//! The bins pointer and the thread state, in the slots of two pthread keys. Thread-local variables
//! cannot be used, because dyld allocates their storage with `malloc`.

use core::arch::asm;
use core::ffi::c_void;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

/// The last slot, which is null unless all 512 keys are in use. Slot 0 holds `pthread_self`.
const UNUSED_SLOT: usize = 767;

static BINS_POINTER_KEY: AtomicUsize = AtomicUsize::new(UNUSED_SLOT);
static THREAD_STATE_KEY: AtomicUsize = AtomicUsize::new(UNUSED_SLOT);

/// Fails if no keys are left, or if a key is not its slot's index, which libpthread does not guarantee.
pub fn create_keys(on_exit: unsafe extern "C" fn(*mut c_void)) -> bool {
    let create_key = |destructor| {
        let (mut key, probe) = (0, (&raw const THREAD_STATE_KEY).cast::<c_void>());
        // SAFETY: `key` is writable, and its value is reset to null before any destructor can run.
        let is_slot = unsafe {
            libc::pthread_key_create(&raw mut key, destructor) == 0 && {
                libc::pthread_setspecific(key, probe);
                let slot_value = read(key as usize);
                libc::pthread_setspecific(key, core::ptr::null());
                slot_value == probe.addr()
            }
        };
        is_slot.then_some(key as usize)
    };
    let (Some(bins_key), Some(state_key)) = (create_key(None), create_key(Some(on_exit))) else {
        return false;
    };
    BINS_POINTER_KEY.store(bins_key, Relaxed);
    THREAD_STATE_KEY.store(state_key, Relaxed);
    true
}

/// Makes `on_exit` run when this thread exits. Destructors run only up to the highest key set by
/// `pthread_setspecific`; after this call, direct stores to the slot suffice.
pub fn register_exit_handler() -> bool {
    let value = core::ptr::without_provenance(get_thread_state());
    // SAFETY: `create_keys` created the key, and `value` is its current value.
    unsafe {
        libc::pthread_setspecific(THREAD_STATE_KEY.load(Relaxed) as libc::pthread_key_t, value) == 0
    }
}

/// Each destructor pass clears the slot, and passes its old value to `on_exit`.
pub fn restore_thread_state(value: *mut c_void) {
    set_thread_state(value.addr());
}

#[inline(always)]
pub fn get_bins_pointer() -> usize {
    read(BINS_POINTER_KEY.load(Relaxed))
}

#[inline(always)]
pub fn set_bins_pointer(value: usize) {
    write(BINS_POINTER_KEY.load(Relaxed), value);
}

#[inline(always)]
pub fn get_thread_state() -> usize {
    read(THREAD_STATE_KEY.load(Relaxed))
}

#[inline(always)]
pub fn set_thread_state(value: usize) {
    write(THREAD_STATE_KEY.load(Relaxed), value);
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn read(slot: usize) -> usize {
    let value;
    // SAFETY: `gs` is the base of this thread's 768 slots, and `slot` is a key or `UNUSED_SLOT`.
    unsafe {
        asm!("mov {}, gs:[{} * 8]", lateout(reg) value, in(reg) slot, options(nostack, readonly, preserves_flags))
    };
    value
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn write(slot: usize, value: usize) {
    // SAFETY: `gs` is the base of this thread's slots, and `slot` is a key from `create_keys`.
    unsafe {
        asm!("mov gs:[{} * 8], {}", in(reg) slot, in(reg) value, options(nostack, preserves_flags))
    };
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn read(slot: usize) -> usize {
    // SAFETY: the array has 768 slots, and `slot` is a key or `UNUSED_SLOT`.
    unsafe { get_slot_array().add(slot).read_volatile() }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn write(slot: usize, value: usize) {
    // SAFETY: the array is this thread's, and `slot` is a key from `create_keys`.
    unsafe { get_slot_array().add(slot).write_volatile(value) }
}

/// Not `pure`: a fiber can migrate to another thread between two calls that are inlined together.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn get_slot_array() -> *mut usize {
    let register: usize;
    // SAFETY: reading `tpidrro_el0` has no side effect.
    unsafe {
        asm!("mrs {}, tpidrro_el0", out(reg) register, options(nostack, nomem, preserves_flags))
    };
    // macOS 11 stores the CPU number in the low 3 bits.
    core::ptr::with_exposed_provenance_mut(register & !7)
}
