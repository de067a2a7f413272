//! The benchmarks. Each is one entry of [`GROUPS`], and one row of the results.

use crate::games;
use crate::workload::Workload::{self, Direct, MachO, Synthetic};
use crate::workload::{self, Program};

/// Benchmarks that share a table.
pub struct Group {
    pub name: &'static str,
    pub title: &'static str,
    pub benchmarks: &'static [Benchmark],
}

pub struct Benchmark {
    pub name: &'static str,
    pub description: &'static str,
    pub workload: Workload,
    /// Replaces a long `workload` under `--short`.
    pub short_workload: Option<Workload>,
    pub schedule: Schedule,
    pub round_count: usize,
    /// The metrics to show. Each name ends in its unit, or in what it counts.
    pub metrics: &'static [&'static str],
    /// Set for every allocator.
    pub environment: &'static [(&'static str, &'static str)],
    pub has_peers: bool,
    /// Whether its group includes it only under `--held-out`.
    pub is_held_out: bool,
}

/// How the runs of a benchmark share the machine's cores.
#[derive(Clone, Copy, PartialEq)]
pub enum Schedule {
    /// Our run and a rival's at once on one core, with one pair on each core.
    Paired,
    /// One run on each core.
    OnePerCore,
    /// One run at a time, on all cores.
    Sequential,
    /// For runs that mostly sleep: all at once, started this many milliseconds apart.
    Staggered(u64),
}
use Schedule::*;

impl Benchmark {
    const fn new(name: &'static str, workload: Workload, description: &'static str) -> Self {
        Self {
            name,
            description,
            workload,
            short_workload: None,
            schedule: Paired,
            round_count: 3,
            metrics: &["cpu_ns"],
            environment: &[],
            has_peers: true,
            is_held_out: false,
        }
    }

    /// The synthetic workload that is called `name`.
    const fn synthetic(name: &'static str, description: &'static str) -> Self {
        Self::new(name, Synthetic(name), description)
    }

    const fn program(name: &'static str, program: Program, description: &'static str) -> Self {
        Self::new(name, Workload::Program(program), description)
            .with_metrics(&["cpu_s", "faults", "peak_mib"])
    }

    const fn game(long: Program, short: Program, description: &'static str) -> Self {
        let benchmark = Self::program(long.name, long, description).with_schedule(Paired, 1);
        Self { short_workload: Some(Workload::Program(short)), ..benchmark }
    }

    const fn mach_o(name: &'static str, pattern: &'static str) -> Self {
        Self::new(name, MachO(pattern), pattern)
            .with_schedule(Sequential, 3)
            .with_environment(&[("MallocNanoZone", "1")])
            .without_peers()
    }

    const fn with_schedule(self, schedule: Schedule, round_count: usize) -> Self {
        Self { schedule, round_count, ..self }
    }

    const fn with_metrics(self, metrics: &'static [&'static str]) -> Self {
        Self { metrics, ..self }
    }

    const fn with_environment(self, environment: &'static [(&'static str, &'static str)]) -> Self {
        Self { environment, ..self }
    }

    /// For threads that must run in parallel, which rules out pairs.
    const fn with_wall_time(self) -> Self {
        self.with_schedule(Sequential, 5).with_metrics(&["ns"])
    }

    const fn without_peers(self) -> Self {
        Self { has_peers: false, ..self }
    }

    const fn only_held_out(self) -> Self {
        Self { is_held_out: true, ..self }
    }
}

pub const THREE_GAMES: &[&str] = &["godot", "wesnoth", "minetest"];
pub const SIX_PATTERNS: &[&str] =
    &["tight-loop", "frame", "small-heap", "large-heap", "linked", "producer-consumer"];

/// Named sets of benchmarks whose first metrics get a geometric mean.
#[rustfmt::skip]
pub const MEANS: [(&str, &[&str]); 3] = [
    ("three games", THREE_GAMES),
    ("six patterns", SIX_PATTERNS),
    ("six direct patterns", &[
        "direct-tight-loop", "direct-frame", "direct-small-heap", "direct-large-heap",
        "direct-linked", "direct-producer-consumer",
    ]),
];

/// The group that runs only when it is named.
pub const EXTRAS: &str = "extras";

