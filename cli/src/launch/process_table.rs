//! A run's processes, each identified by its last executable, and which of them is the game.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use std::{fs, iter};

use anyhow::{Result, bail};
use libc::pid_t;
use tinymemmgr_protocol::record::{Exec, is_system_tool};

use crate::inspect::{
    Cpu, Host, InjectionError, Program, inspect_program, is_build_tool, is_shell, is_wine,
    read_cpus,
};
use crate::store::records::{self, ProcessRecord};
use crate::{inject, measure};

const NO_RECORD: &str = "the library was not loaded, or could not write a record";
/// Below this CPU time, a process may be the busiest by chance.
const MIN_CPU_TIME: Duration = Duration::from_millis(50);

/// One executable in the life of a process, from one `exec` to the next.
pub struct ExecImage {
    pub pid: pid_t,
    pub program: PathBuf,
    started_at: SystemTime,
    evidence: Evidence,
}

enum Evidence {
    Record(ProcessRecord),
    /// It wrote no record, but its launcher's record names it.
    StartedBy {
        launcher: PathBuf,
        keeps_library: bool,
    },
    /// It wrote no record, and appears only in the samples of the process tree.
    Sampled,
}

/// One process, which may have executed several programs.
pub struct ProcessEntry {
    pub last: ExecImage,
    /// Its earlier images that wrote a record, oldest first.
    pub earlier: Vec<ExecImage>,
    /// Each path by which one of its programs was started.
    aliases: Vec<PathBuf>,
}

pub struct ProcessTable {
    /// Oldest first.
    entries: Vec<ProcessEntry>,
    /// The process that used the most CPU time.
    busiest: Option<pid_t>,
}

/// How likely a process is to be the game, in ascending order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Likelihood {
    Tool,
    PooledTool,
    UninjectedTool,
    /// The tool that the user started, or that the first shell executed.
    FirstTool,
    /// Holds the process's index, since the first build tool drives the others.
    BuildTool(Reverse<usize>),
    OwnProgram,
    UninjectedProgram,
    /// The build tool that the user started, which outranks the small programs that it runs.
    BuildDriver,
    /// Holds the pool's peak bytes.
    Large(u64),
    Busiest,
}

impl ProcessTable {
    pub fn from_records(records: Vec<ProcessRecord>) -> Self {
        let mut by_process: BTreeMap<pid_t, Vec<ExecImage>> = BTreeMap::new();
        for image in records.into_iter().flat_map(ExecImage::list_from_record) {
            by_process.entry(image.pid).or_default().push(image);
        }
        let mut entries: Vec<_> =
            by_process.into_values().filter_map(ProcessEntry::from_images).collect();
        entries.sort_by_key(|entry| entry.images().next().map(|first| first.started_at));
        Self { entries, busiest: None }
    }

    /// Marks `busiest` as the game, if it used at least [`MIN_CPU_TIME`].
    pub fn with_busiest_process(mut self, busiest: Option<&measure::Process>) -> Self {
        let Some(busiest) = busiest.filter(|busiest| busiest.usage.cpu >= MIN_CPU_TIME) else {
            return self;
        };
        let executable = busiest.executable.as_deref();
        let has_executed = |entry: &ProcessEntry| {
            let mut record = entry.images().filter(|image| image.record().is_some());
            executable.is_none_or(|path| record.any(|image| is_same_name(&image.program, path)))
        };
        let own = self.entries.iter().position(|entry| entry.last.pid == busiest.pid);
        let known = match own {
            Some(index) => Some(&self.entries[index])
                .filter(|entry| entry.last.record().is_none() || has_executed(entry)),
            // A child of `fork` has no record, but it is the same program as its parent.
            None if executable.is_some() => self.entries.iter().rfind(|entry| has_executed(entry)),
            None => return self,
        };
        self.busiest = Some(known.map_or(busiest.pid, |entry| entry.last.pid));
        if known.is_none() {
            let program = executable.unwrap_or(Path::new(&busiest.name)).to_owned();
            let (pid, started_at) = (busiest.pid, SystemTime::now());
            let last = ExecImage { pid, program, started_at, evidence: Evidence::Sampled };
            match own {
                Some(index) => self.entries[index].last = last,
                None => self.entries.extend(ProcessEntry::from_images(vec![last])),
            }
        }
        self
    }

