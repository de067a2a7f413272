//! Compiles the interpose table, and tells the linker what an injected library needs.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=interpose");
    let link = |argument: &str| println!("cargo::rustc-cdylib-link-arg={argument}");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos") {
        // Nothing refers to the table, so the linker would skip it in an archive.
        let mut table = cc::Build::new();
        for object in table.file("interpose/table.c").compile_intermediates() {
            link(&object.display().to_string());
        }
        println!("cargo::rustc-link-lib=System");
        // The libc crate links libiconv, which this library does not use.
        link("-Wl,-dead_strip_dylibs");
        link("-Wl,-install_name,@rpath/libtinymemmgr.dylib");
        // Without padding for its load command, `codesign` silently overwrites the first function.
        link("-Wl,-headerpad,0x1000");
        // The SDK may not know the newest weak imports. dyld then looks them up by name alone.
        link("-Wl,-undefined,dynamic_lookup");
    } else {
        println!("cargo::rustc-link-lib=c");
        println!("cargo::rustc-link-lib=pthread");
        // Blocks, destructors and fork handlers outlive a `dlclose`.
        link("-Wl,-z,nodelete");
        link("-Wl,-soname,libtinymemmgr.so");
    }
}
