//! The stacks in pprof's format. The messages are those of its `profile.proto` that are used.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::stacks::Stack;

type Column = (&'static str, &'static str, fn(&Stack) -> u64);

/// pprof shows the last by default.
const COLUMNS: [Column; 5] = [
    ("alloc_objects", "count", |stack| stack.stats.allocations),
    ("alloc_space", "bytes", |stack| stack.stats.allocated_bytes),
    ("growth_space", "bytes", |stack| stack.growth_bytes),
    ("inuse_space", "bytes", |stack| stack.stats.live_bytes),
    ("peak_space", "bytes", |stack| stack.stats.peak_bytes),
];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration_ns: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64)]
    name: u64,
    #[prost(uint64)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated)]
    location_ids: Vec<u64>,
    #[prost(uint64, repeated)]
    values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64)]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64)]
    function_id: u64,
    #[prost(uint32)]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

pub fn write(stacks: &[Stack], seconds: f64, out: impl Write) -> io::Result<()> {
    let (mut strings, mut sites) = (IndexSet::from([""]), IndexSet::new());
    let mut intern = |text| strings.insert_full(text).0 as u64;
    let sample_types =
        COLUMNS.map(|(name, unit, _)| ValueType { name: intern(name), unit: intern(unit) });
    let mut profile = Profile { sample_types: sample_types.into(), ..Profile::default() };
    for stack in stacks {
        let location_ids =
            stack.sites.iter().map(|site| sites.insert_full(site).0 as u64 + 1).collect();
        profile.samples.push(Sample {
            location_ids,
            values: COLUMNS.map(|(.., get_value)| get_value(stack)).into(),
        });
    }
    for (id, site) in (1..).zip(sites) {
        let (name, file) = (intern(&site.name), intern(site.file.as_deref().unwrap_or_default()));
        profile.functions.push(Function { id, name, file });
        let lines = vec![Line { function_id: id, line: site.line.unwrap_or(0) }];
        profile.locations.push(Location { id, lines });
    }
    profile.strings = strings.into_iter().map(String::from).collect();
    profile.duration_ns = (seconds * 1e9) as u64;
    let mut out = GzEncoder::new(out, Compression::default());
    out.write_all(&profile.encode_to_vec())?;
    out.finish()?.flush()
}