/// Selects [`QUICK_BENCHMARKS`].
pub const QUICK: &str = "quick";
/// Synthetic benchmarks that run on macOS too, and take about two minutes with two rivals.
#[rustfmt::skip]
pub const QUICK_BENCHMARKS: &[&str] = &[
    "tight-loop", "frame", "small-heap", "large-heap", "linked", "producer-consumer",
    "calloc", "realloc", "bulk", "grid", "large-temporaries", "trading", "64-threads",
    "audio", "after-unload", "loader", "dense", "levels", "sleeper", "few-blocks", "idle-threads",
];

const LEVEL_METRICS: &[&str] = &["early_waste_mib", "waste_mib", "firm_waste_mib", "peak_mib"];

#[rustfmt::skip]
pub const GROUPS: &[Group] = &[
    Group { name: "games", title: "Games", benchmarks: &[
        Benchmark::game(games::GODOT, games::GODOT_SHORT, "Streams in, plays and unloads two levels of scripted nodes, for 24 s")
            .with_metrics(&["cpu_s", "p99_frame_ms", "worst_frame_ms", "faults", "peak_mib"]),
        Benchmark::game(games::WESNOTH, games::WESNOTH_SHORT, "Two AIs play 120 matches of one turn"),
        Benchmark::game(games::MINETEST, games::MINETEST_SHORT, "A server generates terrain for 15 s"),
        Benchmark::program("godot-frames", games::GODOT_SHORT, "Three levels at full speed: a load, and the frames after it")
            .with_schedule(OnePerCore, 3).with_metrics(&["load_ms", "p99_frame_ms", "worst_frame_ms"]),
        Benchmark::program("godot-menu", games::GODOT_SHORT, "The same, ten seconds after the last unload")
            .with_schedule(Staggered(800), 1).with_metrics(&["menu_mib"]).with_environment(&[("MENU_SECONDS", "10")]),
    ] },
    Group { name: "stutter", title: "Stutter", benchmarks: &[
        Benchmark::synthetic("audio", "One block every 5 ms, while another thread unloads 512 MiB and sleeps; slow is over 0.25 ms")
            .with_schedule(Staggered(800), 1).with_metrics(&["worst_call_ms", "slow_calls"]),
        Benchmark::synthetic("after-unload", "Frames of 500 blocks, from 1.5 s after 512 MiB are unloaded; 1 block in 100 survives")
            .with_schedule(Staggered(800), 1).with_metrics(&["worst_frame_ms", "unload_ms", "early_waste_mib", "waste_mib"]),
        Benchmark::synthetic("loader", "180 frames grow the heap beside a starved loader at nice 19")
            .with_schedule(Sequential, 1).with_metrics(&["sleeping_frames", "worst_frame_ms", "worst_wall_ms"]),
        Benchmark::synthetic("after-textures", "Frees 512 textures of 1 MiB, allocates small blocks, and reloads the textures")
            .with_schedule(OnePerCore, 1).with_metrics(&["worst_call_ms", "faults"]),
    ] },
    Group { name: "memory", title: "Memory", benchmarks: &[
        Benchmark::synthetic("dense", "256 MiB, beyond the requests rounded up to 16 bytes")
            .with_schedule(OnePerCore, 1).with_metrics(&["excess_percent"]),
        Benchmark::synthetic("levels", "Five levels of 80 MiB, of which 1 block in 500 survives; then light play")
            .with_schedule(Staggered(700), 1).with_metrics(LEVEL_METRICS),
        Benchmark::synthetic("levels-sleep", "The same, with no call after the last unload")
            .with_schedule(Staggered(700), 1).with_metrics(LEVEL_METRICS),
        Benchmark::synthetic("sleeper", "Allocates and frees 60 MiB, then sleeps")
            .with_schedule(Staggered(100), 1).with_metrics(&["firm_waste_mib", "waste_mib"]),
        Benchmark::synthetic("few-blocks", "Keeps 16 blocks of 32 to 256 KiB live, and replaces them in each frame")
            .with_schedule(Staggered(50), 1).with_metrics(&["peak_mib"]),
        Benchmark::synthetic("idle-threads", "100 mostly idle threads serve requests of up to 32 KiB; stacks count")
            .with_schedule(Staggered(500), 1).with_metrics(&["peak_mib"]),
        Benchmark::synthetic("parked-once", "64 threads run a frame of 10,000 blocks and wait; stacks count")
            .with_schedule(Staggered(150), 3).with_metrics(&["waste_mib"]),
        Benchmark::synthetic("parked", "The same after four frames")
            .with_schedule(Staggered(300), 1).with_metrics(&["waste_mib"]),
        #[cfg(target_os = "linux")]
        Benchmark::synthetic("slow-load", "Loads 48 MiB at 6 MiB/s; the share that is not on huge pages")
            .with_schedule(Staggered(50), 1).with_metrics(&["base_page_percent", "waste_mib"]),
        Benchmark::synthetic("soak", "1,000 levels of 3 MiB: the last ten against the ten up to the 100th")
            .with_schedule(OnePerCore, 1).with_metrics(&["growth_percent", "resident_mib"]),
    ] },
    Group { name: "programs", title: "Other programs", benchmarks: &[
        Benchmark::program("freeciv", games::FREECIV, "Seven AIs play. It allocates little, so it is a control"),
        Benchmark::program("cmake", workload::CMAKE, "Computes build rules for assets"),
        Benchmark::program("lua", workload::LUA, "Entities exchange events. Its hashing differs between runs").with_schedule(Paired, 7),
        Benchmark::program("python", workload::PYTHON, "Trees and JSON, with `PYTHONMALLOC=malloc`"),
        Benchmark::program("jq", workload::JQ, "Aggregates a log"),
        Benchmark::program("clang", workload::CLANG, "Compiles one C++ file, the same at every seed"),
        Benchmark::program("ogre", workload::OGRE, "A scene graph with no window"),
        Benchmark::program("openttd", games::OPENTTD, "The title screen's map. Its work differs between runs"),
        Benchmark::program("perl", workload::PERL, "Indexes dialogue").only_held_out(),
        Benchmark::program("gcc", workload::GCC, "As `clang`").only_held_out(),
        Benchmark::program("only-ogre", workload::OGRE, "`ogre` with only `libOgreMain` pooled")
            .with_environment(&[("TINYMEMMGR_ONLY", "libOgreMain")]).without_peers(),
        Benchmark::program("start", workload::EMPTY, "Allocates one block and exits")
            .with_schedule(Sequential, 100).with_metrics(&["cpu_s", "faults"]),
    ] },
    Group { name: "patterns", title: "The six patterns", benchmarks: &[
        Benchmark::synthetic("tight-loop", "Allocates 8 blocks and frees them in reverse").with_schedule(Paired, 5),
        Benchmark::synthetic("frame", "Allocates 30,000 blocks and frees them in random order").with_schedule(Paired, 5),
        Benchmark::synthetic("small-heap", "Replaces a random one of 4,096 blocks").with_schedule(Paired, 5),
        Benchmark::synthetic("large-heap", "The same in 256 MiB"),
        Benchmark::synthetic("linked", "Builds, walks and frees lists on a fragmented heap; per node").with_schedule(Paired, 5),
        Benchmark::synthetic("producer-consumer", "One thread allocates and another frees").with_wall_time(),
        Benchmark::new("empty-calls", Synthetic("floor"), "`tight-loop` on two empty functions: the harness's overhead").without_peers(),
    ] },
    Group { name: "calls", title: "Other calls and sizes", benchmarks: &[
        Benchmark::new("calloc", Synthetic("small-heap --calls calloc"), "`small-heap` with `calloc`"),
        Benchmark::new("aligned", Synthetic("small-heap --calls aligned"), "The same, aligned to 16 to 128 bytes"),
        Benchmark::new("1-to-8-kib", Synthetic("small-heap --mix medium --scale 0.4"), "The same, with larger blocks"),
        Benchmark::new("8-to-256-kib", Synthetic("small-heap --mix large --scale 0.1"), "The same, with larger blocks still"),
        Benchmark::synthetic("realloc", "256 buffers grow in random order; per call"),
        Benchmark::synthetic("growing", "8,000 buffers grow round-robin by 64 bytes to 32 KiB; per call").with_schedule(OnePerCore, 1),
        Benchmark::synthetic("large-temporaries", "Allocates and frees 1 MiB in a loop"),
        Benchmark::synthetic("large-realloc", "Grows a block of 1 MiB by a few bytes; per call"),
        Benchmark::synthetic("large-growing", "A buffer grows by an eighth at a time to 64 MiB")
            .with_schedule(Paired, 1).with_metrics(&["cpu_ms", "faults", "peak_mib"]),
        Benchmark::program("containers", workload::CONTAINERS, "C++ strings, maps and closures").with_metrics(&["cpu_s"]),
        Benchmark::synthetic("bulk", "Allocates a million blocks, then frees them in order"),
        Benchmark::synthetic("grid", "Transposes grids that have one block for each row; per cell"),
        Benchmark::synthetic("teardown", "Frees 96 MiB in random order; per call"),
        Benchmark::synthetic("refused", "`malloc(1 << 60)` beside 100 MiB; per call").with_schedule(OnePerCore, 3),
        Benchmark::synthetic("bursts", "Fills and frees 32 MiB every 1.1 s; from the fourth burst on")
            .with_schedule(Staggered(150), 1).with_metrics(&["cpu_ms"]),
    ] },
    Group { name: "threads", title: "Threads", benchmarks: &[
        Benchmark::synthetic("short-threads", "Generations of 4 threads inherit blocks and replace them").with_wall_time(),
        Benchmark::new("come-and-go", Synthetic("come-and-go --mix long-tail"), "Generations of 4 threads swap blocks of up to 64 KiB").with_wall_time(),
        Benchmark::new("trading", Synthetic("trading --mix wide"), "Two threads swap blocks of up to 16 KB").with_wall_time(),
        Benchmark::synthetic("producers", "Two threads allocate 64 bytes at a time, and two free").with_wall_time(),
        Benchmark::synthetic("64-threads", "Each runs frames of 2,000 blocks").with_wall_time(),
        Benchmark::synthetic("neighbours", "Two threads get adjacent blocks, then replace their own").with_wall_time(),
        Benchmark::synthetic("200-threads", "Each uses 16 blocks, parks and exits; per thread").with_schedule(Sequential, 9),
        #[cfg(target_os = "linux")]
        Benchmark::synthetic("20000-threads", "The same").with_schedule(Sequential, 3).without_peers(),
    ] },
    Group { name: "direct", title: "Linked in", benchmarks: &[
        Benchmark::new("direct-tight-loop", Direct("tight-loop"), ""),
        Benchmark::new("direct-frame", Direct("frame"), ""),
        Benchmark::new("direct-small-heap", Direct("small-heap"), ""),
        Benchmark::new("direct-large-heap", Direct("large-heap"), ""),
        Benchmark::new("direct-linked", Direct("linked"), ""),
        Benchmark::new("direct-producer-consumer", Direct("producer-consumer"), "").with_wall_time(),
    ] },
    Group { name: EXTRAS, title: "Extras", benchmarks: &[
        Benchmark::synthetic("slow-bursts", "`bursts`, every 5 s").with_schedule(Staggered(150), 1).with_metrics(&["cpu_ms"]),
        Benchmark::synthetic("pauses", "Times each call as two levels load and unload")
            .with_schedule(OnePerCore, 3).with_metrics(&["p9999_us", "worst_us"]),
        Benchmark::mach_o("mach-o-tight-loop", "tight-loop"),
        Benchmark::mach_o("mach-o-frame", "frame"),
        Benchmark::mach_o("mach-o-small-heap", "small-heap"),
    ] },
];

pub fn list_all() -> impl Iterator<Item = (&'static Group, &'static Benchmark)> {
    GROUPS.iter().flat_map(|group| group.benchmarks.iter().map(move |benchmark| (group, benchmark)))
}

pub fn find(name: &str) -> Option<&'static Benchmark> {
    list_all().map(|(_, benchmark)| benchmark).find(|benchmark| benchmark.name == name)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_are_unique() {
        let mut names: HashSet<_> = GROUPS.iter().map(|group| group.name).chain([QUICK]).collect();
        for (_, benchmark) in list_all() {
            assert!(names.insert(benchmark.name), "{} is defined twice", benchmark.name);
        }
    }

    #[test]
    fn means_name_benchmarks_and_quick_ones_are_synthetic() {
        assert!(MEANS.iter().flat_map(|(_, names)| *names).all(|name| find(name).is_some()));
        for name in QUICK_BENCHMARKS {
            assert!(matches!(find(name).unwrap().workload, Synthetic(_)), "{name}");
        }
    }
}
