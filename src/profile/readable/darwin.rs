use mach2::kern_return::KERN_SUCCESS;
use mach2::traps::mach_task_self;
use mach2::vm::mach_vm_read_overwrite;

/// An estimate, not measured on a Mac.
pub const PROBE_COST_NS: u64 = 1000;

pub fn record_main_thread() {}

pub fn get_stack_end() -> usize {
    // SAFETY: the thread is the caller, for which the function takes no lock.
    unsafe { libc::pthread_get_stackaddr_np(libc::pthread_self()) }.addr()
}

pub fn is_readable(page: usize) -> bool {
    let (mut byte, mut size) = (0u8, 0);
    let buffer = (&raw mut byte).expose_provenance() as u64;
    // SAFETY: the kernel writes only to `byte` and `size`.
    unsafe {
        mach_vm_read_overwrite(mach_task_self(), page as u64, 1, buffer, &mut size) == KERN_SUCCESS
    }
}
