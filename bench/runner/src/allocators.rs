//! The allocators that run a benchmark.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tinymemmgr_cli::inject::get_preload_path;

use crate::benchmarks::Benchmark;
use crate::dependencies::Dependencies;
use crate::options::Options;
use crate::workload::Workload;

pub const PEERS: [&str; 4] = ["mimalloc", "snmalloc", "jemalloc", "tcmalloc"];
pub const OURS: &str = "tinymemmgr";
pub const SYSTEM: &str = "system";
/// A second copy of our library, whose ratio to the first shows the measurement's noise.
pub const ITSELF: &str = "itself";

/// The rivals in the `direct` program: a name, a role and the value of its `--calls`.
const LINKED_RIVALS: [(&str, Role, &str); 5] = [
    ("C", Role::Interface, "c"),
    ("C++", Role::Interface, "pooled"),
    ("Rust", Role::Interface, "rust"),
    ("mimalloc crate", Role::Other, "mimalloc"),
    ("snmalloc crate", Role::Other, "snmalloc"),
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// A build of our injected library.
    Pool,
    /// Our pool, linked in.
    Interface,
    Other,
}

#[derive(Clone)]
pub struct AllocatorConfig {
    pub name: String,
    pub role: Role,
    pub library: Option<PathBuf>,
    pub environment: Vec<(String, String)>,
    /// The value of the `direct` program's `--calls`.
    pub calls: &'static str,
}

impl AllocatorConfig {
    fn new(name: &str, role: Role, library: Option<PathBuf>) -> Self {
        Self { name: name.to_owned(), role, library, environment: Vec::new(), calls: "malloc" }
    }
}

/// Returns the build that is measured, then the one that it is compared with, if any.
pub fn get_builds(
    options: &Options,
    dependencies: &mut Dependencies,
) -> Result<Vec<AllocatorConfig>> {
    let against = options.against.iter().map(|build| ("against", build, &options.against_env));
    let to_config = |(name, build, settings): (_, &String, &Vec<_>)| {
        let library = get_preload_path(&dependencies.copy_our_library(build, options.as_on_mac)?)?;
        let zeroing = options.as_on_mac.then(|| ("TINYMEMMGR_ZERO".to_owned(), "1".to_owned()));
        let environment = zeroing.into_iter().chain(settings.clone()).collect();
        Ok(AllocatorConfig { environment, ..AllocatorConfig::new(name, Role::Pool, Some(library)) })
    };
    [(OURS, &options.ours, &options.env)].into_iter().chain(against).map(to_config).collect()
}

/// Returns our library, then each of its rivals.
pub fn select_allocators(
    benchmark: &Benchmark,
    builds: &[AllocatorConfig],
    options: &Options,
    dependencies: &mut Dependencies,
) -> Result<Vec<AllocatorConfig>> {
    let is_selected = |name: &str| match &options.allocators[..] {
        [] => options.against.is_none() || name == OURS,
        names => names.iter().any(|selected| name.split(' ').next() == Some(selected)),
    };
    let mut configs = builds.to_vec();
    if let Workload::MachO(_) = benchmark.workload {
        configs = vec![AllocatorConfig {
            library: Some(dependencies.get_path("macho-tinymemmgr")?),
            ..configs.remove(0)
        }];
    }
    if is_selected(OURS) {
        configs.insert(1, AllocatorConfig { name: ITSELF.to_owned(), ..configs[0].clone() });
    }
    if let Workload::Direct(_) = benchmark.workload {
        configs.push(AllocatorConfig {
            name: "injected new".to_owned(),
            calls: "new",
            ..configs[0].clone()
        });
        let linked = LINKED_RIVALS
            .iter()
            .filter(|(name, role, _)| *role == Role::Interface || is_selected(name));
        configs.extend(linked.map(|&(name, role, calls)| AllocatorConfig {
            calls,
            ..AllocatorConfig::new(name, role, None)
        }));
        return Ok(configs);
    }
    if benchmark.has_peers {
        for library in &options.with {
            configs.push(AllocatorConfig::new(
                &library.to_string_lossy(),
                Role::Other,
                Some(get_preload_path(library)?),
            ));
        }
        for peer in PEERS.into_iter().filter(|peer| is_selected(peer)) {
            configs.push(AllocatorConfig::new(
                peer,
                Role::Other,
                Some(get_preload_path(&dependencies.get_path(peer)?)?),
            ));
        }
    }
    configs.extend(is_selected(SYSTEM).then(|| AllocatorConfig::new(SYSTEM, Role::Other, None)));
    Ok(configs)
}