    pub fn entries(&self) -> &[ProcessEntry] {
        &self.entries
    }

    /// Returns the most likely game. Ties go to the process that started last.
    pub fn find_game(&self) -> Option<&ExecImage> {
        let ranked = self.entries.iter().enumerate().map(|(index, entry)| {
            ((self.get_likelihood(&entry.last, index), entry.last.started_at), &entry.last)
        });
        ranked.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, image)| image)
    }

    /// Returns why the game was not pooled. `launch_error` is used if no process wrote a record.
    pub fn get_unpooled_reason(&self, launch_error: Option<String>) -> Option<String> {
        let Some(game) = self.find_game() else { return launch_error.or(Some(NO_RECORD.into())) };
        Some(format!("{}: {}", game.program.display(), game.get_unpooled_reason()?))
    }

    pub fn get_verdict(&self) -> &'static str {
        self.find_game().map_or("not pooled", ExecImage::get_verdict)
    }

    /// Returns what messages call the process that [`Self::find_game`] selects.
    pub fn get_subject(&self) -> &'static str {
        let is_build = self.find_game().is_some_and(|game| is_build_tool(&game.program));
        if is_build { "build" } else { "game" }
    }

    pub fn require_game(&self, launch_error: Option<String>) -> Result<()> {
        match self.get_unpooled_reason(launch_error) {
            Some(reason) => {
                bail!("the {} was {}: {reason}", self.get_subject(), self.get_verdict())
            }
            None => Ok(()),
        }
    }

    /// Fails unless the last image of a process called `name` was pooled. `name` may be a symlink.
    pub fn require_named(&self, name: &OsStr) -> Result<()> {
        let paths = [Some(name.into()), which::which(name).ok()];
        let files: Vec<_> = paths.into_iter().flatten().flat_map(fs::canonicalize).collect();
        let is_named = |path: &PathBuf| {
            path.ends_with(name)
                || fs::canonicalize(path).is_ok_and(|it| it.ends_with(name) || files.contains(&it))
        };
        let named = self.entries.iter().filter(|entry| entry.aliases.iter().any(is_named));
        let reasons: Vec<_> = named.map(|entry| entry.last.get_unpooled_reason()).collect();
        if !reasons.contains(&None) {
            let reason = reasons.into_iter().flatten().next_back().unwrap_or(NO_RECORD.into());
            bail!("the pool served nothing in {}: {reason}", name.display());
        }
        Ok(())
    }

    fn get_likelihood(&self, image: &ExecImage, index: usize) -> Likelihood {
        let is_shell = is_shell(&image.program);
        let was_dropped =
            matches!(image.evidence, Evidence::StartedBy { keeps_library: false, .. });
        if self.busiest == Some(image.pid) {
            Likelihood::Busiest
        } else if is_build_tool(&image.program) {
            if index == 0 { Likelihood::BuildDriver } else { Likelihood::BuildTool(Reverse(index)) }
        } else if !is_shell && image.record().is_some_and(|it| it.record.is_large()) {
            Likelihood::Large(image.peak_bytes())
        } else if !is_shell && !is_system_tool(image.program.as_os_str().as_bytes()) {
            if was_dropped { Likelihood::UninjectedProgram } else { Likelihood::OwnProgram }
        } else if !is_shell && index == 0 {
            Likelihood::FirstTool
        } else if was_dropped {
            Likelihood::UninjectedTool
        } else {
            if image.is_pooled() { Likelihood::PooledTool } else { Likelihood::Tool }
        }
    }
}

impl ProcessEntry {
    fn from_images(mut images: Vec<ExecImage>) -> Option<Self> {
        // With a microsecond clock, an `exec` and the new image's record can share a timestamp.
        images.sort_by_key(|image| (image.started_at, image.record().is_some()));
        let names = |image: &ExecImage| {
            let started_as = image.record().map(|it| to_path(it.record.started_as.bytes()));
            iter::once(image.program.clone()).chain(started_as)
        };
        let aliases = images.iter().flat_map(names).collect();
        let last = images.pop()?;
        images.retain(|image| image.record().is_some());
        Some(Self { last, earlier: images, aliases })
    }

