//! This process's kernel flags.

const P_AFFINITY: u32 = 0x1_0000;
const P_TRANSLATED: u32 = 0x2_0000;

/// Returns whether the process runs under Rosetta.
pub fn is_translated() -> bool {
    get_process_flags().is_some_and(|flags| flags & P_TRANSLATED != 0)
}

/// Returns whether the process neither runs under Rosetta nor has inherited a preference for it.
pub fn is_native() -> bool {
    get_process_flags().is_some_and(|flags| flags & (P_AFFINITY | P_TRANSLATED) == 0)
}

fn get_process_flags() -> Option<u32> {
    /// `struct kinfo_proc`.
    #[repr(C)]
    struct KinfoProc {
        leading_fields: [u64; 4],
        flags: u32,
        trailing_fields: [u32; 153],
    }
    const _: () = assert!(size_of::<KinfoProc>() == 648);

    let (mut process, mut size) = (
        KinfoProc { leading_fields: [0; 4], flags: 0, trailing_fields: [0; 153] },
        size_of::<KinfoProc>(),
    );
    // SAFETY: `name` has `length` elements, and `out` has `size` writable bytes.
    let status = unsafe {
        let mut name = [libc::CTL_KERN, libc::KERN_PROC, libc::KERN_PROC_PID, libc::getpid()];
        let (length, out) = (name.len() as u32, (&raw mut process).cast());
        libc::sysctl(name.as_mut_ptr(), length, out, &raw mut size, core::ptr::null_mut(), 0)
    };
    (status == 0).then_some(process.flags)
}
