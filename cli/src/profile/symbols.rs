//! Names the frames of a profile, from its modules' files and a JIT's perf map.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tinymemmgr_protocol::profile::{Frame, Profile as Samples};

use super::debug_files::{Call, DebugFiles, FileIndex, ModuleId, open_regular_file};
use crate::store::records::{self, ProcessRecord};

/// A call in a function, which may have been inlined.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The function, or else the module and the offset.
    pub name: String,
    pub is_named: bool,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The module's path, or `None` for generated code.
    pub module: Option<Rc<str>>,
}

impl Site {
    pub fn format_location(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_ref()?, self.line?))
    }
}

struct Module {
    path: Rc<str>,
    /// `None` if the file is gone, or is of another build.
    files: Option<DebugFiles>,
}

/// The end and the name of each range of generated code, by its start.
type PerfMap = BTreeMap<u64, (u64, String)>;

/// Caches the lookups for one process.
pub struct Symbols {
    record_directory: PathBuf,
    index: FileIndex,
    modules: HashMap<usize, Option<Module>>,
    sites: HashMap<Frame, Vec<Rc<Site>>>,
    perf_map: OnceCell<PerfMap>,
}

impl Symbols {
    pub fn new(record_directory: &Path, symbol_directories: &[PathBuf]) -> Self {
        Self {
            record_directory: record_directory.into(),
            index: FileIndex::new(symbol_directories),
            modules: HashMap::new(),
            sites: HashMap::new(),
            perf_map: OnceCell::new(),
        }
    }

    /// Forgets the perf map, to which a running JIT appends.
    pub fn reload_perf_map(&mut self) {
        self.perf_map.take();
    }

    /// Returns at least one site, innermost first.
    pub fn find_sites(
        &mut self,
        process: &ProcessRecord,
        samples: &Samples,
        frame: Frame,
    ) -> Vec<Rc<Site>> {
        let open_module = || {
            let (_, module) = samples.modules().find(|(id, _)| *id == frame.module())?;
            let id = ModuleId::new(samples, module);
            let files = DebugFiles::open(&id, &self.record_directory, &self.index);
            Some(Module { path: id.path.to_string_lossy().into(), files })
        };
        let Some(module) = self.modules.entry(frame.module()).or_insert_with(open_module) else {
            let map = self.perf_map.get_or_init(|| read_perf_map(process, samples, &self.index));
            let range = map.range(..=frame.offset()).next_back().map(|(_, range)| range);
            let name = range.filter(|(end, _)| frame.offset() < *end).map(|(_, name)| name.clone());
            let (is_named, name) = (name.is_some(), name.unwrap_or("(unknown code)".into()));
            return vec![Rc::new(Site { name, is_named, ..Site::default() })];
        };
        self.sites.entry(frame).or_insert_with(|| module.find_sites(frame.offset())).clone()
    }

    /// Explains, for each module that has no usable file, why its frames have no names.
    pub fn describe_missing_files(&self) -> Vec<String> {
        let missing = self.modules.values().flatten().filter(|module| module.files.is_none());
        let describe = |Module { path, .. }: &Module| {
            let reason =
                if Path::new(&**path).exists() { "is of another build" } else { "is gone" };
            format!("Frames in {path} have no names, since that file {reason}. Pass --symbols DIR.")
        };
        let mut notes: Vec<_> = missing.map(describe).collect();
        notes.sort();
        notes
    }
}

impl Module {
    fn find_sites(&self, offset: u64) -> Vec<Rc<Site>> {
        let calls = self.files.as_ref().map_or(vec![Call::default()], |it| it.find_calls(offset));
        let to_site = |Call { function, file, line }| Site {
            is_named: function.is_some(),
            name: function.unwrap_or_else(|| format!("{}+{offset:#x}", get_file_name(&self.path))),
            file,
            line,
            module: Some(self.path.clone()),
        };
        calls.into_iter().map(to_site).map(Rc::new).collect()
    }
}

pub fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Reads `perf-PID.map`, whose lines are `START SIZE NAME` with hexadecimal numbers. One in `/tmp`
/// that is older than the process belongs to another that had its pid.
fn read_perf_map(process: &ProcessRecord, samples: &Samples, index: &FileIndex) -> PerfMap {
    let name = format!("perf-{}.map", process.pid);
    let started_at = records::load_time(&samples.started_at) - std::time::Duration::from_secs(1);
    let is_current = |path: &PathBuf| {
        path.metadata().and_then(|it| it.modified()).is_ok_and(|time| time >= started_at)
    };
    let default_path = Some(Path::new("/tmp").join(&name)).filter(is_current);
    let path = index.find_by_name(name.as_ref()).next().or(default_path);
    let mut bytes = Vec::new();
    let _ = path.and_then(|path| open_regular_file(&path)).map(|mut it| it.read_to_end(&mut bytes));
    let parse_line = |line: &str| {
        let mut fields = line.splitn(3, ' ');
        let mut parse_hex =
            || u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok();
        let (start, size) = (parse_hex()?, parse_hex()?);
        Some((start, (start.checked_add(size)?, fields.next()?.into())))
    };
    String::from_utf8_lossy(&bytes).lines().filter_map(parse_line).collect()
}
