//! Tests whether memory is readable, without the risk of a fault.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "darwin.rs")]
mod os;

use core::ops::Range;

pub use self::os::record_main_thread;
use super::sampler::{self, ThreadState};

const MIN_PAGE_SIZE: usize = 4096;
/// A frame extra_offset than this from the end of the thread's stack is taken to be on another stack.
const MAX_STACK_SIZE: usize = 8 << 20;
/// Set in `lowest_probed_address` once the page below it has proved unreadable.
const PROBE_FAILED: usize = 1;

/// A readable range that includes `address`. It may change `errno`.
pub fn find_range(address: usize) -> Option<Range<usize>> {
    let page = address & MIN_PAGE_SIZE.wrapping_neg();
    get_stack_range()
        .filter(|stack| stack.contains(&address))
        .or_else(|| (page != 0 && probe_page(page)).then(|| page..page + MIN_PAGE_SIZE))
}

/// From this frame to the end of the thread's stack, or `None` on another stack, such as a fiber's.
/// Each page is probed once in the thread's life.
fn get_stack_range() -> Option<Range<usize>> {
    let state = ThreadState::from_bins(tinymemmgr_runtime::current_bins()?);
    let (lowest, end) = (&state.lowest_probed_address, os::get_stack_end());
    let start = (&raw const end).addr();
    if end.wrapping_sub(start) > MAX_STACK_SIZE {
        return None;
    }
    if lowest.get() == 0 {
        lowest.set(end.next_multiple_of(MIN_PAGE_SIZE));
    }
    while lowest.get() > start && lowest.get() & PROBE_FAILED == 0 {
        let page = lowest.get() - MIN_PAGE_SIZE;
        lowest.set(if probe_page(page) { page } else { lowest.get() | PROBE_FAILED });
    }
    (lowest.get() <= start).then_some(start..end)
}

fn probe_page(page: usize) -> bool {
    sampler::add_overhead(os::PROBE_COST_NS);
    os::is_readable(page)
}
