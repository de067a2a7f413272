//! A fake OS that tracks the state of every page, and panics if the pool violates the [`Os`] contract.
//!
//! Its memory is real but `PROT_NONE` until mapped, so a stray access crashes the test.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::{ops, ptr};

use tinymemmgr_pool::{Advice, CHUNK_SIZE, Class, Config, HUGE_PAGE_SIZE, HeapError, Mapping, Os};

const METADATA_BYTES: usize = 4 << 30;
const BLOCK_BYTES: usize = 1 << 30;
const RESERVED_BYTES: usize = METADATA_BYTES + HUGE_PAGE_SIZE + BLOCK_BYTES;
/// Fills an advised page, so that the pool can rely on neither zeros nor the old contents.
const RECLAIMED_FILL: u8 = 0xa5;

pub const LINUX: Config = Config {
    page_size: 4 << 10,
    discard_size: Some(4 << 10),
    segment_size: CHUNK_SIZE,
    advice: Advice::Lazy,
    always_huge_pages: false,
    release_delay_ms: None,
    poison: false,
};
pub const APPLE_SILICON: Config =
    Config { page_size: 16 << 10, discard_size: None, advice: Advice::Releases, ..LINUX };
pub const ROSETTA: Config = Config {
    discard_size: Some(Class::MAX_SIZE),
    segment_size: Class::MAX_SIZE,
    advice: Advice::Ignored,
    ..LINUX
};
pub const OS_CONFIGS: [Config; 6] = [
    LINUX,
    APPLE_SILICON,
    ROSETTA,
    Config { always_huge_pages: true, ..LINUX },
    Config { page_size: 64 << 10, discard_size: Some(64 << 10), ..LINUX },
    // An Intel Mac, after a fork.
    Config { page_size: 4 << 10, discard_size: Some(CHUNK_SIZE), ..APPLE_SILICON },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Map,
    Unmap,
    Discard,
    Advise,
    Reuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PageState {
    Untouched,
    Touched,
    Advised,
}

#[derive(Clone, Copy)]
struct Page {
    state: PageState,
    /// The number of live blocks that overlap the page.
    live_count: u32,
    /// When a block in the page was last freed.
    last_free_time: Option<u64>,
}

#[derive(Default)]
struct OsState {
    /// Every mapped page, by address.
    pages: BTreeMap<usize, Page>,
    calls: Vec<Call>,
    /// The indices in `calls` that fail.
    failing: ops::Range<usize>,
    failed_calls: Vec<Call>,
    /// The minimum idle time of any discarded page.
    min_discard_age_ms: Option<u64>,
}

pub struct FakeOs {
    pub config: Config,
    reserved: usize,
    clock_ms: AtomicU64,
    state: Mutex<OsState>,
}

impl FakeOs {
    pub fn new(config: Config) -> Self {
        // SAFETY: without `MAP_FIXED`, `mmap` replaces nothing.
        let reserved = unsafe { map(0, RESERVED_BYTES, libc::PROT_NONE, 0) };
        Self { config, reserved, clock_ms: AtomicU64::new(0), state: Mutex::default() }
    }

    pub fn base(&self) -> usize {
        (self.reserved + METADATA_BYTES).next_multiple_of(HUGE_PAGE_SIZE)
    }

    pub fn advance_clock(&self, ms: u64) {
        self.clock_ms.fetch_add(ms, Relaxed);
    }

    /// Makes the calls at `indices` fail, counting the next call as 0.
    pub fn inject_failures(&self, indices: ops::Range<usize>) {
        let mut state = self.lock_state();
        let call_count = state.calls.len();
        state.failing = indices.start + call_count..indices.end.saturating_add(call_count);
    }

    pub fn get_calls(&self) -> Vec<Call> {
        self.lock_state().calls.clone()
    }

    pub fn has_failed(&self, call: Call) -> bool {
        self.lock_state().failed_calls.contains(&call)
    }

    /// Returns the minimum idle time of the pages discarded since the last call.
    pub fn take_min_discard_age_ms(&self) -> Option<u64> {
        self.lock_state().min_discard_age_ms.take()
    }

    /// The size of the pages that have held a live block, and are neither discarded nor advised.
    pub fn touched_bytes(&self) -> usize {
        let state = self.lock_state();
        let touched = state.pages.values().filter(|page| page.state == PageState::Touched);
        touched.count() * self.config.page_size
    }

    /// Records a live block of `bytes` at `start`.
    pub fn pin(&self, start: usize, bytes: usize) {
        self.for_each_page(&mut self.lock_state(), start, bytes, |page| {
            // With lazy advice, a write cancels it without `reuse`.
            let is_usable = page.state != PageState::Advised || self.config.advice == Advice::Lazy;
            assert!(is_usable, "block {start:#x} is in an advised page");
            *page = Page { state: PageState::Touched, live_count: page.live_count + 1, ..*page };
        });
    }

    pub fn unpin(&self, start: usize, bytes: usize) {
        self.for_each_page(&mut self.lock_state(), start, bytes, |page| {
            *page = Page {
                live_count: page.live_count - 1,
                last_free_time: Some(self.now_ms()),
                ..*page
            };
        });
    }

    fn lock_state(&self) -> MutexGuard<'_, OsState> {
        self.state.lock().unwrap()
    }

    fn iter_page_addresses(
        &self,
        start: usize,
        bytes: usize,
    ) -> impl Iterator<Item = usize> + use<> {
        (start - start % self.config.page_size..start + bytes).step_by(self.config.page_size)
    }

    fn for_each_page(
        &self,
        state: &mut OsState,
        start: usize,
        bytes: usize,
        mut update: impl FnMut(&mut Page),
    ) {
        for address in self.iter_page_addresses(start, bytes) {
            update(state.pages.get_mut(&address).expect("the page is not mapped"));
        }
    }

    /// Checks alignment and logs `call`. Returns the state, or `None` if the call must fail.
    fn begin_call(
        &self,
        call: Call,
        start: *mut u8,
        bytes: usize,
    ) -> Option<MutexGuard<'_, OsState>> {
        let alignment = match call {
            Call::Discard => self.config.discard_size.expect("discard_size is None"),
            Call::Reuse => self.config.page_size.min(16 << 10),
            _ => self.config.page_size,
        };
        let is_aligned = bytes > 0 && (start.addr() | bytes).is_multiple_of(alignment);
        assert!(is_aligned, "{call:?} of {bytes} bytes at {start:p} is not aligned to {alignment}");
        let mut state = self.lock_state();
        let should_fail = call != Call::Reuse && state.failing.contains(&state.calls.len());
        state.calls.push(call);
        if should_fail && !state.failed_calls.contains(&call) {
            state.failed_calls.push(call);
        }
        (!should_fail).then_some(state)
    }

    /// Simulates a call that may destroy page contents, and sets the pages to `new_state`.
    fn clobber_pages(
        &self,
        call: Call,
        start: *mut u8,
        bytes: usize,
        new_state: PageState,
    ) -> bool {
        let Some(mut state) = self.begin_call(call, start, bytes) else { return false };
        let mut min_age_ms = state.min_discard_age_ms;
        self.for_each_page(&mut state, start.addr(), bytes, |page| {
            assert_eq!(page.live_count, 0, "{call:?} at {start:p} destroys a live block");
            let is_paired = new_state != PageState::Advised || page.state != new_state;
            assert!(is_paired || self.config.advice == Advice::Lazy, "{start:p} is advised twice");
            if let (Call::Discard, Some(last_free_time)) = (call, page.last_free_time) {
                min_age_ms = min_age_ms.into_iter().chain([self.now_ms() - last_free_time]).min();
            }
            page.state = new_state;
        });
        state.min_discard_age_ms = min_age_ms;
        true
    }
}

