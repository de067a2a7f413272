//! The modules in memory and their unwind tables. The loader's own list would need its lock.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tinymemmgr_protocol::profile::IDENTITY_BYTES;

use super::dwarf::{self, Context};
use super::readable;
use super::unwind_rule::UnwindRule;

pub const MAX_IMAGES: usize = 4096;

/// A loaded module. Its slices can be read for as long as it stays loaded.
#[derive(Clone, Copy)]
pub struct Image {
    /// The range of its code.
    pub start: usize,
    pub end: usize,
    /// The load bias.
    pub bias: usize,
    /// Bytes that distinguish it from any other build.
    pub identity: &'static [u8; IDENTITY_BYTES],
    /// `.eh_frame_hdr` or `__unwind_info`.
    pub index: &'static [u8],
    /// Starts at `.eh_frame`.
    pub frames: &'static [u8],
    pub may_unload: bool,
}

impl Image {
    pub fn identity_offset(&self) -> u64 {
        self.identity.as_ptr().addr().wrapping_sub(self.bias) as u64
    }

    #[cfg(target_os = "linux")]
    pub fn find_eh_frame(index: &[u8]) -> Option<usize> {
        dwarf::find_eh_frame(index)
    }

    #[cfg(target_os = "linux")]
    pub(super) fn find_rule(&self, address: usize, context: &mut Context) -> Option<UnwindRule> {
        dwarf::find_rule(self.frames, dwarf::find_entry(self.index, address)?, address, context)
    }

    #[cfg(target_os = "macos")]
    pub(super) fn find_rule(&self, address: usize, context: &mut Context) -> Option<UnwindRule> {
        use super::compact_unwind::{Entry, find_entry};
        let start = core::ptr::with_exposed_provenance(self.start);
        // SAFETY: `start..end` is the `__TEXT` segment of a loaded image.
        let text = unsafe { core::slice::from_raw_parts(start, self.end - self.start) };
        match find_entry(self.index, text, (address - self.start) as u32)? {
            Entry::UnwindRule(rule) => Some(rule),
            Entry::Dwarf(entry) => dwarf::find_rule(self.frames, entry, address, context),
        }
    }
}

/// A module that was loaded, and may have been unloaded since.
pub struct LoadedImage {
    pub image: Image,
    /// Its id in the profile.
    pub module: usize,
    identity: [u8; IDENTITY_BYTES],
}

impl LoadedImage {
    /// A module with a frame on the stack stays loaded. But other code, such as a JIT's, may occupy
    /// the addresses of one that was unloaded.
    fn is_loaded(&self) -> bool {
        let bytes = self.image.identity.as_ptr_range();
        let can_read = |address: usize| readable::find_range(address).is_some();
        !self.image.may_unload
            || can_read(bytes.start.addr())
                && can_read(bytes.end.addr() - 1)
                && *self.image.identity == self.identity
    }
}

/// An append-only list. All zeros is empty.
pub struct Images {
    /// Stored with Release once the entry is written, and loaded with Acquire.
    count: AtomicUsize,
    loaded: [UnsafeCell<MaybeUninit<LoadedImage>>; MAX_IMAGES],
}

impl Images {
    /// Calls must not overlap.
    pub fn add(&self, image: Image, module: usize) {
        let is_same =
            |(_, it): (_, &LoadedImage)| (it.image.start, it.module) == (image.start, module);
        let count = self.count.load(Relaxed);
        let overlaps =
            |(_, it): &(_, &LoadedImage)| it.image.start < image.end && image.start < it.image.end;
        if let Some(slot) = self.loaded.get(count)
            && !self.all().iter().enumerate().rfind(overlaps).is_some_and(is_same)
        {
            // SAFETY: no reader accesses an index from `count` up, and there is no other writer.
            unsafe {
                slot.get().cast::<LoadedImage>().write(LoadedImage {
                    image,
                    module,
                    identity: *image.identity,
                })
            };
            self.count.store(count + 1, Release);
        }
    }

    /// Oldest first.
    pub fn all(&self) -> &[LoadedImage] {
        // SAFETY: the first `count` entries are initialized, and never change.
        unsafe {
            core::slice::from_raw_parts(self.loaded.as_ptr().cast(), self.count.load(Acquire))
        }
    }
}

/// The index of the loaded module that has code at an address.
pub fn find(images: &[LoadedImage], address: usize) -> Option<usize> {
    let newest = images.iter().rposition(|it| (it.image.start..it.image.end).contains(&address))?;
    images[newest].is_loaded().then_some(newest)
}
