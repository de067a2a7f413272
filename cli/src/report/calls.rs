//! The sections on pooled and forwarded calls, and on block sizes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use maud::{Html, html};
use tinymemmgr_protocol::profile::AllocationStats;
use tinymemmgr_protocol::record::Record;

use super::markup::{render_figure, render_table};
use crate::profile::{Heap, MAX_CLASS_SIZE};
use crate::report::chart::{self, Axes, Series};
use crate::text;

/// The chart has one group of bars for each quadrupling of size.
const GROUP_BITS: u32 = 2;

pub fn render_section(heap: &Heap, record: &Record) -> Result<Html> {
    let forwarded = heap.total_allocations.saturating_sub(heap.pooled_allocations);
    let share =
        |calls: u64| text::format_percent(calls as f64 / heap.total_allocations.max(1) as f64);
    let first_large = heap.sizes.partition_point(|(size, _)| *size <= MAX_CLASS_SIZE);
    let (small, large) = heap.sizes.split_at(first_large);
    Ok(html! {
        h2 { "Pooled and forwarded calls (estimates)" }
        table.numbers {
            @for (name, calls) in [("Pooled allocations", heap.pooled_allocations), ("Forwarded allocations", forwarded)] {
                tr { td { (name) } td { (text::format_count(calls)) } td { (share(calls)) } }
            }
            tr {
                td { "Returned to the system" }
                td { (text::format_bytes(record.released_bytes.load(Relaxed) as f64)) }
            }
        }
        @if !heap.sizes.is_empty() {
            h2 { "Block sizes (estimates)" }
            (render_figure("Each range of sizes' share of the calls and of the bytes at the peak", |width| draw_chart(width, &heap.sizes))?)
            @if !large.is_empty() {
                h3 { "Large blocks" }
                (render_sizes(large, |size| format!("≤ {}", text::format_bytes(size as f64))))
            }
            details { summary { "Every small size" } (render_sizes(small, |size| size.to_string())) }
        }
    })
}

fn render_sizes(sizes: &[(u64, AllocationStats)], format_size: fn(u64) -> String) -> Html {
    let rows = sizes.iter().map(|(size, stats)| {
        let [peak, live] =
            [stats.peak_bytes, stats.live_bytes].map(|it| text::format_bytes(it as f64));
        [format_size(*size), text::format_count(stats.allocations), peak, live]
    });
    render_table(["Size", "Allocations", "At the peak", "Never freed"], rows)
}

fn draw_chart(width: u32, sizes: &[(u64, AllocationStats)]) -> Result<String> {
    let mut groups = BTreeMap::<u32, [f64; 2]>::new();
    for (size, stats) in sizes {
        let bits = (size.saturating_sub(1).max(1).ilog2() + 1).next_multiple_of(GROUP_BITS);
        let [calls, bytes] = groups.entry(bits).or_default();
        *calls += stats.allocations as f64;
        *bytes += stats.peak_bytes as f64;
    }
    let series = [(0, "Allocations"), (1, "Bytes at the peak")].map(|(column, name)| {
        let values = || groups.values().map(|sums| sums[column]);
        let total = values().sum::<f64>().max(1.0);
        Series { name: name.into(), values: values().map(|sum| 100.0 * sum / total).collect() }
    });
    let label = |&bits: &u32| text::format_bytes(f64::from(bits).exp2()).replace(".00", "");
    chart::bars(
        width,
        Axes { x: "Block size, up to", y: "Share in %" },
        &groups.keys().map(label).collect::<Vec<_>>(),
        &series,
    )
}
