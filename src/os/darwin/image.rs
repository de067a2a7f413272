//! A loaded Mach-O image: its imports and its exports.

use core::ffi::{CStr, c_char};
use core::ptr::{from_ref, with_exposed_provenance_mut};

use mach2::vm_prot::VM_PROT_WRITE;
use object::LittleEndian as LE;
use object::macho::{self, LoadCommand};
use object::pod::{Pod, from_bytes};
use tinymemmgr_protocol::modules::is_apple_library;

use crate::os::formats::export_trie;
use crate::profile;

pub type Header = macho::MachHeader64<LE>;
type Segment = macho::SegmentCommand64<LE>;
type Section = macho::Section64<LE>;

/// The commands that an import's library ordinal counts.
const DYLIB_COMMANDS: [u32; 5] = [
    macho::LC_LOAD_DYLIB,
    macho::LC_LOAD_WEAK_DYLIB,
    macho::LC_REEXPORT_DYLIB,
    macho::LC_LAZY_LOAD_DYLIB,
    macho::LC_LOAD_UPWARD_DYLIB,
];

/// A word that may hold an imported function's address.
pub struct ImportSlot {
    pub pointer: *mut usize,
    /// Its entry in the indirect symbol table, if it is bound at its first call.
    lazy_entry: Option<usize>,
}

/// An executable or library. Invariant: it is loaded and bound.
#[derive(Clone, Copy)]
pub struct Image {
    header: &'static Header,
    slide: usize,
    pub path: &'static [u8],
}

impl Image {
    /// # Safety
    /// `header` and `slide` are from dyld, and the image stays loaded while the result is used.
    pub unsafe fn new(header: *const Header, slide: isize) -> Option<Self> {
        // SAFETY: `header` is a loaded image's, and dyld keeps its path for as long as it is loaded.
        unsafe {
            let mut info: libc::Dl_info = core::mem::zeroed();
            let is_known = libc::dladdr(header.cast(), &raw mut info) != 0;
            let path = is_known.then_some(info.dli_fname).filter(|path| !path.is_null())?;
            let path = CStr::from_ptr(path).to_bytes();
            Some(Self { header: header.as_ref()?, slide: slide as usize, path })
        }
    }

    /// Whether the image is part of macOS. Those images share their import tables, or call each
    /// other without one.
    pub fn is_system(self) -> bool {
        self.has_flag(macho::MH_DYLIB_IN_CACHE) || is_apple_library(self.path)
    }

    pub fn contains(self, address: usize) -> bool {
        let offset = address.wrapping_sub(self.slide) as u64;
        let mut mapped = self.iter_segments().filter(|segment| segment.initprot.get(LE) != 0);
        mapped.any(|segment| offset.wrapping_sub(segment.vmaddr.get(LE)) < segment.vmsize.get(LE))
    }

    /// Returns the address range, UUID and unwind tables that the profiler needs.
    pub fn to_profile_image(self, may_unload: bool) -> Option<profile::Image> {
        let text = self.find_segment(b"__TEXT")?;
        let get_section = |name: &[u8]| {
            let section =
                get_sections(text).iter().find(|section| is_named(&section.sectname, name))?;
            let start = with_exposed_provenance_mut(self.add_slide(section.addr.get(LE)));
            // SAFETY: dyld has mapped the section's `size` bytes at `start`.
            Some(unsafe { core::slice::from_raw_parts(start, section.size.get(LE) as usize) })
        };
        let uuid = self
            .find_command::<macho::UuidCommand<LE>>(&[macho::LC_UUID])
            .map(|command| &command.uuid);
        Some(profile::Image {
            start: self.start(),
            end: self.start() + text.vmsize.get(LE) as usize,
            bias: self.start(),
            identity: uuid.or(object::pod::bytes_of(self.header).first_chunk())?,
            index: get_section(b"__unwind_info").unwrap_or_default(),
            frames: get_section(b"__eh_frame").unwrap_or_default(),
            may_unload,
        })
    }

