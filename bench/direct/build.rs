//! Links the C library from the prefix in `TINYMEMMGR_PREFIX`, as a user's program would.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/pooled.cpp");
    if env::var_os("CARGO_FEATURE_LINKED").is_none() {
        return;
    }
    let prefix = env::var("TINYMEMMGR_PREFIX").expect("bench/provide.sh sets TINYMEMMGR_PREFIX");
    println!("cargo::rerun-if-env-changed=TINYMEMMGR_PREFIX");
    println!("cargo::rerun-if-changed={prefix}");
    let mut operators = cc::Build::new();
    println!("cargo::rerun-if-env-changed=TINYMEMMGR_LTO_CLANG");
    if let Some(clang) = env::var_os("TINYMEMMGR_LTO_CLANG") {
        operators.compiler(clang).flag("-flto");
    }
    operators.cpp(true).std("c++17").include(format!("{prefix}/include"));
    operators.file("src/pooled.cpp").compile("pooled");
    println!("cargo::rustc-link-search={prefix}/lib");
    println!("cargo::rustc-link-lib=static=tinymemmgr_engine");
}
