//! Linux programs and libraries.

use anyhow::{Context, Result};
use object::read::elf::{Dyn, ElfFile64, FileHeader, ProgramHeader, Sym, VersionTable};
use object::read::{FileKind, StringTable};
use object::{Endianness, elf};

use super::segments;
use crate::os::host::Cpu;

/// The parts of an ELF file that the loader reads: the program headers and the dynamic section.
pub struct Elf<'a> {
    pub cpu: Cpu,
    /// The `PT_INTERP` path.
    pub loader: Option<&'a [u8]>,
    pub libraries: Vec<&'a [u8]>,
    soname: Option<&'a [u8]>,
    /// `None` for 32-bit code, and if a packer has corrupted the section headers.
    pub with_sections: Option<ElfFile64<'a>>,
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match FileKind::parse(bytes)? {
            FileKind::Elf32 => Self::parse_as::<elf::FileHeader32<Endianness>>(bytes),
            _ => Self::parse_as::<elf::FileHeader64<Endianness>>(bytes),
        }
    }

    fn parse_as<Header: FileHeader<Endian = Endianness>>(bytes: &'a [u8]) -> Result<Self> {
        let header = Header::parse(bytes)?;
        let endian = header.endian()?;
        let headers = header.program_headers(endian, bytes)?;
        let loaded = || headers.iter().filter(|segment| segment.p_type(endian) == elf::PT_LOAD);
        loaded().next().context("it has no code to load")?;
        segments::check(loaded().map(|segment| segment.file_range(endian)), bytes.len())?;

        let loader =
            headers.iter().find_map(|segment| segment.interpreter(endian, bytes).transpose());
        let dynamic = headers.iter().find_map(|segment| segment.dynamic(endian, bytes).transpose());
        let dynamic = dynamic.transpose()?.unwrap_or_default();
        let find_entries = |tag| {
            let used = dynamic.iter().take_while(move |entry| entry.tag(endian) != elf::DT_NULL);
            used.filter(move |entry| entry.tag(endian) == tag)
        };
        let strings = || {
            let [address, size] = [elf::DT_STRTAB, elf::DT_STRSZ]
                .map(|tag| find_entries(tag).next().map(|entry| entry.val(endian)));
            let table = loaded()
                .find_map(|segment| segment.data_range(endian, bytes, address?, size?).ok()?)?;
            Some(StringTable::new(table))
        };
        let strings: StringTable = strings().unwrap_or_default();
        let names = |tag| find_entries(tag).flat_map(move |entry| entry.string(endian, strings));
        Ok(Self {
            cpu: match header.e_machine(endian) {
                _ if !header.is_type_64() => Cpu::Any32Bit,
                elf::EM_X86_64 => Cpu::X86_64,
                elf::EM_AARCH64 => Cpu::Arm64,
                _ => Cpu::Other,
            },
            loader: loader.transpose()?,
            libraries: names(elf::DT_NEEDED).collect(),
            soname: names(elf::DT_SONAME).next(),
            with_sections: ElfFile64::parse(bytes).ok(),
        })
    }

    /// glibc's loader can be executed directly, and then honours `LD_PRELOAD` too.
    pub fn is_glibc_loader(&self) -> bool {
        self.soname.is_some_and(|name| name.starts_with(b"ld-linux"))
    }

    pub fn is_library(&self) -> bool {
        let is_linkable = self.soname.is_some() || !self.libraries.is_empty();
        self.loader.is_none() && is_linkable && !self.is_glibc_loader()
    }

    /// Uses the hash table, since a large game has too many symbols to scan at every launch.
    pub fn exports(&self, name: &str) -> bool {
        let Some(file) = &self.with_sections else { return false };
        let (endian, bytes, name) = (file.endian(), file.data(), name.as_bytes());
        let (sections, versions) = (file.elf_section_table(), VersionTable::default());
        let symbols = file.elf_dynamic_symbol_table();
        let found = if let Ok(Some((table, _))) = sections.gnu_hash(endian, bytes) {
            table.find(endian, name, elf::gnu_hash(name), None, symbols, &versions)
        } else if let Ok(Some((table, _))) = sections.hash(endian, bytes) {
            table.find(endian, name, elf::hash(name), None, symbols, &versions)
        } else {
            None
        };
        found.is_some_and(|(_, symbol)| !symbol.is_undefined(endian))
    }
}
