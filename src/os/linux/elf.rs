//! The loaded ELF objects and their dynamic symbols.
//!
//! `dlsym` is unusable here: it allocates, it overwrites the program's `dlerror` state, and game
//! overlays interpose it.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::ControlFlow;
use core::ptr::{NonNull, with_exposed_provenance_mut};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Phdr, Elf64_Sym};
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, Rela64};

use crate::os::formats::hash_table;
use crate::profile::Image;

/// The relocation types that store a symbol's address: in a PLT slot, which may be bound lazily, in
/// a GOT entry, and in a variable's initial value.
const ADDRESS_RELOCATIONS: [u32; 3] = if cfg!(target_arch = "x86_64") {
    [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT, elf::R_X86_64_64]
} else {
    [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT, elf::R_AARCH64_ABS64]
};
/// The type and owner fields of the `NT_GNU_BUILD_ID` note, which directly precede the build ID.
const BUILD_ID_NOTE: &[u8] = &[elf::NT_GNU_BUILD_ID as u8, 0, 0, 0, b'G', b'N', b'U', 0];

/// A relocated word in which the loader stores a symbol's address.
pub struct Import {
    pub name: &'static CStr,
    pub slot: *mut usize,
    /// Whether it is a PLT slot, which the loader may leave unbound until the first call.
    pub is_jump_slot: bool,
    /// The symbol's `st_value`. In a non-PIE executable, that of an imported function can be a PLT
    /// stub, which is then the function's canonical address in every object.
    pub symbol_value: usize,
}

/// An executable or library. Invariant: it is still loaded.
#[derive(Clone, Copy)]
pub struct Object {
    /// The load bias: the difference between run-time and link-time addresses.
    pub base: usize,
    name: *const c_char,
    /// `dlpi_adds`: the number of objects loaded so far, including those since unloaded.
    pub load_count: u64,
    segments: &'static [Elf64_Phdr],
}

/// Calls `visit` for each object in load order, which is the symbol lookup order, until it breaks.
/// Only an object that was loaded at startup may be used after its `visit` call returns.
pub fn for_each_object<V: FnMut(Object) -> ControlFlow<()>>(mut visit: V) {
    unsafe extern "C" fn call_visitor<V: FnMut(Object) -> ControlFlow<()>>(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: `info` describes a loaded object, and `visit` is the `V` passed below.
        unsafe {
            let segments =
                core::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            let (base, load_count) = ((*info).dlpi_addr as usize, (*info).dlpi_adds);
            (*visit.cast::<V>())(Object { base, name: (*info).dlpi_name, load_count, segments })
                .is_break()
                .into()
        }
    }
    // SAFETY: `call_visitor::<V>` receives a pointer to a `V` that outlives the call.
    unsafe { get_dl_iterate_phdr()(Some(call_visitor::<V>), (&raw mut visit).cast()) };
}

type PhdrCallback = unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, *mut c_void) -> c_int;
type DlIteratePhdr = unsafe extern "C" fn(Option<PhdrCallback>, *mut c_void) -> c_int;

/// Returns libc's `dl_iterate_phdr`, bypassing any interposer: ThreadSanitizer intercepts it, and
/// allocates before its interceptor is initialized.
fn get_dl_iterate_phdr() -> DlIteratePhdr {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        // An interposed `dladdr` may allocate and re-enter this function, so store a default first.
        ADDRESS.store((libc::dl_iterate_phdr as *const ()).addr(), Relaxed);
        find_libc_dl_iterate_phdr().inspect(|&address| ADDRESS.store(address, Relaxed));
    }
    // SAFETY: `ADDRESS` holds libc's `dl_iterate_phdr` or an interposer with the same signature.
    unsafe { core::mem::transmute::<usize, DlIteratePhdr>(ADDRESS.load(Relaxed)) }
}

