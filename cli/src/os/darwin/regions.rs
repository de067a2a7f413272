//! Classifies a process's footprint by its VM regions' tags, which libproc gives without a task port.

use std::ffi::c_int;
use std::mem;
use std::ops::Range;

use libc::{pid_t, proc_regionwithpathinfo};

use super::snapshot::RegionUsage;

/// Includes every address at which the pool may be, and none that libmalloc uses.
const POOL_ADDRESSES: Range<u64> = 16 << 40..64 << 40;

/// Returns `None` once the process is exiting, or if the system reports no footprint.
pub fn read_usage(pid: pid_t) -> Option<RegionUsage> {
    // SAFETY: `sysconf` has no preconditions.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let (mut usage, mut address) = (RegionUsage::default(), 0);
    while let Some(proc_regionwithpathinfo { prp_prinfo: region, prp_vip: file, .. }) =
        find_region(pid, address)
    {
        let end = region.pri_address.checked_add(region.pri_size);
        let Some(end) = end.filter(|&end| end > address) else { break };
        address = end;
        // The tags are the `VM_MEMORY_*` constants of <mach/vm_statistics.h>.
        let (kind, page_count) = match region.pri_user_tag {
            // The pool shares `VM_MEMORY_MALLOC_MEDIUM` with libmalloc, and reports its own pages.
            12 if POOL_ADDRESSES.contains(&region.pri_address) => continue,
            // libmalloc's zones.
            1..=4 | 6..=9 | 11..=13 => (&mut usage.system_heap, region.pri_pages_dirtied),
            // IOKit, Core Graphics, Core Animation, GLSL, IOSurface and IOAccelerator.
            21 | 42 | 51 | 52 | 54..=58 | 66 | 88 | 100 => {
                (&mut usage.graphics, region.pri_pages_dirtied)
            }
            30 => (&mut usage.stacks, region.pri_pages_dirtied),
            // Of a file, the footprint counts only the pages that were copied on a write.
            _ if file.vip_path[0][0] != 0 => {
                (&mut usage.files, region.pri_pages_shared_now_private)
            }
            _ => continue,
        };
        *kind += (u64::from(page_count) + u64::from(region.pri_pages_swapped_out)) * page_size;
    }
    let total = super::system::take_snapshot(pid)?.bytes;
    (total > 0).then_some(RegionUsage { total, ..usage })
}

/// Returns the first region that ends above `address`.
fn find_region(pid: pid_t, address: u64) -> Option<proc_regionwithpathinfo> {
    // SAFETY: zeros are valid for the struct, which matches the flavor and has `size` bytes.
    unsafe {
        let mut info: proc_regionwithpathinfo = mem::zeroed();
        let (buffer, size) = ((&raw mut info).cast(), size_of_val(&info) as c_int);
        let length = libc::proc_pidinfo(pid, libc::PROC_PIDREGIONPATHINFO, address, buffer, size);
        (length == size).then_some(info)
    }
}