// SAFETY: `map` enables only unused parts of our reservation, and the other methods affect only the
// range in their arguments.
unsafe impl Os for &FakeOs {
    fn config(self) -> Config {
        self.config
    }

    fn map(self, start: *mut u8, bytes: usize, _: Mapping) -> bool {
        let Some(mut state) = self.begin_call(Call::Map, start, bytes) else { return false };
        let addresses = start.addr()..start.addr() + bytes;
        let is_reserved =
            addresses.start >= self.reserved && addresses.end <= self.base() + BLOCK_BYTES;
        assert!(is_reserved, "{start:p} is outside the reservation");
        if state.pages.range(addresses).next().is_some() {
            return false;
        }
        let untouched = Page { state: PageState::Untouched, live_count: 0, last_free_time: None };
        state.pages.extend(
            self.iter_page_addresses(start.addr(), bytes).map(|address| (address, untouched)),
        );
        // SAFETY: the range is inside our reservation, and has no mapped page.
        unsafe { map(start.addr(), bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_FIXED) };
        true
    }

    unsafe fn unmap(self, start: *mut u8, bytes: usize) -> bool {
        let is_done = self.clobber_pages(Call::Unmap, start, bytes, PageState::Untouched);
        if is_done {
            let mut state = self.lock_state();
            self.iter_page_addresses(start.addr(), bytes)
                .for_each(|address| _ = state.pages.remove(&address));
            // SAFETY: `clobber_pages` checked that the pages are mapped and hold no live block.
            unsafe { map(start.addr(), bytes, libc::PROT_NONE, libc::MAP_FIXED) };
        }
        is_done
    }

