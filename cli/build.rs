//! Provides the library that the command embeds, so that an installed command needs no checkout.
//!
//! `TINYMEMMGR_EMBED` names a prebuilt file, by its absolute path. Otherwise a nested cargo builds
//! the workspace's root package, always in release mode.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=TINYMEMMGR_EMBED");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let out_directory = PathBuf::from(get_variable("OUT_DIR"));
    let library = match env::var_os("TINYMEMMGR_EMBED") {
        Some(prebuilt) => read_source(Path::new(&prebuilt)),
        // Clippy links no program, and may be checking a target that this host cannot link.
        None if env::var_os("CLIPPY_ARGS").is_some() => Vec::new(),
        None => fs::read(build_library(&out_directory)).expect("the library was just built"),
    };
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    println!("cargo::rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    fs::write(out_directory.join("library"), library).expect("OUT_DIR is writable");
}

fn read_source(path: &Path) -> Vec<u8> {
    println!("cargo::rerun-if-changed={}", path.display());
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// A Mac runs programs of both architectures, so there the library gets every slice for which
/// Rust's standard library is installed.
fn build_library(out_directory: &Path) -> PathBuf {
    if !get_variable("HOST").ends_with("darwin") || !get_variable("TARGET").ends_with("darwin") {
        return build_for_target(&get_variable("TARGET"), out_directory);
    }
    let sysroot = run_command(Command::new(get_variable("RUSTC")).args(["--print", "sysroot"]));
    let installed = Path::new(sysroot.trim_end()).join("lib/rustlib");
    // `rustup target add` changes this directory.
    println!("cargo::rerun-if-changed={}", installed.display());
    let slices = ["aarch64-apple-darwin", "x86_64-apple-darwin"]
        .into_iter()
        .filter(|target| installed.join(target).exists())
        .map(|target| build_for_target(target, out_directory));
    let universal = out_directory.join("universal.dylib");
    run_command(Command::new("lipo").arg("-create").args(slices).arg("-output").arg(&universal));
    universal
}

fn build_for_target(target: &str, out_directory: &Path) -> PathBuf {
    let directory = out_directory.join("nested");
    run_command(
        Command::new(get_variable("CARGO"))
            .current_dir("..")
            .args(["build", "--release", "--lib", "--package", "tinymemmgr", "--target", target])
            .arg("--target-dir")
            .arg(&directory)
            .env("CARGO_ENCODED_RUSTFLAGS", get_rustflags())
            // A build directory shared with the outer cargo would wait for its lock for ever.
            .env("CARGO_BUILD_BUILD_DIR", &directory),
    );
    let library = directory.join(target).join("release/libtinymemmgr");

    // Cargo lists the sources as `library: source source`, with a backslash before a path's spaces.
    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo lists the sources");
    let (_, sources) = rule.trim_end().split_once(": ").expect("the list is a make rule");
    for source in sources.replace("\\ ", "\0").split(' ').chain(["../Cargo.toml", "../Cargo.lock"])
    {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    library.with_extension(if target.ends_with("darwin") { "dylib" } else { "so" })
}

/// Returns this build's flags, plus those in `.cargo/config.toml`. `cargo install --git` does not
/// read that file, `RUSTFLAGS` overrides it, and the nested cargo inherits the outer one's flags.
fn get_rustflags() -> String {
    let config = include_str!("../.cargo/config.toml");
    let line =
        config.lines().find(|line| line.starts_with("rustflags")).expect("it sets rustflags");
    let inherited = get_variable("CARGO_ENCODED_RUSTFLAGS");
    let mut flags: Vec<_> = inherited.split('\x1f').filter(|flag| !flag.is_empty()).collect();
    let required: Vec<_> = line.split('"').skip(1).step_by(2).collect();
    flags.retain(|flag| !required.contains(flag));
    [flags, required].concat().join("\x1f")
}

fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn get_variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
