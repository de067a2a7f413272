//! Identifies an executable's format. Files are mapped, so only the pages read are loaded.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSymbol};

use super::elf::Elf;
use super::macho::{self, Slice};
use super::script::Script;
use crate::os::host::{Cpu, System};

/// The maximum number of bytes of a script that a kernel reads.
const MAX_SHEBANG_BYTES: usize = 512;

/// A mapped program or library.
pub struct Image {
    path: PathBuf,
    bytes: Mmap,
}

pub enum Format<'a> {
    Elf(Box<Elf<'a>>),
    MachO(Vec<Slice<'a>>),
    Script(Script<'a>),
    /// A PE file, for Windows or for .NET.
    Pe(System),
}

impl Image {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: the mapping is read-only. Like the loader, we assume that the file is not
        // modified.
        let bytes = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.to_owned(), bytes })
    }

    pub fn has_shebang(&self) -> bool {
        self.bytes.starts_with(b"#!")
    }

    pub fn parse_format(&self) -> Result<Format<'_>> {
        Format::parse(&self.bytes).with_context(|| self.path.display().to_string())
    }
}

impl<'a> Format<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        const DAMAGED: &str = "the file is corrupt or truncated";
        let head = &bytes[..bytes.len().min(MAX_SHEBANG_BYTES)];
        let is_text = |byte: &u8| !byte.is_ascii_control() || b"\t\r\x0c\x1b".contains(byte);
        Ok(match head {
            [] => bail!("the file is empty"),
            [0x7f, ..] => Self::Elf(Box::new(Elf::parse(bytes).context(DAMAGED)?)),
            [0xca | 0xce | 0xcf, ..] | [0xfe, 0xed, ..] => {
                Self::MachO(macho::parse_slices(bytes).context(DAMAGED)?)
            }
            [b'#', b'!', line @ ..] => Self::Script(Script::parse(line)),
            [b'M', b'Z', ..] if head.contains(&0) => {
                Self::Pe(if has_clr_header(bytes) { System::DotNet } else { System::Windows })
            }
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                bail!("the file is UTF-16, which no shell reads")
            }
            // A shell takes the file if its first line is text, whatever data comes after.
            _ if head.iter().take_while(|&&byte| byte != b'\n').all(is_text) => {
                Self::Script(Script::parse(b""))
            }
            _ => bail!("the file is neither a program nor a script"),
        })
    }

    pub fn list_cpus(&self) -> Vec<Cpu> {
        match self {
            Self::Elf(elf) => vec![elf.cpu],
            Self::MachO(slices) => slices.iter().map(|slice| slice.cpu).collect(),
            Self::Script(_) | Self::Pe(_) => Vec::new(),
        }
    }

    pub fn is_library(&self) -> bool {
        match self {
            Self::Elf(elf) => elf.is_library(),
            Self::MachO(slices) => slices.iter().any(Slice::is_library),
            _ => false,
        }
    }

    /// The file names of the libraries that it links.
    pub fn list_libraries(&self) -> Vec<String> {
        let paths: Vec<&[u8]> = match self {
            Self::Elf(elf) => elf.libraries.clone(),
            Self::MachO(slices) => macho::list_files(slices).flat_map(list_imports).collect(),
            _ => Vec::new(),
        };
        let names = paths.iter().filter_map(|path| Path::new(OsStr::from_bytes(path)).file_name());
        names.map(|name| name.to_string_lossy().into_owned()).collect()
    }

    /// Lists every section and symbol name, without Mach-O's leading underscore.
    pub fn list_names(&self) -> Vec<&'a [u8]> {
        match self {
            Self::Elf(elf) => elf.with_sections.iter().flat_map(list_names_in).collect(),
            Self::MachO(slices) => macho::list_files(slices)
                .flat_map(list_names_in)
                .map(|name| name.strip_prefix(b"_").unwrap_or(name))
                .collect(),
            _ => Vec::new(),
        }
    }

    pub fn defines_malloc(&self) -> bool {
        match self {
            Self::Elf(elf) => elf.exports("malloc"),
            Self::MachO(slices) => macho::list_files(slices)
                .any(|file| file.symbol_by_name("_malloc").is_some_and(|own| own.is_definition())),
            _ => false,
        }
    }
}

/// Reads the architectures of a library or program.
pub fn read_cpus(path: &Path) -> Result<Vec<Cpu>> {
    let cpus = Image::open(path)?.parse_format()?.list_cpus();
    ensure!(!cpus.is_empty(), "{} is not a library", path.display());
    Ok(cpus)
}

/// Whether the PE file's data directory 14, the CLR runtime header, is present.
fn has_clr_header(bytes: &[u8]) -> bool {
    let read_u32 = |offset: usize| Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?));
    let read_address = || {
        let optional_header = read_u32(0x3c)? as usize + 24;
        let is_64_bit = read_u32(optional_header)? as u16 == 0x20b;
        let directories = optional_header + if is_64_bit { 112 } else { 96 };
        read_u32(directories + 14 * 8).filter(|_| read_u32(directories - 4) > Some(14))
    };
    read_address().is_some_and(|address| address != 0)
}

fn list_imports<'a>(file: &impl Object<'a>) -> Vec<&'a [u8]> {
    let libraries = file.import_libraries().into_iter().flatten();
    libraries.map_while(Result::ok).map(|library| library.name()).collect()
}

fn list_names_in<'a>(file: &impl Object<'a>) -> Vec<&'a [u8]> {
    let symbols = file.symbols().chain(file.dynamic_symbols()).map(|symbol| symbol.name_bytes());
    file.sections().map(|section| section.name_bytes()).chain(symbols).flatten().collect()
}
