//! macOS programs and libraries: their slices and their signatures.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::read::macho::{LoadCommandVariant, MachHeader, MachOFile64};
use object::{Architecture, Endianness, FileKind, Object, ObjectSegment, SubArchitecture, macho};
use tinymemmgr_protocol::fat_header::{FatArch, parse_fat_header};

use super::segments;
use crate::os::host::Cpu;

const ALLOW_VARIABLES: &str = "com.apple.security.cs.allow-dyld-environment-variables";
const ALLOW_ANY_LIBRARY: &str = "com.apple.security.cs.disable-library-validation";

/// The code for one processor.
pub struct Slice<'a> {
    pub cpu: Cpu,
    /// `None` for 32-bit code.
    file: Option<MachOFile64<'a>>,
    pub signature: Signature,
}

/// A code signature's restrictions on inserted libraries. An unsigned slice has the default.
#[derive(Default)]
pub struct Signature {
    /// The entitlements that the hardened runtime requires for injection and that are absent.
    pub missing_entitlements: Vec<&'static str>,
    /// Signed with the `restrict` or `library` option, either of which forbids injection.
    pub forbids_injection: bool,
}

pub fn parse_slices(bytes: &[u8]) -> Result<Vec<Slice<'_>>> {
    let parse_entry = |arch: FatArch| {
        Slice::parse(arch.get_data(bytes).context("a slice extends past the end of the file")?)
    };
    let slices = match parse_fat_header(bytes) {
        Some(table) => table.map(parse_entry).collect::<Result<_>>()?,
        None => vec![Slice::parse(bytes)?],
    };
    ensure!(!slices.is_empty(), "it has no slices");
    Ok(slices)
}

pub fn list_files<'s, 'a>(slices: &'s [Slice<'a>]) -> impl Iterator<Item = &'s MachOFile64<'a>> {
    slices.iter().filter_map(|slice| slice.file.as_ref())
}

impl<'a> Slice<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        if FileKind::parse(bytes)? == FileKind::MachO32 {
            return Ok(Self { cpu: Cpu::Any32Bit, file: None, signature: Signature::default() });
        }
        let file = MachOFile64::parse(bytes)?;
        segments::check(file.segments().map(|segment| segment.file_range()), bytes.len())?;
        let cpu = match (file.architecture(), file.sub_architecture()) {
            (Architecture::Aarch64, Some(SubArchitecture::Arm64E)) => Cpu::Arm64e,
            (Architecture::Aarch64, _) => Cpu::Arm64,
            (Architecture::X86_64, _) => Cpu::X86_64,
            _ => Cpu::Other,
        };
        Ok(Self { cpu, signature: Signature::parse(&file)?, file: Some(file) })
    }

    pub fn is_library(&self) -> bool {
        let kind = |file: &MachOFile64| file.macho_header().filetype(file.endian());
        self.file.as_ref().is_some_and(|file| kind(file) != macho::MH_EXECUTE)
    }

    /// The libraries without which dyld does not start it.
    pub fn required_libraries(&self) -> Vec<&'a Path> {
        self.list_paths(macho::LC_LOAD_DYLIB)
    }

    /// The directories that `@rpath` expands to.
    pub fn search_paths(&self) -> Vec<&'a Path> {
        self.list_paths(macho::LC_RPATH)
    }

    fn list_paths(&self, kind: macho::LoadCommandType) -> Vec<&'a Path> {
        let Some(file) = &self.file else { return Vec::new() };
        let commands = file.macho_load_commands().into_iter().flatten().map_while(Result::ok);
        let names = commands.filter(|command| command.cmd() == kind).filter_map(|command| {
            let name = match command.variant().ok()? {
                LoadCommandVariant::Dylib(library) => library.dylib.name,
                LoadCommandVariant::Rpath(rpath) => rpath.path,
                _ => return None,
            };
            command.string(file.endian(), name).ok()
        });
        names.map(|name| OsStr::from_bytes(name).as_ref()).collect()
    }

    pub fn has_restrict_segment(&self) -> bool {
        let mut segments = self.file.iter().flat_map(|file| file.segments());
        segments.any(|segment| segment.name() == Ok(Some("__RESTRICT")))
    }
}

impl Signature {
    fn parse(file: &MachOFile64) -> Result<Self> {
        let (mut flags, mut entitlements) = (0, None);
        for command in file.macho_load_commands()? {
            let command = command?;
            if command.cmd() != macho::LC_CODE_SIGNATURE {
                continue;
            }
            let location = command.data::<macho::LinkeditDataCommand<Endianness>>()?;
            for blob in location.code_signature(file.endian(), file.data())?.blobs() {
                let blob = blob?;
                if let Some(directory) = blob.code_directory()? {
                    flags |= directory.header().flags.get(object::BigEndian).0;
                } else if blob.slot() == macho::CSSLOT_ENTITLEMENTS && !blob.contents().is_empty() {
                    entitlements = plist::Value::from_reader_xml(blob.contents())
                        .ok()
                        .and_then(plist::Value::into_dictionary);
                }
            }
        }
        let has = |flag: macho::CsFlags| flags & flag.0 != 0;
        let grants = |key: &str| {
            entitlements.as_ref().and_then(|all| all.get(key)?.as_boolean()).unwrap_or(false)
        };
        Ok(Self {
            missing_entitlements: [ALLOW_VARIABLES, ALLOW_ANY_LIBRARY]
                .into_iter()
                .filter(|key| has(macho::CS_RUNTIME) && !grants(key))
                .collect(),
            forbids_injection: has(macho::CS_RESTRICT)
                || (has(macho::CS_REQUIRE_LV) && !grants(ALLOW_ANY_LIBRARY)),
        })
    }
}
