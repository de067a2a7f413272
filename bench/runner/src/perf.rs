//! Splits a run's CPU time into categories, by the stacks that `perf` samples.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::allocators::AllocatorConfig;
use crate::dependencies::get_project_path;
use crate::injection;
use crate::launch::Launcher;

const SAMPLES_PER_SECOND: usize = 4000;
const CATEGORIES: [&str; 3] = ["allocator", "page faults", "memory calls"];
/// Kernel functions. `exit_mmap` unmaps the address space at exit.
const MEMORY_CALLS: [&str; 7] =
    ["sys_mmap", "sys_munmap", "sys_mremap", "sys_madvise", "sys_mprotect", "sys_brk", "exit_mmap"];
/// Substrings of symbol names in glibc's allocator, which also serves what the pool forwards, and the mangled
/// operators `new` and `delete`.
const ALLOCATOR_NAMES: [&str; 12] = [
    "malloc",
    "calloc",
    "realloc",
    "memalign",
    "_int_free",
    "libc_free",
    "cfree",
    "unlink_chunk",
    "tcache",
    "_Znw",
    "_Zna",
    "_Zd",
];

/// Prints a line for one run of each allocator, and keeps the recordings.
pub fn print_cpu_breakdown(
    launcher: &Launcher,
    allocators: &[AllocatorConfig],
    perf: &Path,
) -> Result<()> {
    let directory = get_project_path("target/bench/perf");
    fs::create_dir_all(&directory)?;
    for allocator in allocators {
        injection::verify_injection(launcher, allocator)?;
        let (benchmark, name) = (launcher.benchmark.name, allocator.name.replace(['/', ' '], "-"));
        let recording = directory.join(format!("{benchmark}-{name}.data"));
        let options = format!("record --quiet -g -e cpu-clock -F {SAMPLES_PER_SECOND} -o");
        let mut launcher = launcher.clone();
        launcher.wrapper = vec![perf.into()];
        launcher.wrapper.extend(options.split(' ').map(OsString::from));
        launcher.wrapper.push(recording.clone().into());
        let run = launcher.run(allocator)?;

        let mut script = Command::new(perf);
        script
            .args(["script", "--no-demangle", "--no-inline", "-F", "ip,sym,dso", "-i"])
            .arg(&recording);
        let stacks = String::from_utf8_lossy(&script.output()?.stdout).into_owned();
        ensure!(stacks.contains("kernel.kallsyms"), "perf cannot see the kernel: run as root");
        let library = run.library.as_deref().map(fs::canonicalize).transpose()?;
        let library = library.map(|path| path.display().to_string());
        let samples = stacks.split("\n\n").map(str::trim).filter(|stack| !stack.is_empty());
        let categories: Vec<_> =
            samples.map(|stack| classify_sample(stack, library.as_deref())).collect();

        let to_ms = |samples: usize| 1000 * samples / SAMPLES_PER_SECOND;
        print!("{benchmark:<18} {name:<12} {:5} ms", to_ms(categories.len()));
        for category in CATEGORIES {
            let samples = categories.iter().filter(|&&found| found == Some(category)).count();
            let percent = 100.0 * samples as f64 / categories.len() as f64;
            print!("   {category} {:4} ms {percent:4.1}%", to_ms(samples));
        }
        println!();
    }
    Ok(())
}

/// `stack` has a line for each frame, the innermost first.
fn classify_sample(stack: &str, library: Option<&str>) -> Option<&'static str> {
    let innermost = stack.lines().next()?;
    let is_in_runtime = ["/libc.so", "/libstdc++"].iter().any(|name| innermost.contains(name));
    let is_allocator = library.is_some_and(|library| innermost.contains(library))
        || (is_in_runtime && ALLOCATOR_NAMES.iter().any(|name| innermost.contains(name)));
    let is_fault = ["exc_page_fault", "do_mem_abort"].iter().any(|name| stack.contains(name));
    let is_call = MEMORY_CALLS.iter().any(|name| stack.contains(name));
    CATEGORIES
        .into_iter()
        .zip([is_allocator, is_fault, is_call])
        .find_map(|(category, is_match)| is_match.then_some(category))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_classified_by_its_stack() {
        let classify = |stack| classify_sample(stack, Some("/a/pool.so"));
        assert_eq!(classify("1 refill (/a/pool.so)\n2 main (/game)"), Some("allocator"));
        assert_eq!(classify("1 _int_free (/lib/libc.so.6)"), Some("allocator"));
        assert_eq!(
            classify("1 clear_page (k)\n2 exc_page_fault (k)\n3 refill (/a/pool.so)"),
            Some("page faults")
        );
        assert_eq!(classify("1 zap (k)\n2 __x64_sys_madvise (k)"), Some("memory calls"));
        assert_eq!(classify("1 kmalloc (k)\n2 __x64_sys_read (k)"), None);
        assert_eq!(classify("1 my_malloc (/game)"), None);
    }
}
