//! The trie in which a Mach-O image lists its exports.

use core::ffi::CStr;

use object::macho::EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION;

/// Ends a walk through a cycle of empty labels.
const MAX_DEPTH: usize = 128;

/// Returns the offset from the Mach-O header of a C function with a regular or weak definition.
pub fn find_function_offset(trie: &[u8], name: &CStr) -> Option<usize> {
    let mut terminal = find_terminal(trie, b"_".iter().chain(name.to_bytes()))?;
    let (flags, offset) = (read_uleb128(&mut terminal)?, read_uleb128(&mut terminal)?);
    (flags & !usize::from(EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION) == 0).then_some(offset)
}

/// Returns the terminal data of the node for `name`. A node is a ULEB128 size, the terminal data,
/// an edge count, and for each edge a label and a child offset. A label may be empty: ld64 makes
/// one for a name that it adds after a longer name with that prefix.
fn find_terminal<'a>(trie: &[u8], mut name: impl Iterator<Item = &'a u8> + Clone) -> Option<&[u8]> {
    let mut node = trie;
    for _ in 0..MAX_DEPTH {
        let size = read_uleb128(&mut node)?;
        let (terminal, rest) = node.split_at_checked(size)?;
        if name.clone().next().is_none() && !terminal.is_empty() {
            return Some(terminal);
        }
        let (&edge_count, mut edges) = rest.split_first()?;
        let (label_length, child_offset) = (0..edge_count).find_map(|_| {
            let label = CStr::from_bytes_until_nul(edges).ok()?.to_bytes();
            edges = &edges[label.len() + 1..];
            let child_offset = read_uleb128(&mut edges)?;
            let is_prefix = name.clone().take(label.len()).copied().eq(label.iter().copied());
            is_prefix.then_some((label.len(), child_offset))
        })?;
        name.by_ref().take(label_length).for_each(drop);
        node = trie.get(child_offset..)?;
    }
    None
}

/// Reads a ULEB128 and advances `bytes` past it.
fn read_uleb128(bytes: &mut &[u8]) -> Option<usize> {
    let last_index = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last_index)?;
    Some(digits.iter().rfold(0, |number, digit| number << 7 | usize::from(digit & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Exports `_free` at 0x1234 and the weak `_freed` at 5, and re-exports `_find`.
    const TRIE: &[u8] = b"\0\x01_f\0\x06\
    \0\x02ree\0\x12ind\0\x1e\
    \x03\0\xb4\x24\x01d\0\x1a\
    \x02\x04\x05\0\
    \x03\x08\x01\0\0";

    #[test]
    fn a_function_is_found_only_by_its_exact_name() {
        let offset = |name| find_function_offset(TRIE, name);
        assert_eq!([c"free", c"freed"].map(offset), [Some(0x1234), Some(5)]);
        assert_eq!([c"", c"f", c"fre", c"frees", c"find"].map(offset), [None; 5]);
    }

    #[test]
    fn a_name_may_end_in_an_empty_label() {
        let trie = b"\0\x01_f\0\x06\0\x02d\0\x0d\0\x11\x02\0\x05\0\x02\0\x07\0";
        let offsets = [c"fd", c"f", c"fe"].map(|name| find_function_offset(trie, name));
        assert_eq!(offsets, [Some(5), Some(7), None]);
        assert_eq!(find_function_offset(b"\0\x01\0\0", c"cycle"), None);
    }

    #[test]
    fn a_truncated_trie_finds_nothing() {
        for length in 0..0x1d {
            assert_eq!(find_function_offset(&TRIE[..length], c"freed"), None);
        }
    }
}