    fn images(&self) -> impl Iterator<Item = &ExecImage> {
        self.earlier.iter().chain([&self.last])
    }
}

impl ExecImage {
    /// Returns the image that wrote `record`, and the images that it started.
    fn list_from_record(record: ProcessRecord) -> Vec<Self> {
        let started = |exec: &Exec| Self {
            pid: exec.pid.load(Relaxed) as pid_t,
            program: to_path(exec.program.bytes()),
            started_at: records::load_time(&exec.at),
            evidence: Evidence::StartedBy {
                launcher: record.program.clone(),
                keeps_library: exec.keeps_library.load(Relaxed) != 0,
            },
        };
        let execs = record.record.children.iter().chain([&record.record.successor]);
        let mut all: Vec<_> = execs.map(started).filter(|image| image.pid != 0).collect();
        let (pid, program, started_at) = (record.pid, record.program.clone(), record.started_at);
        all.push(Self { pid, program, started_at, evidence: Evidence::Record(record) });
        all
    }

    pub fn record(&self) -> Option<&ProcessRecord> {
        if let Evidence::Record(record) = &self.evidence { Some(record) } else { None }
    }

    pub fn is_pooled(&self) -> bool {
        self.record().is_some_and(ProcessRecord::is_pooled) && !is_wine(&self.program)
    }

    pub fn peak_bytes(&self) -> u64 {
        self.record().map_or(0, |record| record.record.peak_resident_bytes.load(Relaxed))
    }

    pub fn get_unpooled_reason(&self) -> Option<String> {
        Some(match &self.evidence {
            _ if is_wine(&self.program) => InjectionError::Wine.get_reason(),
            Evidence::Record(record) => record.get_unpooled_reason()?.into(),
            Evidence::StartedBy { launcher, keeps_library: false } => {
                match self.find_removal_cause() {
                    Some(cause) => format!("the library was not passed on, since {cause}"),
                    None => format!(
                        "the library was not loaded, since it was no longer in {} when {} started the \
                     program; a script must add to that list and not replace it, and \
                     --children=0 removes the library too",
                        inject::PRELOAD_VARIABLE,
                        launcher.file_name().unwrap_or_default().display()
                    ),
                }
            }
            Evidence::StartedBy { .. } | Evidence::Sampled => {
                self.find_injection_error().map_or(NO_RECORD.into(), |error| error.get_reason())
            }
        })
    }

    /// A missing record proves nothing, since a pooled program may be unable to write one.
    pub fn get_verdict(&self) -> &'static str {
        let may_have_library = matches!(
            self.evidence,
            Evidence::StartedBy { keeps_library: true, .. } | Evidence::Sampled
        );
        match self.is_pooled() {
            true => "pooled",
            false if may_have_library && self.find_injection_error().is_none() => {
                "not seen to be pooled"
            }
            false => "not pooled",
        }
    }

    /// Returns why the library would remove itself from this program's preload list.
    fn find_removal_cause(&self) -> Option<String> {
        let is_mac = cfg!(target_os = "macos") && self.program.has_root() && self.program.is_file();
        match is_mac.then(|| read_cpus(&self.program)) {
            Some(Ok(cpus)) if cpus.contains(&Cpu::Arm64e) => {
                Some(InjectionError::Arm64e.get_reason())
            }
            Some(Err(_)) => {
                Some("it is a script, whose interpreter may be unable to load it".into())
            }
            _ => self
                .find_injection_error()
                .filter(|it| !it.allows_injection())
                .map(|it| it.get_reason()),
        }
    }

    /// A relative path cannot be inspected, since its base directory is unknown.
    fn find_injection_error(&self) -> Option<InjectionError> {
        let program = Program::from_path(&self.program).ok().filter(|_| self.program.has_root())?;
        inspect_program(&program, Host::current()).ok()?.errors.into_iter().next()
    }
}

fn to_path(bytes: impl Iterator<Item = u8>) -> PathBuf {
    OsString::from_vec(bytes.collect()).into()
}

/// Compares file names only, since a container has other directories. `record` may be a symlink.
fn is_same_name(record: &Path, running: &Path) -> bool {
    let has_same_name = |path: &Path| path.file_name() == running.file_name();
    has_same_name(record) || fs::canonicalize(record).is_ok_and(|path| has_same_name(&path))
}
