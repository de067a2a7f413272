//! The command line.

use std::path::PathBuf;

use clap::Parser;
use itertools::Itertools;
use tinymemmgr_workloads::Input;
use tinymemmgr_workloads::input::{Mix, parse_scale};

use crate::benchmarks::{Benchmark, EXTRAS, Group, QUICK, QUICK_BENCHMARKS, Schedule};

// A mode is a concatenation of these suffixes, and follows a benchmark's name.
pub const HELD_OUT: &str = ", held out";
pub const AS_ON_MAC: &str = ", as on a Mac";
pub const BUSY: &str = ", busy";

/// The default `--rows` of `--against`.
const TUNING_ROWS: &str =
    "godot,wesnoth,minetest,cmake,lua,jq,patterns,come-and-go,trading,producers";
/// The options of the runs that `--publish` makes, the most important first.
const PUBLISHED_PARTS: [&str; 7] = [
    "--rows godot,wesnoth,minetest",
    "--rows godot-menu,stutter,memory",
    "--rows godot,wesnoth,minetest,levels --as-on-mac",
    "--rows godot,wesnoth,minetest --busy",
    "--rows patterns,threads --repeat 3",
    "--rows programs,calls --repeat 1",
    "--rows godot,wesnoth,minetest --held-out",
];
/// Above this `--scale`, staggered runs are sequential, or their heaps could exceed physical memory.
const MAX_STAGGERED_SCALE: f64 = 2.0;

/// Runs games, programs and synthetic workloads under tinymemmgr, its peers and the system
/// allocator. A BUILD is a library file of ours, a git revision, or `.` for the work tree
#[derive(Clone, Parser)]
#[command(name = "scripts/bench.sh", bin_name = "scripts/bench.sh", after_help = format_help())]
pub struct Options {
    /// Only these rows or groups of rows, separated by commas. `quick` takes about two minutes,
    /// and `extras` runs only when named
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub rows: Vec<String>,
    /// Only these rivals, separated by commas. `tinymemmgr` is our library against itself
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub allocators: Vec<String>,
    /// The build to measure
    #[arg(long, value_name = "BUILD", default_value = ".")]
    pub ours: String,
    /// Compare it with this build. By default with no peer, on a few rows and with more rounds
    #[arg(long, value_name = "BUILD")]
    pub against: Option<String>,
    /// A variable for the build that is measured
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub env: Vec<(String, String)>,
    /// A variable for the build of --against
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable, requires = "against")]
    pub against_env: Vec<(String, String)>,
    /// Also run this library, which may be any allocator
    #[arg(long, value_name = "LIBRARY")]
    pub with: Vec<PathBuf>,
    /// Rounds of each row [default: the row's own number, and more with --against or --short]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub repeat: Option<u16>,
    /// [default: 1, or 7919 when held out]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..1_000_000))]
    pub seed: Option<u32>,
    /// Multiplies the live blocks and the calls. At 8, `audio` and `after-unload` have heaps of
    /// 4 GiB [default: 1, or 1.3 when held out]
    #[arg(long, value_parser = parse_scale)]
    pub scale: Option<f64>,
    /// Run the three games at full speed for a second or two, for quick tuning. Their pages do not age
    #[arg(long)]
    pub short: bool,
    /// Use the seed, scale, sizes, maps and programs that are excluded from tuning
    #[arg(long)]
    pub held_out: bool,
    /// 16 KiB pages and zeroing for us, and no huge pages for anyone. A BUILD that is a file must
    /// have the feature `release-16k`
    #[arg(long)]
    pub as_on_mac: bool,
    /// Run beside two busy processes
    #[arg(long)]
    pub busy: bool,
    /// Give each run a core to itself instead of running pairs. It needs many more rounds
    #[arg(long)]
    pub unpaired: bool,
    /// Instead of comparing, split each row's CPU time into the allocator's code, page faults and
    /// memory system calls, with `perf`, as root on Linux. The recordings stay in target/bench/perf
    #[arg(long)]
    pub split: bool,
    /// Confirm that the libmalloc behind TINYMEMMGR_MACHO_RUNNER is optimised and finds its CPU
    /// without a system call, unlike Darling's stock build. Otherwise the `mach-o` rows are skipped
    #[arg(long)]
    pub fair_libmalloc: bool,
    /// Where the results go [default: target/bench/results.json, or published.json there]
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also write the result tables to this file
    #[arg(long, value_name = "FILE", conflicts_with = "split")]
    pub markdown: Option<PathBuf>,
    /// Report saved results instead of measuring. A later file's row replaces an earlier one's
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = RUN_OPTIONS, conflicts_with = "json")]
    pub from: Vec<PathBuf>,
    /// Measure the parts listed below, or read --from, and write the README's table and
    /// docs/performance*
    #[arg(long, conflicts_with_all = RUN_OPTIONS)]
    pub publish: bool,
    /// Print the groups and rows
    #[arg(long, exclusive = true)]
    pub list: bool,
}

