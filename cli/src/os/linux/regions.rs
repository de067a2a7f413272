//! Classifies a process's memory from `/proc/PID/smaps`.

use std::collections::HashSet;
use std::fs;

use libc::pid_t;
use tinymemmgr_protocol::record::EXTENSION;

use super::snapshot::RegionUsage;

/// The size and alignment of each heap of glibc's secondary arenas.
const ARENA_SIZE: u64 = 64 << 20;
/// An inaccessible mapping of up to this size is taken for the guard of the stack above it.
const MAX_GUARD_SIZE: u64 = 64 << 10;
const GRAPHICS_PREFIXES: [&str; 7] =
    ["/dev/dri/", "/dev/nvidia", "/dev/kfd", "/dev/mali", "/dmabuf", "/i915", "anon_inode:i915"];
/// Shared anonymous memory has a file name.
const ANONYMOUS_PREFIXES: [&str; 3] = ["/dev/zero", "/anon_hugepage", "/memfd:"];

struct Region<'a> {
    start: u64,
    end: u64,
    permissions: &'a str,
    name: &'a str,
    charged_bytes: u64,
}

/// Returns `None` if the process has exited, or has changed its mappings during the read.
pub fn read_usage(pid: pid_t) -> Option<RegionUsage> {
    let smaps = fs::read(format!("/proc/{pid}/smaps")).ok()?;
    let usage = classify(&parse_regions(&String::from_utf8_lossy(&smaps))?);
    // The file is cut short if the process exits while it is read.
    super::system::take_snapshot(pid).map(|_| usage).filter(|usage| usage.total > 0)
}

fn parse_regions(smaps: &str) -> Option<Vec<Region<'_>>> {
    let mut regions = Vec::<Region>::new();
    for line in smaps.lines() {
        let (key, value) = line.split_once(' ')?;
        let parse_bytes = || Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10);
        match key {
            "Rss:" | "Swap:" => regions.last_mut()?.charged_bytes += parse_bytes()?,
            // The kernel may take these pages at any time.
            "LazyFree:" => regions.last_mut()?.charged_bytes -= parse_bytes()?,
            _ if key.ends_with(':') => {}
            _ => {
                let (start, end) = key.split_once('-')?;
                let (start, mut fields) =
                    (u64::from_str_radix(start, 16).ok()?, value.splitn(5, ' '));
                // Mappings that were merged or split between two `read`s overlap.
                if regions.last().is_some_and(|previous| previous.end > start) {
                    return None;
                }
                regions.push(Region {
                    start,
                    end: u64::from_str_radix(end, 16).ok()?,
                    permissions: fields.next()?,
                    name: fields.nth(3).unwrap_or_default().trim(),
                    charged_bytes: 0,
                });
            }
        }
    }
    Some(regions)
}

fn classify(regions: &[Region]) -> RegionUsage {
    let executable_files: HashSet<_> =
        regions.iter().filter(|it| it.permissions.contains('x')).map(|it| it.name).collect();
    let is_inaccessible = |it: &&Region| it.permissions == "---p" && it.name.is_empty();
    let mut usage = RegionUsage::default();
    for (index, region @ &Region { start, end, name, .. }) in regions.iter().enumerate() {
        let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
        let below = regions[..index].last().filter(is_inaccessible);
        let above = regions.get(index + 1).filter(is_inaccessible);
        let has_guard =
            below.is_some_and(|it| it.end == start && start - it.start <= MAX_GUARD_SIZE);
        let is_arena = start.is_multiple_of(ARENA_SIZE)
            && above.is_some_and(|it| (it.start, it.end) == (end, start + ARENA_SIZE));
        usage.total += region.charged_bytes;
        *match name {
            "[heap]" => &mut usage.system_heap,
            "" if is_arena => &mut usage.system_heap,
            "" if has_guard && region.permissions == "rw-p" => &mut usage.stacks,
            _ if name.starts_with('[') && name.contains("stack") => &mut usage.stacks,
            _ if has_prefix(&GRAPHICS_PREFIXES) => &mut usage.graphics,
            _ if !name.starts_with('/') || has_prefix(&ANONYMOUS_PREFIXES) => continue,
            _ if executable_files.contains(name) || name.ends_with(EXTENSION) => &mut usage.code,
            _ => &mut usage.files,
        } += region.charged_bytes;
    }
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_mapping_is_classified() {
        let mappings = [
            ("1000-2000 r--p 0 08:01 5   /games/My Game", 1),
            ("2000-3000 r-xp 0 08:01 5   /games/My Game", 2),
            ("3000-4000 rw-p 0 00:00 0   [heap]", 4),
            ("4000000-4021000 rw-p 0 00:00 0 ", 8),
            ("4021000-8000000 ---p 0 00:00 0 ", 0),
            ("8000000-8100000 rw-p 0 00:00 0 ", 16),
            ("9000000-9001000 ---p 0 00:00 0 ", 0),
            ("9001000-9801000 rw-p 0 00:00 0 ", 32),
            ("a000000-a100000 rw-s 0 00:05 9   /dev/dri/renderD128", 64),
            ("b000000-b100000 r--p 0 08:01 6   /games/level.pak", 128),
            ("c000000-c100000 rw-s 0 00:01 7   /dev/zero (deleted)", 256),
            ("d000000-d100000 rw-p 0 00:00 0   [stack]", 512),
        ];
        let smaps = mappings.map(|(header, kib)| {
            format!("{header}\nRss: {} kB\nLazyFree: 3 kB\nSwap: 0 kB\nVmFlags: rd\n", kib + 3)
        });
        let usage = classify(&parse_regions(&smaps.concat()).unwrap());
        let RegionUsage { total, system_heap, code, files, graphics, stacks } = usage;
        let kib = [total, system_heap, code, files, graphics, stacks].map(|bytes| bytes >> 10);
        assert_eq!(kib, [1023, 4 + 8, 1 + 2, 128, 64, 32 + 512]);
        assert!(parse_regions(&format!("{}{}", smaps[2], smaps[2])).is_none());
    }
}
