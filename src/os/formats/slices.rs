//! The architectures of a Mach-O file, which determine whether a program can load a library.

use core::ffi::c_char;

use object::LittleEndian as LE;
use object::macho::{self, MachHeader64};
use tinymemmgr_protocol::fat_header::parse_fat_header;

/// A bit set of the architectures that macOS 11 and later can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArchSet(u8);

impl ArchSet {
    const NONE: Self = Self(0);
    const X86_64: Self = Self(1);
    const ARM64: Self = Self(2);
    const ARM64E: Self = Self(4);
    const CURRENT: Self = if cfg!(target_arch = "x86_64") { Self::X86_64 } else { Self::ARM64 };

    /// Returns the empty set for a script or an unreadable file.
    ///
    /// # Safety
    /// `path` is a valid argument of `open`.
    pub unsafe fn from_file(path: *const c_char) -> Self {
        let mut header = [0u8; 256];
        // SAFETY: `path` is valid for `open`, and `header` is writable for `header.len()` bytes.
        let length = unsafe {
            let descriptor = libc::open(path, libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK);
            if descriptor < 0 {
                return Self::NONE;
            }
            let length = libc::pread(descriptor, header.as_mut_ptr().cast(), header.len(), 0);
            libc::close(descriptor);
            length.max(0) as usize
        };
        Self::from_header(&header[..length]).unwrap_or(Self::NONE)
    }

    /// Returns the architectures as which a child with these slices may run. The child of a native
    /// process is native unless its parent sets a preference, but the kernel prefers arm64e to
    /// arm64.
    pub fn get_candidates(self, has_preference: bool, is_native: fn() -> bool) -> Self {
        let inherits_arch = !has_preference
            && self.contains(Self::CURRENT)
            && !self.contains(Self::ARM64E)
            && is_native();
        if inherits_arch { Self::CURRENT } else { self }
    }

    /// Whether a library with these slices loads in a program that runs as any of `candidates`.
    pub fn is_loadable_in(self, candidates: Self) -> bool {
        candidates != Self::NONE && self.contains(candidates)
    }

    fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    fn from_header(bytes: &[u8]) -> Option<Self> {
        if let Some(table) = parse_fat_header(bytes) {
            let sets = table.map(|arch| Self::from_cpu(arch.cpu_type, arch.cpu_subtype));
            return sets.reduce(|union, set| Self(union.0 | set.0));
        }
        let (thin, _) = object::pod::from_bytes::<MachHeader64<LE>>(bytes).ok()?;
        (thin.magic.get(object::BigEndian) == macho::MH_CIGAM_64)
            .then(|| Self::from_cpu(thin.cputype.get(LE), thin.cpusubtype.get(LE)))
    }

    fn from_cpu(cpu: u32, subtype: u32) -> Self {
        match (cpu, subtype & !macho::CPU_SUBTYPE_MASK) {
            (macho::CPU_TYPE_X86_64, _) => Self::X86_64,
            (macho::CPU_TYPE_ARM64, ..=macho::CPU_SUBTYPE_ARM64_V8) => Self::ARM64,
            (macho::CPU_TYPE_ARM64, _) => Self::ARM64E,
            _ => Self::NONE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use macho::{CPU_SUBTYPE_ARM64E, CPU_TYPE_ARM64, CPU_TYPE_X86, CPU_TYPE_X86_64};
    use std::vec::Vec;

    const UNIVERSAL: ArchSet = ArchSet(ArchSet::X86_64.0 | ArchSet::ARM64.0);

    #[test]
    fn a_thin_header_distinguishes_arm64e_from_arm64() {
        let slices = |subtype| {
            let words = [macho::MH_MAGIC_64, CPU_TYPE_ARM64, subtype, 0, 0, 0, 0, 0];
            ArchSet::from_header(words.map(u32::to_le_bytes).as_flattened())
        };
        assert_eq!([0, 1].map(slices), [Some(ArchSet::ARM64); 2]);
        assert_eq!(slices(CPU_SUBTYPE_ARM64E | 1 << 31), Some(ArchSet::ARM64E));
    }

    #[test]
    fn a_fat_header_lists_its_slices_and_a_script_has_none() {
        let entries = [CPU_TYPE_X86, CPU_TYPE_X86_64, CPU_TYPE_ARM64].map(|cpu| [cpu, 0, 0, 0, 0]);
        let words = [&[macho::FAT_MAGIC, 3], entries.as_flattened()].concat();
        let header: Vec<u8> = words.into_iter().flat_map(u32::to_be_bytes).collect();
        assert_eq!(ArchSet::from_header(&header), Some(UNIVERSAL));
        assert_eq!(ArchSet::from_header(&header[..header.len() - 1]), None);
        assert_eq!(ArchSet::from_header(b"#!/bin/sh\nexec game\n"), None);
    }

    #[test]
    fn a_library_must_have_every_slice_that_the_child_may_run_as() {
        let is_loadable = |child: ArchSet, has_preference, is_native: fn() -> bool| {
            ArchSet::CURRENT.is_loadable_in(child.get_candidates(has_preference, is_native))
        };
        assert!(is_loadable(UNIVERSAL, false, || true));
        assert!(!is_loadable(UNIVERSAL, true, || true));
        assert!(!is_loadable(UNIVERSAL, false, || false));
        assert!(!is_loadable(ArchSet(UNIVERSAL.0 | ArchSet::ARM64E.0), false, || true));
        assert!(!is_loadable(ArchSet::NONE, false, || true));
    }
}