    /// The import tables, and the initialized data, where a program keeps pointers to functions.
    pub fn iter_import_slots(self) -> impl Iterator<Item = ImportSlot> {
        let sections = self.iter_writable_sections().filter(|section| {
            matches!(
                get_section_type(section),
                macho::S_NON_LAZY_SYMBOL_POINTERS | macho::S_LAZY_SYMBOL_POINTERS
            ) || is_named(&section.sectname, b"__data")
                || is_named(&section.sectname, b"__const")
        });
        sections.flat_map(move |section| {
            let is_lazy = get_section_type(section) == macho::S_LAZY_SYMBOL_POINTERS;
            let first_entry = section.reserved1.get(LE) as usize;
            self.iter_words(section).enumerate().map(move |(index, pointer)| ImportSlot {
                pointer,
                lazy_entry: is_lazy.then_some(first_entry + index),
            })
        })
    }

    /// The addresses of the functions that the image interposes on.
    pub fn iter_replacees(self) -> impl Iterator<Item = usize> {
        let tables = self.iter_writable_sections().filter(|section| {
            get_section_type(section) == macho::S_INTERPOSING
                || is_named(&section.sectname, b"__interpose")
        });
        let words = tables.flat_map(move |section| self.iter_words(section).skip(1).step_by(2));
        // SAFETY: the word is in a loaded section.
        words.map(|word| unsafe { word.read() })
    }

