//! Programs that are recognized by their file name.

use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "fish", "busybox"];

/// Each name may have a target triple before it and a version after it, as in
/// `x86_64-linux-gnu-gcc-12`.
const BUILD_TOOL_PATTERN: &str = r"(?x) ^ (\w+(-\w+)?-(linux-gnu|linux-musl|darwin[\d.]*|mingw32)- | llvm-)?
    ( cmake | g?make | ninja | meson | scons | cargo | xcodebuild | xcrun | s?ccache
    | g?cc | [cg]\+\+ | clang(\+\+)? | rustc | swiftc? | swift-frontend | cc1(plus|obj)? | lto1
    | lto-wrapper | collect2 | as | ar | ranlib | strip | lld | (rust-lld|mold) | ld(64)?(\.\w+)?
    ) (-[\d.]+)? $";

/// Wine's loaders and server, as upstream, Debian and CrossOver name them.
const WINE_PATTERN: &str =
    r"^wine(loader|server)?(32|64)?(-(preloader|stable|staging|development))?$";

pub fn is_shell(program: &Path) -> bool {
    SHELLS.iter().any(|shell| program.ends_with(shell))
}

pub fn is_build_tool(program: &Path) -> bool {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| compile(BUILD_TOOL_PATTERN));
    PATTERN.is_match(get_name(program))
}

pub fn is_wine(program: &Path) -> bool {
    // The prefix test keeps other launches from compiling the pattern.
    get_name(program).starts_with("wine") && compile(WINE_PATTERN).is_match(get_name(program))
}

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the constant patterns are valid")
}

fn get_name(program: &Path) -> &str {
    program.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_match() {
        for name in ["/usr/bin/x86_64-linux-gnu-ld.bfd", "arm64-apple-darwin20.0.0-clang++-18"] {
            assert!(is_build_tool(name.as_ref()), "{name}");
        }
        assert!(["wine", "/a/wine64-preloader"].iter().all(|name| is_wine(name.as_ref())));
        for name in ["make-believe", "/cmake/game", "as-dusk-falls", "winery", "wine-tycoon"] {
            assert!(!is_build_tool(name.as_ref()) && !is_wine(name.as_ref()), "{name}");
        }
    }
}
