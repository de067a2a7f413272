//! Detects runtimes and allocators whose memory bypasses `malloc`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::format::Image;
use super::locate::Program;

/// A reason why the pool may load and yet help little.
#[derive(Clone, Copy, Serialize)]
pub struct Bypass {
    pub id: &'static str,
    pub effect: &'static str,
    /// Prefixes of linked libraries and of files next to the executable, any of which identifies it.
    #[serde(skip)]
    files: &'static [&'static str],
    #[serde(skip)]
    symbols: &'static [&'static str],
}

const OWN_MALLOC: Bypass = Bypass {
    id: "own-malloc",
    effect: "It defines its own malloc, so the pool will probably serve nothing.",
    files: &[],
    symbols: &[],
};

const BYPASSES: [Bypass; 11] = [
    Bypass {
        id: "unity",
        effect: "Unity has its own allocators, for the engine and for scripts.",
        files: &["UnityPlayer.", "GameAssembly."],
        symbols: &["il2cpp_init", "_Z10PlayerMain"],
    },
    Bypass {
        id: "unreal",
        effect: "Unreal Engine has its own allocator.",
        files: &[],
        symbols: &["_ZN13FMallocBinned", "_ZN14FMallocBinned"],
    },
    Bypass {
        id: "mono",
        effect: "Mono and .NET keep objects in a garbage-collected heap of their own.",
        files: &["libmono", "MonoBleedingEdge", "MonoBundle", "libcoreclr.", "mscorlib.dll"],
        symbols: &["mono_jit_init"],
    },
    Bypass {
        id: "jvm",
        effect: "A JVM keeps Java objects in a garbage-collected heap of its own.",
        files: &["libjli.", "libjvm.", "jre"],
        symbols: &["JNI_CreateJavaVM", "JLI_Launch"],
    },
    Bypass {
        id: "go",
        effect: "Go has its own heap, and only C code calls malloc.",
        files: &[],
        symbols: &[".gopclntab", ".go.buildinfo", "_gopclntab"],
    },
    Bypass {
        id: "javascript",
        effect: "V8 keeps JavaScript objects in a garbage-collected heap of its own.",
        files: &["libnode.", "Electron Framework", "nwjs Framework", "v8_context_snapshot"],
        symbols: &["_ZN2v87Isolate"],
    },
    Bypass {
        id: "spidermonkey",
        effect: "SpiderMonkey keeps JavaScript objects in a garbage-collected heap of its own.",
        files: &["libmozjs"],
        symbols: &["_Z13JS_NewContext", "_Z13JS_NewRuntime"],
    },
    Bypass {
        id: "luajit",
        effect: "LuaJIT has its own allocator for Lua's objects.",
        files: &["libluajit", "LuaJIT"],
        symbols: &["luaJIT_", "luaopen_jit"],
    },
    Bypass {
        id: "python",
        effect: "Python has its own small-block allocator, unless you set PYTHONMALLOC=malloc.",
        files: &["libpython"],
        symbols: &["Py_Initialize", "Py_BytesMain"],
    },
    Bypass {
        id: "linked-pool",
        effect: "It links tinymemmgr's direct interface, whose blocks do not pass through malloc.",
        files: &[],
        symbols: &["tinymemmgr_alloc"],
    },
    Bypass {
        id: "built-in-allocator",
        effect: "It brings an allocator of its own, and calls made straight to that stay there.",
        files: &["libjemalloc", "libmimalloc", "libtcmalloc", "libsnmalloc", "libtbbmalloc"],
        symbols: &["je_malloc", "_rjem_malloc", "mi_malloc", "tc_malloc", "rpmalloc", "GC_malloc"],
    },
];

/// Reads every symbol of the program, which is too slow for a launch.
pub fn find_bypasses(program: &Program, libraries: &[String]) -> Result<Vec<Bypass>> {
    let image = Image::open(&program.executable)?;
    let format = image.parse_format()?;
    let files = [libraries, &list_sibling_files(program)].concat();
    let symbols = format.list_names();
    let has_file = |prefix: &&str| files.iter().any(|file| file.starts_with(prefix));
    let has_symbol = |prefix: &&str| symbols.iter().any(|it| it.starts_with(prefix.as_bytes()));
    let is_match = |it: &Bypass| it.files.iter().any(has_file) || it.symbols.iter().any(has_symbol);
    let own_malloc = format.defines_malloc().then_some(OWN_MALLOC);
    Ok(own_malloc.into_iter().chain(BYPASSES.into_iter().filter(is_match)).collect())
}

/// Lists the names in the game's own directories. A shared `bin` directory is skipped.
fn list_sibling_files(program: &Program) -> Vec<String> {
    let executable = fs::canonicalize(&program.executable).unwrap_or_default();
    let is_shared =
        |directory: &&Path| directory.ends_with("bin") || directory.ends_with("usr/games");
    let own = executable.parent().filter(|directory| !is_shared(directory));
    let own =
        own.into_iter().flat_map(|directory| ["", "lib", "lib64"].map(|name| directory.join(name)));
    let in_bundle = program.bundle.iter().flat_map(|bundle| {
        ["", "Frameworks", "PlugIns", "Resources"].map(|name| bundle.join("Contents").join(name))
    });
    let entries = in_bundle.chain(own).flat_map(fs::read_dir).flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}