    unsafe fn discard(self, start: *mut u8, bytes: usize) -> bool {
        let is_done = self.clobber_pages(Call::Discard, start, bytes, PageState::Untouched);
        if is_done {
            // SAFETY: `clobber_pages` checked that the pages are mapped and hold no live block.
            unsafe { start.write_bytes(0, bytes) };
        }
        is_done
    }

    unsafe fn advise_free(self, start: *mut u8, bytes: usize) -> bool {
        assert_ne!(self.config.advice, Advice::Ignored, "advise_free with Advice::Ignored");
        let is_done = self.clobber_pages(Call::Advise, start, bytes, PageState::Advised);
        if is_done {
            // SAFETY: `clobber_pages` checked that the pages are mapped and hold no live block.
            unsafe { start.write_bytes(RECLAIMED_FILL, bytes) };
        }
        is_done
    }

    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "the pool passes only mapped pages")]
    fn reuse(self, start: *mut u8, bytes: usize) {
        let mut state = self.begin_call(Call::Reuse, start, bytes).expect("reuse is infallible");
        if self.config.advice == Advice::Releases {
            self.for_each_page(&mut state, start.addr(), bytes, |page| {
                assert_eq!(
                    page.state,
                    PageState::Advised,
                    "reuse at {start:p} without prior advice"
                );
                page.state = PageState::Untouched;
            });
        }
        // SAFETY: the pool calls `reuse` only on mapped pages that hold no live block.
        let contents = unsafe { std::slice::from_raw_parts(start, bytes) };
        assert!(
            is_filled_with(contents, RECLAIMED_FILL),
            "an advised page at {start:p} was written to"
        );
    }

    fn may_map_ahead(self) -> bool {
        self.config.advice == Advice::Lazy && !self.is_address_space_scarce()
    }

    fn is_address_space_scarce(self) -> bool {
        self.config.page_size == 64 << 10
    }

    fn now_ms(self) -> u64 {
        self.clock_ms.load(Relaxed)
    }

    fn abort_with_error(self, fault: HeapError) -> ! {
        std::panic::resume_unwind(Box::new(fault))
    }
}

impl Drop for FakeOs {
    fn drop(&mut self) {
        // SAFETY: the pool borrows `self`, so nothing uses the reservation any more.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.reserved), RESERVED_BYTES) };
    }
}

pub fn is_filled_with(bytes: &[u8], value: u8) -> bool {
    // A slice comparison is a `memcmp`, which is fast even in a debug build.
    bytes[0] == value && bytes[1..] == bytes[..bytes.len() - 1]
}

/// # Safety
/// If `flags` has `MAP_FIXED`, the range at `address` is not in use.
unsafe fn map(address: usize, bytes: usize, protection: i32, flags: i32) -> usize {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
    let address = ptr::without_provenance_mut(address);
    // SAFETY: only `MAP_FIXED` replaces memory, and then the range is not in use.
    let mapped = unsafe { libc::mmap(address, bytes, protection, flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    mapped.expose_provenance()
}
