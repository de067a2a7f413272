//! A Rust program on the global allocator, which also links the C library.

use std::collections::BTreeMap;

use tinymemmgr_alloc::{TinyMemMgr, owns, release_now, statistics};

#[global_allocator]
static ALLOCATOR: TinyMemMgr = TinyMemMgr;

#[link(name = "tinymemmgr_engine", kind = "static")]
unsafe extern "C" {
    safe fn tinymemmgr_alloc(size: usize, alignment: usize) -> *mut u8;
    safe fn tinymemmgr_owns(address: *const u8) -> i32;
}

#[repr(align(4096))]
struct Page(#[expect(dead_code)] u8);

fn run_workload() {
    let name = |id: u32| (id, format!("orc {id}"));
    let names = std::thread::spawn(move || (0..5000).map(name).collect::<BTreeMap<_, _>>());
    let names = names.join().unwrap();
    assert!(names.iter().all(|(&id, text)| *text == name(id).1 && owns(text.as_ptr())));

    let mut numbers = Vec::new();
    (0..100_000_u32).for_each(|number| numbers.push(number));
    assert!(!owns(numbers.as_ptr()) && numbers.iter().copied().eq(0..100_000));
    numbers.truncate(3);
    numbers.shrink_to_fit();
    assert!(owns(numbers.as_ptr()) && numbers == [0, 1, 2]);
    drop(numbers);
    assert_eq!(vec![0_u32; 3], [0; 3]);
    assert!((&raw const *Box::new(Page(0))).is_aligned());
}

fn count_held_blocks() -> u64 {
    release_now();
    statistics().held_blocks
}

fn main() {
    run_workload();
    let before = count_held_blocks();
    run_workload();
    assert_eq!(count_held_blocks(), before);

    let (from_c, from_rust) = (tinymemmgr_alloc(12, 4), Box::new([0_u32; 3]));
    assert!(tinymemmgr_owns(from_c) == 1 && !owns(from_c));
    assert!(tinymemmgr_owns(from_rust.as_ptr().cast()) == 0 && owns(from_rust.as_ptr()));
}
