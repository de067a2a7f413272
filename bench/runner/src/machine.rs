//! The hardware and system that results were measured on.

use std::process::{self, Command};
use std::{env, fs, thread};

use crate::sampler::count_unmapped_bytes;

pub fn describe_machine() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let [processor, system] =
        if cfg!(target_os = "macos") { describe_darwin() } else { describe_linux() };
    format!("{processor}, {cores} cores, {}, {system}", env::consts::ARCH)
}

fn describe_darwin() -> [String; 2] {
    let version = capture_stdout("sw_vers", &["-productVersion"]);
    [capture_stdout("sysctl", &["-n", "machdep.cpu.brand_string"]), format!("macOS {version}")]
}

fn describe_linux() -> [String; 2] {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let modes =
        fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("never");
    let (kernel, libc) =
        (capture_stdout("uname", &["-sr"]), capture_stdout("getconf", &["GNU_LIBC_VERSION"]));
    let mut system = format!("{kernel}, {libc}, transparent huge pages set to `{mode}`");
    if count_unmapped_bytes(process::id()).is_none() {
        system += " (memory is RSS, since counting whole huge pages needs root and Linux 6.7)";
    }
    [model.map_or("an unnamed processor", |(_, model)| model).to_owned(), system]
}

fn capture_stdout(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().map(|output| output.stdout);
    String::from_utf8_lossy(&output.unwrap_or_default()).trim().to_owned()
}
