//! Reads the profiles of version 0.1.0, which have exact counts by module and no stacks.

use std::sync::atomic::Ordering::Relaxed;

use tinymemmgr_protocol::record::MAX_CLASSES;

use super::modules::{Module, Modules};
use crate::store::records::ProcessRecord;

const PATH_SIZE: usize = 256;
/// A zero-padded path, and then words: the live bytes, their peak, and each class's allocations.
const ENTRY_SIZE: usize = PATH_SIZE + 8 * (2 + MAX_CLASSES);

pub fn read_modules(process: &ProcessRecord) -> Option<Modules> {
    let (record, (entries, _)) =
        (&process.record, process.get_v1_profile()?.as_chunks::<ENTRY_SIZE>());
    let create_module = |path: Option<&str>, counts: &[u64]| {
        let sizes = record.classes.iter().map(|class| class.v1_block_size.load(Relaxed));
        let allocations = counts.iter().copied().fold(0, u64::saturating_add);
        Module::new(path, allocations, sizes.zip(counts.iter().copied()).collect())
    };
    // What no entry accounts for came from no known module.
    let mut other_counts = record.classes.each_ref().map(|it| it.pooled_allocations.load(Relaxed));
    let mut other_live_bytes = record.live_bytes.load(Relaxed);
    let mut modules = Vec::new();
    for (path, words) in entries.iter().map(|entry| entry.split_at(PATH_SIZE)) {
        let words: Vec<_> = words.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let (live_bytes, peak_bytes, counts) = (words[0], words[1], &words[2..]);
        other_counts.iter_mut().zip(counts).for_each(|(it, count)| *it = it.saturating_sub(*count));
        other_live_bytes = other_live_bytes.saturating_sub(live_bytes);
        let module =
            create_module(Some(String::from_utf8_lossy(path).trim_end_matches('\0')), counts);
        modules.push(module.with_bytes(live_bytes, Some(peak_bytes)));
    }
    modules.push(create_module(None, &other_counts).with_bytes(other_live_bytes, None));
    Some(Modules::new(modules, record.pooled_allocations()))
}
