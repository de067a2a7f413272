//! The list of libraries that a system's loader inserts into a program.

/// How a loader reads its list.
pub struct Loader {
    pub variable: &'static str,
    separators: &'static [u8],
    /// Bytes that an entry cannot hold. There is no quoting.
    forbidden_bytes: &'static [u8],
    /// Whether calls reach the first entry before the last.
    pub first_wins: bool,
}

pub const DYLD: Loader = Loader {
    variable: "DYLD_INSERT_LIBRARIES",
    separators: b":",
    forbidden_bytes: b":",
    first_wins: false,
};

pub const LD_SO: Loader =
    Loader { variable: "LD_PRELOAD", separators: b": ", forbidden_bytes: b": $", first_wins: true };

/// The loader of the target system.
pub const LOADER: Loader = if cfg!(target_os = "macos") { DYLD } else { LD_SO };

/// A separator that both loaders accept.
pub const SEPARATOR: u8 = b':';

impl Loader {
    /// The list in an environment's `NAME=value`, if that is this loader's variable.
    pub fn list_in<'a>(&self, assignment: &'a [u8]) -> Option<&'a [u8]> {
        assignment.strip_prefix(self.variable.as_bytes())?.strip_prefix(b"=")
    }

    /// Skips empty entries, for which dyld kills the program.
    pub fn entries<'a>(&self, list: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let separators = self.separators;
        list.split(move |byte| separators.contains(byte)).filter(|entry| !entry.is_empty())
    }

    pub fn can_list(&self, path: &[u8]) -> bool {
        !path.iter().any(|byte| self.forbidden_bytes.contains(byte))
    }

    /// Removes every copy of `library` from `list`, in place, and returns the new length.
    pub fn remove(&self, list: &mut [u8], library: &[u8]) -> usize {
        let (mut from, mut length) = (0, 0);
        loop {
            let Some(entry) = self.entries(&list[from..]).next() else { return length };
            let start = entry.as_ptr().addr() - list.as_ptr().addr();
            from = start + entry.len();
            if !is_copy_of(entry, library) {
                if length > 0 {
                    list[length] = SEPARATOR;
                    length += 1;
                }
                list.copy_within(start..from, length);
                length += from - start;
            }
        }
    }
}

/// A loader reports a library by the path that it found, so only the files' names are compared.
pub fn is_copy_of(entry: &[u8], library: &[u8]) -> bool {
    let is_slash = |byte: &u8| *byte == b'/';
    entry.rsplit(is_slash).next() == library.rsplit(is_slash).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_linux_splits_at_spaces() {
        assert!(DYLD.entries(b":/a b::c:").eq([&b"/a b"[..], b"c"]));
        assert!(LD_SO.entries(b":/a b::c:").eq([&b"/a"[..], b"b", b"c"]));
    }

    #[test]
    fn every_copy_is_removed_and_the_list_is_compacted() {
        let mut list = *b" /x/pool.so a.so::pool.so:/b/carpool.so ";
        let length = LD_SO.remove(&mut list, b"/y/pool.so");
        assert_eq!(&list[..length], b"a.so:/b/carpool.so");
    }
}
