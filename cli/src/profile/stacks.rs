//! The call stacks that allocate, with names.

use std::cmp::Reverse;
use std::rc::Rc;

use indexmap::IndexMap;
use serde::ser::{Serialize, SerializeStruct, Serializer};
use tinymemmgr_protocol::modules::is_cxx_runtime;
use tinymemmgr_protocol::profile::{AllocationStats, Profile as Samples};

use super::heap::Heap;
use super::symbols::{Site, Symbols, get_file_name};
use super::trend;
use crate::store::records::ProcessRecord;
use crate::text;

/// Functions that only pass a request on to `malloc`. A call of one counts for its caller.
const WRAPPERS: [&str; 5] = ["operator new", "strdup", "strndup", "__strdup", "__strndup"];
pub const NO_STACK: &str = "(no stack was kept)";

#[derive(Clone, Default)]
pub struct Stack {
    /// Innermost first. It is empty for the samples whose stack was not kept.
    pub sites: Vec<Rc<Site>>,
    pub stats: AllocationStats,
    /// Over the whole run.
    pub growth_bytes: u64,
}

/// One way to order the stacks.
#[derive(Clone, Copy)]
pub enum Ranking {
    Growth,
    Peak,
    Allocations,
}

impl Ranking {
    pub const ALL: [Self; 3] = [Self::Growth, Self::Peak, Self::Allocations];

    pub fn title(self) -> &'static str {
        match self {
            Self::Growth => "Stacks that grow",
            Self::Peak => "Stacks that hold the most at the heap's peak",
            Self::Allocations => "Stacks that allocate most often",
        }
    }

    pub fn get_value(self, stack: &Stack) -> u64 {
        match self {
            Self::Growth => stack.growth_bytes,
            Self::Peak => stack.stats.peak_bytes,
            Self::Allocations => stack.stats.allocations,
        }
    }

    /// The stacks whose value is not 0, largest first.
    pub fn rank(self, stacks: &[Stack]) -> Vec<&Stack> {
        let mut ranked: Vec<_> = stacks.iter().filter(|stack| self.get_value(stack) > 0).collect();
        ranked.sort_by_key(|stack| Reverse(self.get_value(stack)));
        ranked
    }

    /// Such as "20.10 MiB (97%)", for a run of `seconds`.
    pub fn format_headline(self, stack: &Stack, stacks: &[Stack], seconds: f64) -> String {
        let (value, total) = (self.get_value(stack), stacks.iter().map(|it| self.get_value(it)));
        let amount = match self {
            Self::Growth => trend::format_rate(value as f64 / seconds),
            Self::Peak => text::format_bytes(value as f64),
            Self::Allocations => format!("{} allocations", text::format_count(value)),
        };
        format!("{amount} ({})", text::format_percent(value as f64 / total.sum::<u64>() as f64))
    }
}

impl Stack {
    /// Its innermost `frame_count` frames, each with its source location.
    pub fn format_lines(&self, frame_count: usize, max_name_width: usize) -> Vec<String> {
        let format_site = |site: &Rc<Site>| {
            let name = console::truncate_str(&site.name, max_name_width, "…");
            site.format_location().map_or_else(|| name.to_string(), |it| format!("{name} at {it}"))
        };
        let note = match self.sites.len() {
            0 => Some(NO_STACK.into()),
            length => (length > frame_count).then(|| format!("and {} more", length - frame_count)),
        };
        let lines = self.sites.iter().take(frame_count).map(format_site).chain(note);
        lines.map(|line| text::escape_controls(&line)).collect()
    }

    /// Replaces each run of unnamed frames in one library with one frame. Those of `program` keep
    /// their offsets, which are all that a stripped game has.
    pub fn collapse(&self, program: &str) -> Self {
        let is_same_run = |a: &Rc<Site>, b: &Rc<Site>| {
            let is_library = a.module.as_deref().map(get_file_name) != Some(get_file_name(program));
            !a.is_named && !b.is_named && a.module == b.module && is_library
        };
        let collapse_run = |run: &[Rc<Site>]| match &run[0].module {
            Some(path) if run.len() > 1 => Rc::new(Site {
                name: format!("{} (unnamed frames)", get_file_name(path)),
                module: Some(path.clone()),
                ..Site::default()
            }),
            _ => run[0].clone(),
        };
        Self { sites: self.sites.chunk_by(is_same_run).map(collapse_run).collect(), ..*self }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.stats.allocations += other.stats.allocations;
        self.stats.allocated_bytes += other.stats.allocated_bytes;
        self.stats.live_bytes += other.stats.live_bytes;
        self.stats.peak_bytes += other.stats.peak_bytes;
        self.growth_bytes += other.growth_bytes;
    }
}

impl Serialize for Stack {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("Stack", 7)?;
        let (names, locations): (Vec<_>, Vec<_>) =
            self.sites.iter().map(|site| (&site.name, site.format_location())).unzip();
        out.serialize_field("frames", &names)?;
        out.serialize_field("locations", &locations)?;
        out.serialize_field("growth_bytes", &self.growth_bytes)?;
        out.serialize_field("live_bytes", &self.stats.live_bytes)?;
        out.serialize_field("peak_bytes", &self.stats.peak_bytes)?;
        out.serialize_field("allocations", &self.stats.allocations)?;
        out.serialize_field("allocated_bytes", &self.stats.allocated_bytes)?;
        out.end()
    }
}

/// Returns each stack as it was sampled, with its id.
pub fn symbolize(
    process: &ProcessRecord,
    samples: &Samples,
    heap: &Heap,
    symbols: &mut Symbols,
) -> Vec<(usize, Stack)> {
    let is_wrapper = |site: &Rc<Site>| {
        WRAPPERS.iter().any(|name| site.name.trim_start_matches("__GI_").starts_with(name))
    };
    // The caller of `malloc` in a C++ runtime is almost surely `operator new`.
    let is_unnamed_new = |site: &Rc<Site>| {
        !site.is_named && site.module.as_ref().is_some_and(|path| is_cxx_runtime(path.as_bytes()))
    };
    symbols.reload_perf_map();
    let growth = heap.apportion_growth(samples);
    let named = samples.stacks().map(|(id, stack)| {
        let frames = samples.get_frames(stack);
        let mut sites = frames.flat_map(|it| symbols.find_sites(process, samples, it)).peekable();
        sites.next_if(is_unnamed_new);
        let mut sites: Vec<_> = sites.skip_while(is_wrapper).collect();
        sites.dedup_by(|a, b| a == b && a.module.is_none() && !a.is_named);
        let stats = samples.get_stats(&stack.stats.counters);
        let stats = if samples.is_pooled(id) { heap.calibration.apply(stats) } else { stats };
        (id, Stack { sites, stats, growth_bytes: growth.get(&id).copied().unwrap_or(0) })
    });
    named.collect()
}

/// Merges the stacks that read the same, such as the copies of an unrolled loop, and sorts them.
pub fn merge(stacks: impl Iterator<Item = Stack>) -> Vec<Stack> {
    let mut by_sites: IndexMap<_, Stack> = IndexMap::new();
    for mut stack in stacks {
        by_sites.entry(std::mem::take(&mut stack.sites)).or_default().add(&stack);
    }
    let mut stacks: Vec<_> =
        by_sites.into_iter().map(|(sites, it)| Stack { sites, ..it }).collect();
    stacks.sort_by_key(|Stack { stats, growth_bytes, .. }| {
        Reverse((*growth_bytes, stats.live_bytes, stats.peak_bytes, stats.allocated_bytes))
    });
    stacks
}