#[rustfmt::skip]
const RUN_OPTIONS: [&str; 15] = [
    "rows", "allocators", "ours", "against", "env", "with", "repeat", "seed", "scale", "short",
    "held_out", "as_on_mac", "busy", "unpaired", "split",
];

fn format_help() -> String {
    format!(
        "Peers are built into .tools/peers, which needs CMake, make, a C++20 compiler and micromamba.\n\
         A missing program is installed with apt-get, or on macOS from conda-forge; otherwise its row\n\
         is skipped. TINYMEMMGR_MACHO_RUNNER is a command that takes NAME=VALUE... PROGRAM ARGUMENTS...\n\
         and runs an x86-64 Mach-O program. The exit status is non-zero if a run fails.\n\n\
         To publish in parts, run any of these with --json FILE, and then --from FILE... --publish:\n  {}",
        PUBLISHED_PARTS.join("\n  ")
    )
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Options {
    /// Returns the options of each run to make. `--publish` makes several.
    pub fn expand_runs(&self) -> Vec<Self> {
        if self.publish {
            let parse_part = |part: &str| Self {
                json: self.json.clone(),
                publish: true,
                ..Self::parse_from(["bench"].into_iter().chain(part.split(' ')))
            };
            PUBLISHED_PARTS.map(parse_part).into()
        } else if self.against.is_some() && self.rows.is_empty() {
            vec![Self { rows: TUNING_ROWS.split(',').map_into().collect(), ..self.clone() }]
        } else {
            vec![self.clone()]
        }
    }

    pub fn is_selected(&self, group: &Group, benchmark: &Benchmark) -> bool {
        let is_named = |name: &str| self.rows.iter().any(|selected| selected == name);
        let is_group_selected =
            is_named(group.name) || (self.rows.is_empty() && group.name != EXTRAS);
        is_named(benchmark.name)
            || (is_named(QUICK) && QUICK_BENCHMARKS.contains(&benchmark.name))
            || (is_group_selected && (self.held_out || !benchmark.is_held_out))
    }

    pub fn get_schedule(&self, benchmark: &Benchmark) -> Schedule {
        match benchmark.schedule {
            Schedule::Paired if self.unpaired => Schedule::OnePerCore,
            Schedule::Staggered(_) if self.get_input().scale > MAX_STAGGERED_SCALE => {
                Schedule::Sequential
            }
            schedule => schedule,
        }
    }

    pub fn get_round_count(&self, benchmark: &Benchmark) -> usize {
        let is_game = benchmark.short_workload.is_some();
        let round_count = if is_game && self.short { 3 } else { benchmark.round_count };
        match (self.repeat, &self.against) {
            (Some(repeat), _) => repeat.into(),
            (None, Some(_)) if round_count > 1 => 2 * round_count,
            (None, Some(_)) if is_game => 3,
            (None, _) => round_count,
        }
    }

    pub fn get_input(&self) -> Input {
        let (seed, scale, mix) =
            if self.held_out { (7919, 1.3, Mix::HeldOut) } else { (1, 1.0, Mix::Game) };
        Input { seed: self.seed.unwrap_or(seed).into(), scale: self.scale.unwrap_or(scale), mix }
    }

    /// Returns the suffixes by which this run differs from a default one. Results in different
    /// modes never replace each other, so a scaled or short run cannot be published as a full one.
    pub fn format_mode(&self) -> String {
        let scale = self.scale.map(|scale| format!(", scale {scale}")).unwrap_or_default();
        let suffixes = [
            (self.held_out, HELD_OUT),
            (self.as_on_mac, AS_ON_MAC),
            (self.busy, BUSY),
            (self.short, ", short"),
        ];
        suffixes.iter().filter_map(|&(is_set, suffix)| is_set.then_some(suffix)).join("") + &scale
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::benchmarks;

    fn parse(arguments: &str) -> Options {
        Options::parse_from(arguments.split(' '))
    }

    #[test]
    fn published_parts_never_measure_a_row_twice() {
        let mut rows = Vec::new();
        for run in parse("bench --publish").expand_runs() {
            let selected = benchmarks::list_all().filter(|(group, it)| run.is_selected(group, it));
            rows.extend(selected.map(|(_, it)| format!("{}{}", it.name, run.format_mode())));
        }
        assert!(rows.contains(&"godot, busy".to_owned()) && rows.iter().all_unique());
    }

    #[test]
    fn large_heaps_do_not_run_concurrently() {
        let benchmark = benchmarks::find("after-unload").unwrap();
        assert!(parse("bench --held-out").get_schedule(benchmark) == benchmark.schedule);
        assert!(parse("bench --scale 8").get_schedule(benchmark) == Schedule::Sequential);
    }
}
