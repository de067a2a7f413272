//! Finds and reads a module's symbols and debug information, in its own file or in separate ones.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use addr2line::{Loader, demangle_auto};
use memmap2::Mmap;
use object::read::macho::{DyldCache, LoadCommandVariant};
use object::{BinaryFormat, Endianness, Object, ObjectSegment, ObjectSymbol, SymbolKind, macho};
use tinymemmgr_protocol::fat_header::parse_fat_header;
use tinymemmgr_protocol::profile::{Module, Profile as Samples};

const SYSTEM_DEBUG_DIRECTORY: &str = "/usr/lib/debug";
/// Where the dyld shared cache is, from macOS 13 on and before that.
const SHARED_CACHE_DIRECTORIES: [&str; 2] =
    ["/System/Volumes/Preboot/Cryptexes/OS/System/Library/dyld", "/System/Library/dyld"];

/// A module as it was loaded.
pub struct ModuleId {
    pub path: PathBuf,
    /// The start of its build ID or UUID, or else other bytes of it, and their offset.
    identity: Vec<u8>,
    identity_offset: u64,
}

impl ModuleId {
    pub fn new(samples: &Samples, module: &Module) -> Self {
        Self {
            path: OsString::from_vec(samples.get_path(module).collect()).into(),
            identity: module.identity().collect(),
            identity_offset: module.identity_offset.load(Relaxed),
        }
    }

    /// Where a record directory keeps a copy of a file that has vanished.
    pub fn get_copy_path(&self, record_directory: &Path) -> PathBuf {
        record_directory.join(format!("module-{}", format_hex(&self.identity)))
    }

    pub fn is_in_app_image(&self) -> bool {
        self.path.iter().any(|component| component.as_bytes().starts_with(b".mount_"))
    }

    pub fn is_in(&self, file: &File) -> bool {
        map_file(file).is_some_and(|bytes| list_objects(&bytes).any(|(_, it)| self.matches(&it)))
    }

    fn matches(&self, object: &object::File) -> bool {
        let address = get_base_address(object).wrapping_add(self.identity_offset);
        let get_bytes = |segment: object::Segment| {
            segment.data_range(address, self.identity.len() as u64) == Ok(Some(&self.identity))
        };
        get_build_id(object).is_some_and(|id| id.starts_with(&self.identity))
            || object.segments().any(get_bytes)
    }
}

/// The files under the directories that the user named, each with the build IDs of its slices.
pub struct FileIndex(Vec<(PathBuf, Vec<Vec<u8>>)>);

impl FileIndex {
    pub fn new(directories: &[PathBuf]) -> Self {
        let walk = |directory| walkdir::WalkDir::new(directory).follow_links(true);
        let index_file = |path: PathBuf| {
            let bytes = map_path(&path)?;
            let ids = list_objects(&bytes).filter_map(|(_, it)| get_build_id(&it)).collect();
            Some((path, ids))
        };
        let paths = directories.iter().flat_map(walk).flatten().map(|entry| entry.into_path());
        Self(paths.filter_map(index_file).collect())
    }

    pub fn find_by_name(&self, name: &OsStr) -> impl Iterator<Item = PathBuf> {
        self.list_paths().filter(move |path| path.file_name() == Some(name))
    }

    fn find_by_id(&self, module: &ModuleId) -> impl Iterator<Item = PathBuf> {
        let has_id = |ids: &[Vec<u8>]| ids.iter().any(|id| id.starts_with(&module.identity));
        self.0.iter().filter(move |(_, ids)| has_id(ids)).map(|(path, _)| path.clone())
    }

    fn list_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|(path, _)| path.clone())
    }
}

#[derive(Default)]
pub struct Call {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Default)]
pub struct DebugFiles {
    /// Separate debug files first.
    loaders: Vec<Loader>,
    /// By address, for an image in the dyld shared cache, which a loader cannot open.
    cached_symbols: Vec<(u64, String)>,
    /// The address in the files of offset 0.
    base_address: u64,
    is_mach_o: bool,
    /// Mach-O symbols have no sizes, so in a stripped file only these show where a function ends.
    function_starts: Vec<u64>,
}

impl DebugFiles {
    /// Returns `None` if no file is of the build that was loaded.
    pub fn open(module: &ModuleId, record_directory: &Path, index: &FileIndex) -> Option<Self> {
        let own_paths = [module.get_copy_path(record_directory), module.path.clone()];
        let by_name = index.find_by_name(module.path.file_name()?);
        let mut paths = own_paths.into_iter().chain(by_name).chain(index.find_by_id(module));
        paths.find_map(|path| Self::from_file(&path, module, index)).or_else(|| {
            list_shared_caches(index).find_map(|it| Self::from_shared_cache(&it, module))
        })
    }

