//! glibc's reporting functions. Each adds the pool to the next allocator's heap, and changes neither.

use core::ffi::c_int;
use core::fmt::{self, Write};
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_runtime::output::Output;
use tinymemmgr_runtime::{POOL, alloc};

use super::next;

/// The maxima that the reports so far have seen: of the heap, of mapped blocks, and of their bytes.
static MAXIMA: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

#[unsafe(no_mangle)]
extern "C" fn mallinfo2() -> libc::mallinfo2 {
    get_heap_info()
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo() -> libc::mallinfo {
    // SAFETY: the two structures have the same ten integer fields, of 64 and of 32 bits.
    unsafe {
        transmute(
            transmute::<libc::mallinfo2, [usize; 10]>(get_heap_info()).map(|field| field as u32),
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_stats() {
    if !is_pool_in_use() {
        return next::MALLOC_STATS.get()();
    }
    let libc::mallinfo2 { arena, uordblks, hblkhd, .. } = get_heap_info();
    let [_, max_count, max_bytes] = MAXIMA.each_ref().map(|maximum| maximum.load(Relaxed));
    let mut output = Output::new(libc::STDERR_FILENO);
    for (title, mapped) in [("Arena 0", 0), ("Total (incl. mmap)", hblkhd)] {
        let (system, used) = (arena + mapped, uordblks + mapped);
        _ = writeln!(
            output,
            "{title}:\nsystem bytes     = {system:10}\nin use bytes     = {used:10}"
        );
    }
    _ = writeln!(output, "max mmap regions = {max_count:10}\nmax mmap bytes   = {max_bytes:10}");
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if options != 0 || !is_pool_in_use() {
        // SAFETY: the arguments go unchanged to the function that the program called.
        return unsafe { next::MALLOC_INFO.get()(options, stream) };
    }
    let libc::mallinfo2 { arena, ordblks, smblks, hblks, hblkhd, fsmblks, fordblks, .. } =
        get_heap_info();
    let (rest, maximum) = (fordblks - fsmblks, MAXIMA[0].load(Relaxed));
    let free = format_args!(
        "<total type=\"fast\" count=\"{smblks}\" size=\"{fsmblks}\"/>\n\
         <total type=\"rest\" count=\"{ordblks}\" size=\"{rest}\"/>"
    );
    let system = format_args!(
        "<system type=\"current\" size=\"{arena}\"/>\n<system type=\"max\" size=\"{maximum}\"/>\n\
         <aspace type=\"total\" size=\"{arena}\"/>\n<aspace type=\"mprotect\" size=\"{arena}\"/>"
    );
    _ = writeln!(
        Stream(stream),
        "<malloc version=\"1\">\n<heap nr=\"0\">\n<sizes>\n</sizes>\n{free}\n{system}\n</heap>\n{free}\n\
         <total type=\"mmap\" count=\"{hblks}\" size=\"{hblkhd}\"/>\n{system}\n</malloc>"
    );
    0
}

/// Invariant: it is open for writing.
struct Stream(*mut libc::FILE);

impl Write for Stream {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the stream is open, and the pointer and length are a slice's.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
        Ok(())
    }
}

fn is_pool_in_use() -> bool {
    POOL.committed_bytes() > 0
}

fn get_heap_info() -> libc::mallinfo2 {
    // glibc before 2.33 has only the 32-bit `mallinfo`.
    // SAFETY: the two structures have the same ten integer fields, of 32 and of 64 bits.
    let widen_mallinfo = || unsafe {
        let fields: [u32; 10] = transmute(next::MALLINFO.get()());
        transmute::<[usize; 10], libc::mallinfo2>(fields.map(|field| field as usize))
    };
    let mut info = next::MALLINFO2.resolve().map_or_else(widen_mallinfo, |mallinfo2| mallinfo2());
    let used_bytes = alloc::count_live_bytes();
    let free_bytes = POOL.committed_bytes().saturating_sub(used_bytes);
    info.arena += used_bytes + free_bytes;
    info.uordblks += used_bytes;
    info.fordblks += free_bytes;
    for (maximum, value) in MAXIMA.iter().zip([info.arena, info.hblks, info.hblkhd]) {
        maximum.fetch_max(value, Relaxed);
    }
    info
}
