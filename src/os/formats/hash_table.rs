//! ELF's two symbol hash table formats. A search calls `accept` with the index of each symbol that
//! may be `name`, and returns the first `Some`.

use core::ffi::CStr;
use core::ptr::NonNull;

/// # Safety
/// `table` is a loaded object's `DT_GNU_HASH`.
pub unsafe fn search_gnu<T>(
    table: NonNull<u32>,
    name: &CStr,
    accept: impl Fn(u32) -> Option<T>,
) -> Option<T> {
    let hash = object::elf::gnu_hash(name.to_bytes());
    // SAFETY: the table is a header, a Bloom filter, buckets, and chains whose last hash is odd.
    unsafe {
        let [bucket_count, symbol_offset, bloom_word_count, _] = table.cast::<[u32; 4]>().read();
        let buckets = table.add(4 + 2 * bloom_word_count as usize);
        let chains = buckets.add(bucket_count as usize);
        let read_hash = |index: u32| chains.add((index - symbol_offset) as usize).read();
        let first_index = buckets.add(hash.checked_rem(bucket_count)? as usize).read();
        iter_chain(first_index, |index| if read_hash(index) & 1 == 0 { index + 1 } else { 0 })
            .filter(|&index| read_hash(index) | 1 == hash | 1)
            .find_map(accept)
    }
}

/// # Safety
/// `table` is a loaded object's `DT_HASH`.
pub unsafe fn search_sysv<T>(
    table: NonNull<u32>,
    name: &CStr,
    accept: impl Fn(u32) -> Option<T>,
) -> Option<T> {
    let hash = object::elf::hash(name.to_bytes());
    // SAFETY: the table is two counts, buckets, and for each symbol the next in its chain.
    unsafe {
        let (bucket_count, buckets) = (table.read(), table.add(2));
        let links = buckets.add(bucket_count as usize);
        let first_index = buckets.add(hash.checked_rem(bucket_count)? as usize).read();
        iter_chain(first_index, |index| links.add(index as usize).read()).find_map(accept)
    }
}

/// Index 0 (`STN_UNDEF`) terminates a chain.
fn iter_chain(first_index: u32, next: impl Fn(u32) -> u32) -> impl Iterator<Item = u32> {
    let check_end = |index| (index != 0).then_some(index);
    core::iter::successors(check_end(first_index), move |&index| check_end(next(index)))
}

#[cfg(test)]
mod tests {
    use super::*;

    use object::elf::gnu_hash;

    #[test]
    fn a_gnu_search_visits_only_equal_hashes_within_the_chain() {
        let [free, malloc, calloc] = [&b"free"[..], b"malloc", b"calloc"].map(gnu_hash);
        // One bucket, whose chain is the symbols 5 and 6. Symbol 7 is beyond its end.
        let words = [1, 5, 1, 0, !0, !0, 5, free & !1, malloc | 1, calloc | 1];
        // SAFETY: `words` is a complete, valid table.
        let search = |name| unsafe { search_gnu(NonNull::from(&words).cast(), name, Some) };
        assert_eq!([c"free", c"malloc", c"calloc"].map(search), [Some(5), Some(6), None]);
    }

    #[test]
    fn a_sysv_search_visits_each_symbol_in_the_bucket() {
        // The hash of "a" is odd, so its chain is 3 and then 1. That of "b" has only 2.
        let words = [2u32, 4, 2, 3, 0, 0, 0, 1];
        let is_visited = |name, expected| {
            let accept = |index| (index == expected).then_some(());
            // SAFETY: `words` is a complete, valid table.
            unsafe { search_sysv(NonNull::from(&words).cast(), name, accept) }.is_some()
        };
        assert_eq!([1, 2, 3].map(|index| is_visited(c"a", index)), [true, false, true]);
        assert_eq!([1, 2, 3].map(|index| is_visited(c"b", index)), [false, true, false]);
    }
}