    fn from_file(path: &Path, module: &ModuleId, index: &FileIndex) -> Option<Self> {
        let contents = map_path(path)?;
        let (bytes, object) = list_objects(&contents).find(|(_, it)| module.matches(it))?;
        let load_separate = |path: PathBuf| {
            let contents = map_path(&path)?;
            let is_same_build = |it: &object::File| get_build_id(it) == get_build_id(&object);
            let (bytes, other) = list_objects(&contents).find(|(_, it)| is_same_build(it))?;
            Some((other.has_debug_symbols(), create_loader(&path, bytes, &other)?))
        };
        let paths = list_separate_files(module, &object, index).into_iter();
        let mut separate: Vec<_> = paths.filter_map(load_separate).collect();
        separate.sort_by_key(|(has_dwarf, _)| !has_dwarf);
        let files = Self::from_object(&object, bytes);
        // With neither of these, any code would get the name of the export before it.
        let has_locals = object.symbols().any(|it| it.is_local() && it.kind() == SymbolKind::Text);
        let is_reliable = !files.is_mach_o || has_locals || !files.function_starts.is_empty();
        let own = create_loader(path, bytes, &object).filter(|_| is_reliable);
        Some(Self { loaders: separate.into_iter().map(|it| it.1).chain(own).collect(), ..files })
    }

    fn from_shared_cache(path: &Path, module: &ModuleId) -> Option<Self> {
        let main = map_path(path)?;
        let suffixes = DyldCache::<Endianness>::subcache_suffixes(&main).ok()?;
        let map_subcache = |suffix| map_path(format!("{}{suffix}", path.display()).as_ref());
        let subcaches: Vec<_> = suffixes.iter().map(map_subcache).collect::<Option<_>>()?;
        let subcaches: Vec<&[u8]> = subcaches.iter().map(|it| &it[..]).collect();
        let cache = DyldCache::<Endianness>::parse(&main[..], &subcaches).ok()?;
        let image = cache.images().find(|it| it.path().is_ok_and(|it| module.path == *it))?;
        let object = image.parse_object().ok().filter(|it| module.matches(it))?;
        let link_edit = object.segments().find(|it| it.name() == Ok(Some("__LINKEDIT")))?;
        let (bytes, _) = cache.data_and_offset_for_address(link_edit.address())?;
        let symbol_map = object.symbol_map();
        let symbols = symbol_map.symbols().iter().map(|it| (it.address(), it.name().into()));
        Some(Self { cached_symbols: symbols.collect(), ..Self::from_object(&object, bytes) })
    }

    /// `bytes` are those that the object's file offsets refer to.
    fn from_object(object: &object::File, bytes: &[u8]) -> Self {
        Self {
            base_address: get_base_address(object),
            is_mach_o: object.format() == BinaryFormat::MachO,
            function_starts: read_function_starts(object, bytes).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The calls at `offset`, innermost first: one, or several where functions were inlined.
    pub fn find_calls(&self, offset: u64) -> Vec<Call> {
        let address = self.base_address + offset;
        let calls = self.loaders.first().and_then(|loader| find_inlined_calls(loader, address));
        let mut calls = calls.filter(|it| !it.is_empty()).unwrap_or_else(|| vec![Call::default()]);
        if let Some(Call { function: outermost @ None, .. }) = calls.last_mut() {
            *outermost = self.find_symbol(address);
        }
        calls
    }

    fn find_symbol(&self, address: u64) -> Option<String> {
        let cached =
            &self.cached_symbols[..self.cached_symbols.partition_point(|it| it.0 <= address)];
        let loaded = self.loaders.iter().find_map(|loader| loader.find_symbol_info(address));
        let (start, name) = (loaded.map(|it| (it.address(), it.name())))
            .or(cached.last().map(|(start, name)| (*start, name.as_str())))?;
        let starts =
            &self.function_starts[..self.function_starts.partition_point(|&it| it <= address)];
        let name = name.strip_prefix('_').filter(|_| self.is_mach_o).unwrap_or(name);
        starts.last().is_none_or(|&it| it == start).then(|| demangle_auto(name.into(), None).into())
    }
}

fn find_inlined_calls(loader: &Loader, address: u64) -> Option<Vec<Call>> {
    let mut frames = loader.find_frames(address).ok()?;
    let to_call = |frame: addr2line::Frame<_>| Call {
        function: frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned())),
        file: frame.location.as_ref().and_then(|location| location.file).map(String::from),
        line: frame.location.and_then(|location| location.line),
    };
    Some(std::iter::from_fn(|| frames.next().ok()?).map(to_call).collect())
}