#[cold]
fn find_libc_dl_iterate_phdr() -> Option<usize> {
    // SAFETY: `dladdr` does not dereference its argument. A loaded object starts with its ELF
    // header, and its `e_phnum` program headers are mapped at `e_phoff`.
    unsafe {
        let mut info: libc::Dl_info = core::mem::zeroed();
        let is_found = libc::dladdr(libc::getauxval as *const _, &raw mut info) != 0;
        let header = info.dli_fbase.cast::<libc::Elf64_Ehdr>().as_ref();
        let header = header.filter(|header| is_found && header.e_type == elf::ET_DYN)?;
        let headers = info.dli_fbase.byte_add(header.e_phoff as usize).cast();
        let segments = core::slice::from_raw_parts(headers, header.e_phnum.into());
        let library =
            Object { base: info.dli_fbase.addr(), name: info.dli_fname, load_count: 0, segments };
        library.find_function(c"dl_iterate_phdr")
    }
}

/// Like [`for_each_object`], without an early exit.
pub fn for_all_objects(mut visit: impl FnMut(Object)) {
    for_each_object(|object| {
        visit(object);
        ControlFlow::Continue(())
    });
}

/// Returns the first object in load order that satisfies `predicate`. The lifetime rule of
/// [`for_each_object`] applies.
pub fn find_object(mut predicate: impl FnMut(Object) -> bool) -> Option<Object> {
    let mut found = None;
    for_each_object(|object| {
        found = predicate(object).then_some(object);
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    found
}

/// Whether the symbol's value is a resolver that returns the function's address.
pub fn is_ifunc(symbol: &Elf64_Sym) -> bool {
    symbol.st_info & 0xf == elf::STT_GNU_IFUNC
}

impl Object {
    /// Empty for the executable.
    pub fn path(self) -> &'static [u8] {
        // SAFETY: the loader's name for a loaded object is a C string.
        unsafe { CStr::from_ptr(self.name) }.to_bytes()
    }

    /// Whether a `DT_NEEDED` entry has the file name of `library`.
    pub fn depends_on(self, library: Object) -> bool {
        let file_name = |path| <[u8]>::rsplit(path, |&byte| byte == b'/').next();
        let Some(strings) = self.get_table::<c_char>(elf::DT_STRTAB) else { return false };
        self.iter_dynamic_values(elf::DT_NEEDED).any(|offset| {
            // SAFETY: a `DT_NEEDED` value is the offset of a C string in `DT_STRTAB`.
            let needed = unsafe { CStr::from_ptr(strings.add(offset).as_ptr()) };
            file_name(needed.to_bytes()) == file_name(library.path())
        })
    }

    /// Iterates over the aligned address relocations that have no addend.
    pub fn iter_imports(self) -> impl Iterator<Item = Import> {
        self.iter_imports_in(&[(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)])
    }

    /// Iterates over the PLT slots, which are used only for calls.
    pub fn iter_plt_imports(self) -> impl Iterator<Item = Import> {
        self.iter_imports_in(&[(elf::DT_JMPREL, elf::DT_PLTRELSZ)])
            .filter(|import| import.is_jump_slot)
    }

    fn iter_imports_in(self, tables: &[(i64, i64)]) -> impl Iterator<Item = Import> {
        let relocations = tables.iter().filter_map(move |&(start, size)| {
            let count = self.get_dynamic_value(size)? / size_of::<Rela64<LE>>();
            // SAFETY: the table at tag `start` is mapped and has `count` entries.
            Some(unsafe { core::slice::from_raw_parts(self.get_table(start)?.as_ptr(), count) })
        });
        let (symbols, strings) =
            (self.get_table::<Elf64_Sym>(elf::DT_SYMTAB), self.get_table(elf::DT_STRTAB));
        relocations.flatten().filter_map(move |relocation: &Rela64<LE>| {
            let (kind, index) = (relocation.r_type(LE, false), relocation.r_sym(LE, false));
            let kind_index = ADDRESS_RELOCATIONS.iter().position(|&expected| expected == kind)?;
            let address = self.base + relocation.r_offset.get(LE) as usize;
            let slot = with_exposed_provenance_mut::<usize>(address);
            // SAFETY: a loaded relocation's `index` is within `DT_SYMTAB`, and `st_name` is the
            // offset of a C string in `DT_STRTAB`.
            let (name, symbol_value) = unsafe {
                let symbol = symbols?.add(index as usize).read();
                let name = CStr::from_ptr(strings?.add(symbol.st_name as usize).as_ptr());
                (name, symbol.st_value as usize)
            };
            let import = Import { name, slot, is_jump_slot: kind_index == 0, symbol_value };
            (slot.is_aligned() && relocation.r_addend.get(LE) == 0).then_some(import)
        })
    }

    /// Returns the `PT_LOAD` segment that contains `address`.
    pub fn find_segment(self, address: usize) -> Option<&'static Elf64_Phdr> {
        let offset = address.wrapping_sub(self.base) as u64;
        self.segments.iter().find(|segment| {
            segment.p_type == libc::PT_LOAD
                && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        })
    }

    /// Returns the code range, build ID and unwind tables for the heap profiler.
    pub fn describe_image(self, may_unload: bool) -> Option<Image> {
        let segments_of_type =
            |kind| self.segments.iter().filter(move |segment| segment.p_type == kind);
        let code_segments =
            || segments_of_type(libc::PT_LOAD).filter(|segment| segment.p_flags & libc::PF_X != 0);
        let get_bytes = |segment: &Elf64_Phdr| {
            let tail = self.get_segment_tail(self.base + segment.p_vaddr as usize)?;
            tail.get(..segment.p_memsz as usize)
        };
        let index = segments_of_type(libc::PT_GNU_EH_FRAME).find_map(get_bytes).unwrap_or_default();
        let build_id = segments_of_type(libc::PT_NOTE).filter_map(get_bytes).find_map(|notes| {
            let header =
                notes.windows(BUILD_ID_NOTE.len()).position(|window| window == BUILD_ID_NOTE)?;
            notes[header + BUILD_ID_NOTE.len()..].first_chunk()
        });
        let first_bytes = || segments_of_type(libc::PT_LOAD).find_map(get_bytes)?.first_chunk();
        Some(Image {
            start: self.base + code_segments().map(|segment| segment.p_vaddr).min()? as usize,
            end: self.base
                + code_segments().map(|segment| segment.p_vaddr + segment.p_memsz).max()? as usize,
            bias: self.base,
            identity: build_id.or(index.first_chunk()).or_else(first_bytes)?,
            index,
            frames: Image::find_eh_frame(index)
                .and_then(|address| self.get_segment_tail(address))
                .unwrap_or_default(),
            may_unload,
        })
    }

    /// Returns the bytes from `address` to the end of its segment, if the segment is readable.
    fn get_segment_tail(self, address: usize) -> Option<&'static [u8]> {
        let segment =
            self.find_segment(address).filter(|segment| segment.p_flags & libc::PF_R != 0)?;
        let end = self.base + (segment.p_vaddr + segment.p_memsz) as usize;
        // SAFETY: `address..end` lies in a readable segment of a loaded object.
        Some(unsafe {
            core::slice::from_raw_parts(with_exposed_provenance_mut(address), end - address)
        })
    }

    /// Returns the address of a function that the object defines, resolving an IFUNC.
    pub fn find_function(self, name: &CStr) -> Option<usize> {
        // SAFETY: `find_symbol` returns an entry of the object's mapped symbol table.
        let symbol = unsafe { self.find_symbol(name)?.read() };
        let address = self.base.wrapping_add(symbol.st_value as usize);
        if !is_ifunc(&symbol) {
            return Some(address);
        }
        // SAFETY: `address` is an IFUNC resolver, which takes `AT_HWCAP` or no argument.
        Some(unsafe {
            let resolver: extern "C" fn(u64) -> usize = core::mem::transmute(address);
            resolver(libc::getauxval(libc::AT_HWCAP))
        })
    }

    /// Returns the `DT_SYMTAB` entry of a symbol that the object defines.
    pub fn find_symbol(self, name: &CStr) -> Option<NonNull<Elf64_Sym>> {
        let (symbols, strings) = (
            self.get_table::<Elf64_Sym>(elf::DT_SYMTAB)?,
            self.get_table::<c_char>(elf::DT_STRTAB)?,
        );
        // SAFETY: `index` comes from the object's hash table, so it is within `DT_SYMTAB`.
        let match_definition = |index: u32| unsafe {
            let symbol = symbols.add(index as usize);
            let symbol_name = strings.add(symbol.as_ref().st_name as usize);
            (symbol.as_ref().st_shndx != elf::SHN_UNDEF
                && CStr::from_ptr(symbol_name.as_ptr()) == name)
                .then_some(symbol)
        };
        // SAFETY: `DT_GNU_HASH` and `DT_HASH` point to mapped GNU and System V hash tables.
        unsafe {
            match self.get_table(elf::DT_GNU_HASH) {
                Some(table) => hash_table::search_gnu(table, name, match_definition),
                None => {
                    hash_table::search_sysv(self.get_table(elf::DT_HASH)?, name, match_definition)
                }
            }
        }
    }

    /// Stores `value` at `word`, making a read-only page writable for the duration of the store.
    ///
    /// # Safety
    /// `word` is aligned, and `value` is valid for every use that the object makes of it.
    pub unsafe fn patch_word(self, word: *mut usize, value: usize) -> Option<()> {
        let page_size = tinymemmgr_runtime::page_size();
        let page = word.addr() & page_size.wrapping_neg();
        let mut flags = self.find_segment(word.addr())?.p_flags;
        if self.is_relro_page(page, page_size) {
            flags &= !libc::PF_W;
        }
        let map_flag = |flag, protection| if flags & flag != 0 { protection } else { 0 };
        let protection = libc::PROT_READ
            | map_flag(libc::PF_W, libc::PROT_WRITE)
            | map_flag(libc::PF_X, libc::PROT_EXEC);
        // SAFETY: `word` is in the object's page, which keeps its original permissions throughout.
        unsafe {
            let protect = |protection: c_int| {
                libc::syscall(libc::SYS_mprotect, page, page_size, protection as usize) == 0
            };
            protect(protection | libc::PROT_WRITE).then(|| {
                word.write_volatile(value);
                protect(protection);
            })
        }
    }

    /// Whether `PT_GNU_RELRO` made the page read-only. The loader rounds both of its ends down.
    fn is_relro_page(self, page: usize, page_size: usize) -> bool {
        self.segments.iter().filter(|segment| segment.p_type == libc::PT_GNU_RELRO).any(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start < page + page_size && page + page_size <= start + segment.p_memsz as usize
        })
    }

    fn iter_dynamic_values(self, tag: i64) -> impl Iterator<Item = usize> {
        let segment = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC);
        segment.into_iter().flat_map(move |segment| {
            let start = self.base + segment.p_vaddr as usize;
            let first_entry = with_exposed_provenance_mut::<Dyn64<LE>>(start);
            // SAFETY: the dynamic section is mapped, and the iteration stops at `DT_NULL`.
            let entries = (0..).map(move |index| unsafe { &*first_entry.add(index) });
            let entries = entries.take_while(|entry| entry.d_tag.get(LE) != elf::DT_NULL);
            entries
                .filter(move |entry| entry.d_tag.get(LE) == tag)
                .map(|entry| entry.d_val.get(LE) as usize)
        })
    }

    fn get_dynamic_value(self, tag: i64) -> Option<usize> {
        self.iter_dynamic_values(tag).next()
    }

    fn get_table<T>(self, tag: i64) -> Option<NonNull<T>> {
        let value = self.get_dynamic_value(tag)?;
        // The loader adds the load bias to the entry only if the dynamic section is writable.
        let address = if self.find_segment(value).is_some() { value } else { self.base + value };
        NonNull::new(with_exposed_provenance_mut(address))
    }
}
