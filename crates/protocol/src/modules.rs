//! Matches names against a process's modules: its executable and its libraries.

/// A set of names fits in one word.
pub const MAX_NAMES: usize = u64::BITS as usize;
/// Follows a name in a message.
pub const UNMATCHED: &str = "matches no module whose allocations can be pooled";

/// Suffixes that a name may have where the file name lacks them, or has them after a version.
const SUFFIXES: [&str; 5] = [".dylib", ".framework", ".bundle", ".plugin", ".app"];

/// The value of `TINYMEMMGR_ONLY`. In a set of these names, bit `n` stands for name `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Names<'a>(pub &'a [u8]);

impl<'a> Names<'a> {
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        let parts = self.0.split(|byte| b":,".contains(byte));
        parts.map(<[u8]>::trim_ascii).filter(|name| !name.is_empty())
    }

    /// The set of names that match the module at `path`.
    pub fn matching(self, path: &[u8]) -> u64 {
        let names = self.iter().take(MAX_NAMES).enumerate();
        names.fold(0, |set, (bit, name)| set | u64::from(is_match(name, path)) << bit)
    }

    /// The names that are not in the set.
    pub fn outside(self, set: u64) -> impl Iterator<Item = &'a [u8]> {
        let names = self.iter().take(MAX_NAMES).enumerate();
        names.filter(move |(bit, _)| set >> bit & 1 == 0).map(|(_, name)| name)
    }
}

/// A name matches a file name with or without a version and an extension. It cannot contain a list
/// separator, so it may also end at one.
fn is_match(name: &[u8], path: &[u8]) -> bool {
    let rest = file_name(path).strip_prefix(stem(name));
    matches!(rest, Some([] | [b'.' | b',' | b':', ..] | [b'-', b'0'..=b'9', ..]))
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').find(|part| !part.is_empty()).unwrap_or(path)
}

/// The file name without `.so`, a version after that, or one of [`SUFFIXES`].
pub fn stem(path: &[u8]) -> &[u8] {
    let name = file_name(path);
    let is_so =
        |index: &usize| matches!(name[*index..], [b'.', b's', b'o'] | [b'.', b's', b'o', b'.', ..]);
    match (0..name.len()).find(is_so) {
        Some(index) => &name[..index],
        None => {
            SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes())).unwrap_or(name)
        }
    }
}

/// Whether a module on a Mac is part of the system.
pub fn is_apple_library(path: &[u8]) -> bool {
    path.starts_with(b"/usr/lib/") || path.starts_with(b"/System/Library/")
}

/// Whether the module is installed with the system, so that its file outlives any program.
pub fn is_system_library(path: &[u8]) -> bool {
    is_apple_library(path) || path.starts_with(b"/lib") || path.starts_with(b"/usr/lib")
}

/// Whether the library is a C++ runtime, whose `operator new` takes its blocks from `malloc`.
pub fn is_cxx_runtime(path: &[u8]) -> bool {
    ["libstdc++", "libc++", "libc++abi"].iter().any(|name| is_match(name.as_bytes(), path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_with_or_without_version_and_suffix() {
        for (name, path) in [
            ("libOgreMain", "/usr/lib/libOgreMain.so.1.12.10"),
            ("libOgreMain.so", "libOgreMain.so.1.12.10"),
            ("./lib/libz.so.1.2.13", "/usr/lib/libz.so.1"),
            ("libOgreMain.dylib", "/Game.app/Contents/Frameworks/libOgreMain.14.2.dylib"),
            ("Frameworks/Ogre.framework/", "/Ogre.framework/Versions/A/Ogre"),
            ("Papers", "/games/Papers, Please"),
            ("libSDL2", "libSDL2-2.0.so.0"),
            ("My Game.app", "/My Game.app/Contents/MacOS/My Game"),
        ] {
            assert!(is_match(name.as_bytes(), path.as_bytes()), "{name}");
        }
    }

    #[test]
    fn a_name_matches_no_other_module() {
        for path in ["libOgreMain.so", "libOgre-next.so", "libOgre_d.so", "/libOgre/game", ""] {
            assert!(!is_match(b"libOgre", path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn unmatched_names_are_those_outside_the_set() {
        let names = Names(b"liba, libb::game,");
        assert_eq!(names.matching(b"/x/libb.so"), 0b10);
        assert!(names.outside(0b10).eq([&b"liba"[..], b"game"]));
    }
}
