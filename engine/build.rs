//! In a release build, creates `libtinymemmgr_engine.a`: one object that exports only the C API.
//!
//! Cargo's `staticlib` is unsuitable. It bundles `compiler_builtins`, whose `floor`, `sqrt` and
//! others would replace libm's throughout a program, and need Rust's unwinder to link.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs, io};

const NAME: &str = "tinymemmgr_engine";
const SOURCES: [&str; 5] = ["src", "rust", "../crates/pool", "../crates/runtime", "../Cargo.toml"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if get_env("PROFILE") != "release" || env::var_os("CARGO_FEATURE_STANDALONE").is_some() {
        return Ok(());
    }
    let out_directory = PathBuf::from(get_env("OUT_DIR"));
    let object = compile_object(&out_directory.join("nested"))?;
    cc::Build::new().cargo_metadata(false).object(&object).compile(NAME);
    let archive = move_to_profile_directory(&out_directory, object.metadata()?.modified()?)?;
    for path in SOURCES.map(Path::new).into_iter().chain([&*archive]) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    Ok(())
}

/// The only write outside `OUT_DIR`. `cargo build --release` is documented to leave the archive in
/// `target/release`, where cargo puts only its own artifacts.
///
/// The archive gets the object's modification time, so that cargo and make see no change.
fn move_to_profile_directory(out_directory: &Path, modified: SystemTime) -> io::Result<PathBuf> {
    let build_directory = out_directory.ancestors().find(|path| path.ends_with("build"));
    let profile_directory =
        build_directory.and_then(Path::parent).expect("OUT_DIR is within release/build");
    let file_name = format!("lib{NAME}.a");
    fs::File::options().write(true).open(out_directory.join(&file_name))?.set_modified(modified)?;
    fs::rename(out_directory.join(&file_name), profile_directory.join(&file_name))?;
    Ok(profile_directory.join(file_name))
}

/// Link-time optimization merges every dependency, including `core`, and makes its symbols local.
fn compile_object(target_directory: &Path) -> io::Result<PathBuf> {
    let object = target_directory.join("tinymemmgr.o");
    // An exception from the callback of `tinymemmgr_alloc_or` must unwind through Rust frames. The
    // flag goes last, so that it overrides the user's.
    let mut flags = get_env("CARGO_ENCODED_RUSTFLAGS");
    flags.extend((!flags.is_empty()).then_some('\x1f'));
    flags.push_str("-Cforce-unwind-tables=yes");
    let status = Command::new(get_env("CARGO"))
        .args(["rustc", "--release", "--lib", "--crate-type=staticlib", "--features=standalone"])
        .args(["--target", &get_env("TARGET"), "--target-dir"])
        .arg(target_directory)
        .args(["--", &format!("--emit=obj={}", object.display())])
        // Sharing the outer cargo's build directory would deadlock on its lock file.
        .env("CARGO_BUILD_BUILD_DIR", target_directory)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env("CARGO_PROFILE_RELEASE_LTO", "fat")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .status()?;
    assert!(status.success(), "the nested `cargo rustc` failed ({status}); see its output");
    Ok(object)
}

fn get_env(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("cannot read {name}, which cargo sets: {error}"))
}
