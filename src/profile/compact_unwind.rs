//! Rules from a Mach-O image's `__unwind_info`, in the layout of `<mach-o/compact_unwind_encoding.h>`.
//!
//! The crates that read it need `std`.

use super::unwind_rule::{UnwindRule, WORD_SIZE};

const REGULAR_PAGE: u32 = 2;
const FRAMELESS: u32 = 2;
const FRAMELESS_LARGE: u32 = 3;
const DWARF: u32 = if cfg!(target_arch = "x86_64") { 4 } else { 3 };
/// The last of the six registers that an x86-64 function can save.
const RBP: u32 = 5;

pub enum Entry {
    UnwindRule(UnwindRule),
    /// An offset in `__eh_frame`.
    Dwarf(usize),
}

/// The entry for the code at `offset` in `text`, which starts at the image's header.
pub fn find_entry(table: &[u8], text: &[u8], offset: u32) -> Option<Entry> {
    let (function, encoding) = find_encoding(table, offset)?;
    let size = encoding >> 16 & 0xff;
    let words = match encoding >> 24 & 0xf {
        mode if mode == DWARF => return Some(Entry::Dwarf(encoding as usize & 0xff_ffff)),
        // On arm64, only a leaf function is frameless.
        _ if cfg!(target_arch = "aarch64") => return None,
        FRAMELESS => size,
        // The size is in an instruction of the prologue.
        FRAMELESS_LARGE => {
            read_u32(text, function.checked_add(size)?)? / WORD_SIZE as u32 + (encoding >> 13 & 7)
        }
        _ => return None,
    };
    let frame_pointer = find_rbp_slot(encoding >> 10 & 7, encoding & 0x3ff).unwrap_or(0);
    Some(Entry::UnwindRule(UnwindRule {
        uses_frame_pointer: false,
        cfa_offset: words,
        return_address: 1,
        frame_pointer,
    }))
}

/// The start of the function that covers an offset, and its encoding.
fn find_encoding(table: &[u8], offset: u32) -> Option<(u32, u32)> {
    let word = |offset: u32| read_u32(table, offset);
    let (common, common_count, index, pages) = (word(4)?, word(8)?, word(20)?, word(24)?);
    let (base, entry_index) = find_last_at_most(offset, pages, |entry| word(index + 12 * entry))?;
    // The last entry of the index has no page, and only marks the end.
    let page = word(index + 12 * entry_index + 4).filter(|&page| page != 0)?;
    let read_u16_pair =
        |offset: u32| word(page + offset).map(|both| (page + (both & 0xffff), both >> 16));
    let (entries, count) = read_u16_pair(4)?;
    if word(page)? == REGULAR_PAGE {
        let (start, entry_index) =
            find_last_at_most(offset, count, |index| word(entries + 8 * index))?;
        return Some((start, word(entries + 8 * entry_index + 4)?));
    }
    let start_of = |index| Some(base + (word(entries + 4 * index)? & 0xff_ffff));
    let (start, entry_index) = find_last_at_most(offset, count, start_of)?;
    let encoding_index = word(entries + 4 * entry_index)? >> 24;
    let encoding_offset = match encoding_index.checked_sub(common_count) {
        Some(local) => read_u16_pair(8)?.0 + 4 * local,
        None => common + 4 * encoding_index,
    };
    Some((start, word(encoding_offset)?))
}

/// Of `count` ascending keys, returns the last that is at most `max`, and its index.
fn find_last_at_most(max: u32, count: u32, key: impl Fn(u32) -> Option<u32>) -> Option<(u32, u32)> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if key(middle)? <= max { low = middle + 1 } else { high = middle }
    }
    Some((key(low.checked_sub(1)?)?, low - 1))
}

/// `order` is a Lehmer code of the saved registers, lowest on the stack first. `rbp` has the
/// highest register number, so it is the first whose digit has its maximum value.
fn find_rbp_slot(count: u32, order: u32) -> Option<i8> {
    let is_rbp = |&index: &u32| {
        let digit_weight: u32 = (index + 1..count).map(|later| RBP + 1 - later).product();
        order / digit_weight % (RBP + 1 - index) == RBP - index
    };
    let index = (0..count).filter(|_| count <= RBP + 1).find(is_rbp)?;
    Some((count - index) as i8)
}

fn read_u32(bytes: &[u8], offset: u32) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset as usize..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One common encoding, a regular page for the code from 0x100, and a compressed one from 0x200 to 0x300.
    fn table(encodings: [u32; 4]) -> std::vec::Vec<u8> {
        let [first, second, common, local] = encodings;
        let header = [1, 28, 1, 0, 0, 32, 3, common];
        let index = [0x100, 68, 0, 0x200, 92, 0, 0x300, 0, 0];
        let regular = [REGULAR_PAGE, 2 << 16 | 8, 0x100, first, 0x180, second];
        let compressed = [3, 2 << 16 | 12, 1 << 16 | 20, 0, 1 << 24 | 0x40, local];
        let words = [&header[..], &index, &regular, &compressed].concat();
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    #[test]
    fn both_kinds_of_page_give_a_functions_start_and_encoding() {
        let table = table([11, 12, 13, 14]);
        let found = [0x100, 0x17f, 0x180, 0x23f, 0x2ff].map(|offset| find_encoding(&table, offset));
        assert_eq!(
            found,
            [(0x100, 11), (0x100, 11), (0x180, 12), (0x200, 13), (0x240, 14)].map(Some)
        );
        assert_eq!([0xff, 0x300].map(|offset| find_encoding(&table, offset)), [None; 2]);
    }

    #[test]
    fn an_encoding_may_defer_to_dwarf() {
        let entry = find_entry(&table([DWARF << 24 | 0x1234; 4]), &[], 0x100);
        assert!(matches!(entry, Some(Entry::Dwarf(0x1234))));
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn a_frameless_functions_size_is_in_its_encoding_or_its_prologue() {
        let table =
            table([FRAMELESS << 24 | 6 << 16, FRAMELESS_LARGE << 24 | 4 << 16 | 3 << 13, 0, 0]);
        let mut text = [0; 0x200];
        text[0x184..0x188].copy_from_slice(&8000u32.to_le_bytes());
        assert!(matches!(
            find_entry(&table, &text, 0x100),
            Some(Entry::UnwindRule(UnwindRule { cfa_offset: 6, .. }))
        ));
        assert!(matches!(
            find_entry(&table, &text, 0x180),
            Some(Entry::UnwindRule(UnwindRule { cfa_offset: 1003, .. }))
        ));
    }

    #[test]
    fn rbp_is_found_among_the_saved_registers() {
        assert_eq!(
            [(0, 0), (1, 0), (2, 0)].map(|(count, order)| find_rbp_slot(count, order)),
            [None; 3]
        );
        // rbp alone, rbx and then rbp, and rbp and then rbx.
        let slots = [(1, 5), (2, 4), (2, 25)].map(|(count, order)| find_rbp_slot(count, order));
        assert_eq!(slots, [1, 1, 2].map(Some));
    }
}
