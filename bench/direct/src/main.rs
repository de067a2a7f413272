//! Runs one of the six patterns through an allocator that is linked in, and prints its report.

mod heaps;

use clap::{Parser, ValueEnum};
use tinymemmgr_workloads::heap::{Heap, Malloc};
use tinymemmgr_workloads::metadata::MetadataAllocator;
use tinymemmgr_workloads::patterns::Pattern;
use tinymemmgr_workloads::{Input, Report, os};

#[global_allocator]
static ALLOCATOR: MetadataAllocator = MetadataAllocator;

#[derive(Parser)]
struct Arguments {
    pattern: Pattern,
    #[command(flatten)]
    input: Input,
    #[arg(long)]
    calls: Calls,
}

#[derive(Clone, Copy, ValueEnum)]
enum Calls {
    /// tinymemmgr_alloc
    C,
    /// The operators of tinymemmgr::pooled
    Pooled,
    /// Our GlobalAlloc
    Rust,
    /// For an injected allocator
    Malloc,
    /// The C++ runtime's operators, for an injected allocator
    New,
    Mimalloc,
    Snmalloc,
}

fn run_on_pool<H: Heap>(pattern: Pattern, input: Input, owns: fn(*const u8) -> bool) -> Report {
    let report = pattern.run::<H>(input);
    assert!(owns(H::allocate(48)), "the pool does not own a block of 48 bytes");
    report
}

fn main() {
    let Arguments { pattern, input, calls } = Arguments::parse();
    let library_owns = |block| heaps::tinymemmgr_owns(block) != 0;
    let report = match calls {
        Calls::C => run_on_pool::<heaps::C>(pattern, input, library_owns),
        Calls::Pooled => run_on_pool::<heaps::Pooled>(pattern, input, library_owns),
        Calls::Rust => run_on_pool::<heaps::Rust>(pattern, input, tinymemmgr_alloc::owns),
        Calls::Malloc => pattern.run::<Malloc>(input),
        Calls::New => pattern.run::<heaps::New>(input),
        Calls::Mimalloc => pattern.run::<heaps::Mimalloc>(input),
        Calls::Snmalloc => pattern.run::<heaps::Snmalloc>(input),
    };
    let report = Report { served_by: os::get_serving_library(), ..report };
    println!("{}", serde_json::to_string(&report).expect("a report has only string keys"));
}