/// Lists candidates by build ID, by `.gnu_debuglink`, and in each `.dSYM` beside the module's file
/// or its bundle.
fn list_separate_files(
    module: &ModuleId,
    object: &object::File,
    index: &FileIndex,
) -> Vec<PathBuf> {
    let path = fs::canonicalize(&module.path).unwrap_or(module.path.clone());
    let (directory, system) = (path.parent().unwrap_or(&path), Path::new(SYSTEM_DEBUG_DIRECTORY));
    let mut paths: Vec<_> = index.find_by_id(module).collect();
    if let Ok(Some([first, rest @ ..])) = object.build_id() {
        paths.push(system.join(format!(".build-id/{first:02x}/{}.debug", format_hex(rest))));
    }
    if let Ok(Some((name, _))) = object.gnu_debuglink() {
        let name = OsStr::from_bytes(name);
        let mirror = system.join(directory.strip_prefix("/").unwrap_or(directory));
        paths.extend([directory.into(), directory.join(".debug"), mirror].map(|it| it.join(name)));
        paths.extend(index.find_by_name(name));
    }
    if let Ok(Some(_)) = object.mach_uuid() {
        let bundles = path.ancestors().filter(|it| *it == path || it.extension().is_some());
        let siblings = bundles.filter_map(Path::parent).flat_map(list_directory);
        let dsyms =
            siblings.filter(|it| it.extension().is_some_and(|it| it.eq_ignore_ascii_case("dSYM")));
        paths.extend(dsyms.flat_map(|it| list_directory(it.join("Contents/Resources/DWARF"))));
    }
    paths
}

/// Lists the main file of each architecture's cache. Those of subcaches have extensions.
fn list_shared_caches(index: &FileIndex) -> impl Iterator<Item = PathBuf> {
    let paths = index.list_paths().chain(SHARED_CACHE_DIRECTORIES.iter().flat_map(list_directory));
    paths.filter(|path| {
        let name = path.file_name().unwrap_or_default().as_bytes();
        name.starts_with(b"dyld_shared_cache_") && path.extension().is_none()
    })
}

/// `bytes` are the file's, or those of one slice, which a loader needs in a file of their own.
fn create_loader(path: &Path, bytes: &[u8], object: &object::File) -> Option<Loader> {
    if bytes.len() as u64 != fs::metadata(path).ok()?.len() {
        let directory = crate::store::directories::create_temp_directory().ok()?;
        let slice_path = directory.path().join("slice");
        fs::write(&slice_path, bytes).ok()?;
        return Loader::new(slice_path).ok();
    }
    // Debian moves what a package's debug files have in common into a supplementary file.
    let link = object.gnu_debugaltlink().ok()?;
    let supplement = link.map(|(name, _)| path.with_file_name(OsStr::from_bytes(name)));
    Loader::new_with_sup(path, supplement.filter(|it| it.exists())).ok()
}

/// Lists the file itself, or each slice of a universal file.
fn list_objects(contents: &[u8]) -> impl Iterator<Item = (&[u8], object::File<'_>)> {
    let slices =
        parse_fat_header(contents).into_iter().flatten().filter_map(|it| it.get_data(contents));
    slices.chain([contents]).filter_map(|it| Some((it, object::File::parse(it).ok()?)))
}

fn get_build_id(object: &object::File) -> Option<Vec<u8>> {
    let uuid = || Some(object.mach_uuid().ok()??.into());
    object.build_id().ok()?.map(Vec::from).or_else(uuid)
}

fn get_base_address(object: &object::File) -> u64 {
    object.segments().find(|it| it.name() == Ok(Some("__TEXT"))).map_or(0, |it| it.address())
}

fn read_function_starts(object: &object::File, bytes: &[u8]) -> Option<Vec<u64>> {
    let object::File::MachO64(image) = object else { return None };
    let table = image.macho_load_commands().ok()?.find_map(|command| {
        let LoadCommandVariant::LinkeditData(it) = command.ok()?.variant().ok()? else {
            return None;
        };
        (it.cmd.get(image.endian()) == macho::LC_FUNCTION_STARTS).then_some(it)
    })?;
    let starts = table.function_starts(image.endian(), bytes, get_base_address(object)).ok()?;
    starts.collect::<Result<_, _>>().ok()
}

fn list_directory(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Opening a FIFO or a device could block, or have side effects.
pub fn open_regular_file(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn map_path(path: &Path) -> Option<Mmap> {
    map_file(&open_regular_file(path)?)
}

fn map_file(file: &File) -> Option<Mmap> {
    // SAFETY: the mapping is only read. A file that shrinks meanwhile would raise SIGBUS.
    unsafe { Mmap::map(file) }.ok()
}

fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