    /// The name of the function that a lazy slot imports from one of Apple's libraries.
    pub fn get_lazy_system_import(self, slot: &ImportSlot) -> Option<&'static CStr> {
        let entry = slot.lazy_entry.filter(|_| self.has_flag(macho::MH_TWOLEVEL))?;
        let symbols: &macho::SymtabCommand<LE> = self.find_command(&[macho::LC_SYMTAB])?;
        let dynamic: &macho::DysymtabCommand<LE> = self.find_command(&[macho::LC_DYSYMTAB])?;
        let entry = (entry < dynamic.nindirectsyms.get(LE) as usize).then_some(entry)?;
        let indirect = self.get_linkedit_pointer::<u32>(dynamic.indirectsymoff.get(LE))?;
        let table = self.get_linkedit_pointer::<macho::Nlist64<LE>>(symbols.symoff.get(LE))?;
        let strings = self.get_linkedit_pointer::<c_char>(symbols.stroff.get(LE))?;
        // SAFETY: dyld has checked that the tables and the library's name are in the image, and the
        // indices are checked here.
        unsafe {
            let index = indirect.add(entry).read_unaligned();
            let index = (index < symbols.nsyms.get(LE)).then_some(index as usize)?;
            let symbol = table.add(index).read_unaligned();
            let ordinal = usize::from(symbol.n_desc.get(LE) >> 8);
            let mut libraries = self.iter_commands::<macho::DylibCommand<LE>>(&DYLIB_COMMANDS);
            let library = libraries.nth(ordinal.checked_sub(1)?)?;
            let path = from_ref(library).addr() + library.dylib.name.offset.get(LE) as usize;
            let path = CStr::from_ptr(with_exposed_provenance_mut(path));
            let name = strings.add(symbol.n_strx.get(LE) as usize);
            (is_apple_library(path.to_bytes()) && name.read() == b'_' as c_char)
                .then(|| CStr::from_ptr(name.add(1)))
        }
    }

    /// The address of a function that the image defines and exports.
    pub fn find_export(self, name: &CStr) -> Option<usize> {
        let trie_command =
            self.find_command::<macho::LinkeditDataCommand<LE>>(&[macho::LC_DYLD_EXPORTS_TRIE]);
        let (offset, size) =
            trie_command.map(|command| (command.dataoff, command.datasize)).or_else(|| {
                let info: &macho::DyldInfoCommand<LE> =
                    self.find_command(&[macho::LC_DYLD_INFO, macho::LC_DYLD_INFO_ONLY])?;
                Some((info.export_off, info.export_size))
            })?;
        let start = self.get_linkedit_pointer(offset.get(LE))?;
        // SAFETY: dyld has checked that the trie is in the image.
        let trie = unsafe { core::slice::from_raw_parts(start, size.get(LE) as usize) };
        Some(self.start() + export_trie::find_function_offset(trie, name)?)
    }

    fn start(self) -> usize {
        from_ref(self.header).addr()
    }

    /// Converts a link-time address to its run-time address.
    fn add_slide(self, address: u64) -> usize {
        (address as usize).wrapping_add(self.slide)
    }

    fn has_flag(self, flag: u32) -> bool {
        self.header.flags.get(LE) & flag != 0
    }

    /// The load commands of the given kinds, whose structure is `T`.
    fn iter_commands<T: Pod>(self, kinds: &[u32]) -> impl Iterator<Item = &'static T> {
        let first = with_exposed_provenance_mut::<u8>(self.start() + size_of::<Header>());
        // SAFETY: dyld has checked that the commands follow the header, and have that size.
        let mut rest: &[u8] =
            unsafe { core::slice::from_raw_parts(first, self.header.sizeofcmds.get(LE) as usize) };
        let all = (0..self.header.ncmds.get(LE)).map_while(move |_| {
            let (command, _) = from_bytes::<LoadCommand<LE>>(rest).ok()?;
            Some((command.cmd.get(LE), rest.split_off(..command.cmdsize.get(LE) as usize)?))
        });
        let matching = all.filter(|(kind, _)| kinds.contains(kind));
        matching.filter_map(|(_, bytes)| Some(from_bytes(bytes).ok()?.0))
    }

    fn find_command<T: Pod>(self, kinds: &[u32]) -> Option<&'static T> {
        self.iter_commands(kinds).next()
    }

    fn iter_segments(self) -> impl Iterator<Item = &'static Segment> {
        self.iter_commands(&[macho::LC_SEGMENT_64])
    }

    fn find_segment(self, name: &[u8]) -> Option<&'static Segment> {
        self.iter_segments().find(|segment| is_named(&segment.segname, name))
    }

    /// The sections of the segments that dyld has written to.
    fn iter_writable_sections(self) -> impl Iterator<Item = &'static Section> {
        let segments = self
            .iter_segments()
            .filter(|segment| segment.initprot.get(LE) & VM_PROT_WRITE as u32 != 0);
        segments.flat_map(get_sections)
    }

    fn iter_words(self, section: &Section) -> impl Iterator<Item = *mut usize> {
        let (start, size) = (self.add_slide(section.addr.get(LE)), size_of::<usize>());
        let indices = start.div_ceil(size)..(start + section.size.get(LE) as usize) / size;
        indices.map(move |index| with_exposed_provenance_mut(index * size))
    }

    /// Converts the file offset of a table in `__LINKEDIT` to its run-time address.
    fn get_linkedit_pointer<T>(self, file_offset: u32) -> Option<*const T> {
        let segment = self.find_segment(b"__LINKEDIT")?;
        let offset = u64::from(file_offset).checked_sub(segment.fileoff.get(LE))?;
        Some(with_exposed_provenance_mut::<T>(self.add_slide(segment.vmaddr.get(LE) + offset)))
    }
}

fn get_sections(segment: &'static Segment) -> &'static [Section] {
    let first = with_exposed_provenance_mut(from_ref(segment).addr() + size_of::<Segment>());
    // SAFETY: `nsects` section headers follow a segment's load command.
    unsafe { core::slice::from_raw_parts(first, segment.nsects.get(LE) as usize) }
}

fn get_section_type(section: &Section) -> u32 {
    section.flags.get(LE) & macho::SECTION_TYPE
}

fn is_named(field: &[u8; 16], name: &[u8]) -> bool {
    field.split(|&byte| byte == 0).next() == Some(name)
}
