//! A process's memory over time, in parts that add up to what the system charges it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::trend::{self, Minimum, Series};
use crate::measure::Timeline;
use crate::os::snapshot::RegionUsage;
use crate::store::records::ProcessRecord;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    LiveBlocks,
    Fragmentation,
    Anonymous,
    Files,
    Graphics,
    Stacks,
    Code,
}

impl Part {
    pub const ALL: [Self; 7] = [
        Self::LiveBlocks,
        Self::Fragmentation,
        Self::Anonymous,
        Self::Files,
        Self::Graphics,
        Self::Stacks,
        Self::Code,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LiveBlocks => "Live malloc blocks",
            Self::Fragmentation => "Fragmentation",
            Self::Anonymous => "Anonymous mappings",
            Self::Files => "Mapped files",
            Self::Graphics => "Graphics drivers",
            Self::Stacks => "Thread stacks",
            Self::Code => "Code and the profile",
        }
    }

    /// What it means if this part grows.
    pub fn explain_growth(self) -> &'static str {
        match self {
            Self::LiveBlocks => "That is a leak or a cache, and the call stacks below show where.",
            Self::Fragmentation => "Free space builds up between blocks that are still live.",
            Self::Anonymous => "That is outside malloc: mmap, or a runtime's own heap.",
            Self::Files => "That is outside malloc: ever more pages of files stay mapped.",
            Self::Graphics => "That is outside malloc: look for unreleased textures and buffers.",
            Self::Stacks => "That is outside malloc: look for threads that are never joined.",
            Self::Code => "",
        }
    }
}

/// The measurements of one moment. Its fields are a stored format.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemorySample {
    regions: RegionUsage,
    pool_resident: u64,
    pool_live: u64,
    /// In blocks of the system's allocator, which include the sampled ones.
    system_live: u64,
}

impl MemorySample {
    pub fn new(regions: RegionUsage, process: Option<&ProcessRecord>) -> Self {
        let samples = process.and_then(ProcessRecord::get_profile);
        Self {
            regions,
            pool_resident: process.map_or(0, |it| it.record.resident_bytes.load(Relaxed)),
            pool_live: samples.map_or(0, |it| it.pool_held_bytes.load(Relaxed)),
            system_live: samples.map_or(0, |it| it.get_system_live_bytes()),
        }
    }

    pub fn total(&self) -> u64 {
        self.regions.total
    }

    /// The bytes of each of [`Part::ALL`]. Each is limited to what the others leave of the total,
    /// since a block that was never written is allocated but not charged.
    pub fn split(&self) -> [u64; Part::ALL.len()] {
        let RegionUsage { total, system_heap, code, files, graphics, stacks } = self.regions;
        let mut anonymous = total;
        let limits = [code, files, stacks, graphics, self.pool_resident];
        let mut take = |limit: u64| {
            let bytes = limit.min(anonymous);
            anonymous -= bytes;
            bytes
        };
        let [code, files, stacks, graphics, pool] = limits.map(&mut take);
        let system = take(system_heap.max(self.system_live));
        let live = self.pool_live.min(pool) + self.system_live.min(system);
        [live, pool + system - live, anonymous, files, graphics, stacks, code]
    }

    pub fn get_bytes(&self, part: Part) -> u64 {
        self.split()[part as usize]
    }

    /// Two estimates of the anonymous bytes, without the limits of [`Self::split`]. The first also
    /// has the system allocator's blocks that have mappings of their own. The second also has the
    /// free bytes of its heap, and lacks as many bytes as live blocks have never had written.
    pub fn estimate_anonymous_bytes(&self) -> [i64; 2] {
        let RegionUsage { total, system_heap, code, files, graphics, stacks } = self.regions;
        let known = code + files + graphics + stacks + self.pool_resident;
        [system_heap, self.system_live].map(|system| total as i64 - (known + system) as i64)
    }
}

/// What the command observed of one process. It is stored as JSON beside the process's record.
#[derive(Default, Serialize, Deserialize)]
pub struct MemoryLog {
    /// The process's age when it was last seen running. The samples' times are ages too.
    pub seconds: f64,
    pub peak_bytes: u64,
    pub samples: Timeline<MemorySample>,
}

impl MemoryLog {
    pub fn load(directory: &Path, process: &ProcessRecord) -> Option<Self> {
        serde_json::from_slice(&fs::read(get_path(directory, process)).ok()?).ok()
    }

    pub fn save(&self, directory: &Path, process: &ProcessRecord) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        Ok(file.persist(get_path(directory, process)).map(drop)?)
    }

    /// Its values count from the lowest, and for the child of a `fork` its times from the first sample.
    pub fn get_series(&self, get_bytes: impl Fn(&MemorySample) -> i64) -> Series {
        let points = self.samples.points();
        let start = points.first().map(|it| it.0).filter(|&it| it > self.seconds / 8.0);
        let to_ms = |seconds: f64| ((seconds - start.unwrap_or(0.0)) * 1e3) as u64;
        let min_bytes = points.iter().map(|(_, sample)| get_bytes(sample)).min().unwrap_or(0);
        let to_point = |(seconds, sample): &(f64, _)| Minimum {
            ms: to_ms(*seconds),
            bytes: get_bytes(sample).abs_diff(min_bytes),
            error: 0,
        };
        Series::new(points.iter().map(to_point), to_ms(self.seconds))
    }

    /// The samples without those of the shutdown.
    pub fn list_running_samples(&self) -> &[(f64, MemorySample)] {
        let end = trend::get_shutdown_ms((self.seconds * 1e3) as u64) as f64 / 1e3;
        let points = self.samples.points();
        &points[..points.partition_point(|(seconds, _)| *seconds <= end)]
    }
}

fn get_path(directory: &Path, process: &ProcessRecord) -> PathBuf {
    let started_at = process.record.started_at.load(Relaxed);
    directory.join(format!("memory-{}-{started_at}.json", process.pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_add_up_to_the_total_whatever_was_measured() {
        for (bits, total) in (0..256).flat_map(|bits| [0, 150, 900].map(|total| (bits, total))) {
            let [system_heap, code, files, graphics, stacks, pool_resident, pool_live, system_live] =
                std::array::from_fn(|index| (bits >> index & 1) * (50 + index as u64));
            let regions = RegionUsage { total, system_heap, code, files, graphics, stacks };
            let sample = MemorySample { regions, pool_resident, pool_live, system_live };
            assert_eq!(sample.split().iter().sum::<u64>(), total);
        }
    }
}
