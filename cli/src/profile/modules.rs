//! Which of a process's modules make its pooled allocations, and which of them `--only` could name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use tinymemmgr_protocol::modules::{self, Names};
use tinymemmgr_protocol::profile::Profile as Samples;

use super::stacks::Stack;
use super::symbols::get_file_name;
use crate::text;

const TYPICAL_SIZE_COUNT: usize = 3;
/// A module with a smaller share of the allocations is not suggested.
const MIN_SHARE: f64 = 0.05;
/// No more modules are suggested once their share has reached this.
const TARGET_SHARE: f64 = 0.8;
const UNKNOWN_MODULE: &str = "(system and others)";
/// Parts of the file names of graphics drivers, which `--only` exists to keep out of the pool.
const DRIVER_NAMES: [&str; 8] =
    ["_dri.so", "libgallium", "libLLVM", "libvulkan", "libnvidia", "libGL", "libEGL", "amdvlk"];

#[derive(Default, Serialize)]
pub struct Modules {
    allocations: u64,
    /// Busiest first.
    pub modules: Vec<Module>,
    /// The values to try for `--only`, and the share of the allocations that they would pool.
    only: Vec<String>,
    only_share: f64,
}

#[derive(Default, Serialize)]
pub struct Module {
    name: String,
    /// `None` for the calls that came from no module that `--only` could name.
    pub path: Option<String>,
    allocations: u64,
    share: f64,
    typical_sizes: Vec<SizeShare>,
    live_bytes: u64,
    /// These two are `None` where version 0.1.0 did not record them.
    peak_bytes: Option<u64>,
    growth_bytes: Option<u64>,
}

/// A block size, and its share of one module's allocations.
#[derive(Serialize)]
struct SizeShare {
    bytes: u64,
    share: f64,
}

impl Modules {
    pub const TITLE: &str = "Pooled allocations by module";
    pub const COLUMNS: [&str; 6] =
        ["Module", "Allocations", "Share", "At the peak", "Never freed", "Typical sizes"];

    /// A stack counts for the module of its innermost frame.
    pub fn from_stacks(stacks: &[(usize, Stack)], samples: &Samples, allocations: u64) -> Self {
        let (mut sums, mut owners) =
            (BTreeMap::<_, (Stack, BTreeMap<_, _>)>::new(), HashMap::new());
        for (id, stack) in stacks.iter().filter(|(id, _)| samples.is_pooled(*id)) {
            let path = stack.sites.first().and_then(|site| site.module.as_deref());
            let owner = path.filter(|it| {
                !(cfg!(target_os = "macos") && modules::is_apple_library(it.as_bytes()))
            });
            sums.entry(owner).or_default().0.add(stack);
            owners.insert(*id, owner);
        }
        for (id, size, count) in samples.sizes_by_stack() {
            if let Some((_, counts)) = owners.get(&id).and_then(|owner| sums.get_mut(owner)) {
                *counts.entry(size).or_default() += count;
            }
        }
        let modules =
            sums.into_iter().map(|(path, (Stack { stats, growth_bytes, .. }, counts))| {
                let module = Module::new(path, stats.allocations, counts.into_iter().collect());
                Module {
                    growth_bytes: Some(growth_bytes),
                    ..module.with_bytes(stats.live_bytes, Some(stats.peak_bytes))
                }
            });
        Self::new(modules.collect(), allocations)
    }

    pub fn new(mut modules: Vec<Module>, allocations: u64) -> Self {
        modules.retain(|module| module.allocations > 0);
        modules.sort_by_key(|module| Reverse(module.allocations));
        let (mut only, mut only_share) = (Vec::new(), 0.0);
        for module in &mut modules {
            module.share = module.allocations as f64 / allocations.max(module.allocations) as f64;
            let is_needed = module.share >= MIN_SHARE && only_share < TARGET_SHARE;
            if let Some(name) = module.get_only_name().filter(|_| is_needed) {
                only.push(name);
                only_share += module.share;
            }
        }
        Self { allocations, modules, only, only_share }
    }

    /// How to read the table.
    pub fn list_notes(&self) -> impl Iterator<Item = String> {
        let runtimes = self.modules.iter().filter(|module| {
            module.share >= MIN_SHARE && modules::is_cxx_runtime(module.name.as_bytes())
        });
        runtimes.map(|Module { name, .. }| {
            format!("The row for {name} is its own code, such as std::string, in any module's use.")
        })
    }

    /// A sentence that ends with the flags to try, if there are any.
    pub fn suggest_only(&self) -> String {
        if self.only.is_empty() {
            return "No module of the program's own stands out, so pool all of it.".into();
        }
        let flags = self.only.iter().map(|name| format!(" --only {}", text::quote(name)));
        let (share, flags) = (text::format_percent(self.only_share), flags.collect::<String>());
        format!(
            "To pool up to {share} of the allocations and nothing else, try: tinymemmgr run{flags}"
        )
    }
}

impl Module {
    /// `counts` has the allocation count of each block size.
    pub fn new(path: Option<&str>, allocations: u64, mut counts: Vec<(u64, u64)>) -> Self {
        counts.retain(|&(_, count)| count > 0);
        counts.sort_by_key(|&(_, count)| Reverse(count));
        let to_share =
            |&(bytes, count)| SizeShare { bytes, share: count as f64 / allocations as f64 };
        Self {
            name: path.map_or(UNKNOWN_MODULE, get_file_name).into(),
            path: path.map(String::from),
            allocations,
            typical_sizes: counts.iter().take(TYPICAL_SIZE_COUNT).map(to_share).collect(),
            ..Self::default()
        }
    }

    pub fn with_bytes(self, live_bytes: u64, peak_bytes: Option<u64>) -> Self {
        Self { live_bytes, peak_bytes, ..self }
    }

    /// The C and C++ runtimes allocate for every module, so naming them singles nothing out.
    fn get_only_name(&self) -> Option<String> {
        let path = self.path.as_ref()?.as_bytes();
        let is_excluded = modules::is_cxx_runtime(path)
            || modules::stem(path) == b"libc"
            || DRIVER_NAMES.iter().any(|name| self.name.contains(name));
        let name = Names(modules::stem(path)).iter().next().filter(|_| !is_excluded)?;
        Some(String::from_utf8_lossy(name).into_owned())
    }

    pub fn format_row(&self) -> [String; Modules::COLUMNS.len()] {
        let format_size =
            |it: &SizeShare| format!("{} B ({})", it.bytes, text::format_percent(it.share));
        [
            text::escape_controls(&self.name),
            text::format_count(self.allocations),
            text::format_percent(self.share),
            self.peak_bytes.map_or("-".into(), |bytes| text::format_bytes(bytes as f64)),
            text::format_bytes(self.live_bytes as f64),
            self.typical_sizes.iter().map(format_size).collect::<Vec<_>>().join(", "),
        ]
    }
}
