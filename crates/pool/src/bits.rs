//! Operations on 64-bit masks.

/// Iterates over the indices of the set bits, in ascending order.
#[inline(always)]
pub fn iter_set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let index = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        index
    })
}

/// Returns a mask with bits `first..first + count` set. `count` is in `1..=64`.
#[inline(always)]
pub const fn bit_range(first: usize, count: usize) -> u64 {
    u64::MAX >> (64 - count) << first
}

/// Returns a mask of the indices at which `length` consecutive set bits start.
#[inline]
pub fn find_run_starts(mut bits: u64, length: usize) -> u64 {
    let mut checked_length = 1;
    while checked_length < length {
        let shift = checked_length.min(length - checked_length);
        bits &= bits >> shift;
        checked_length += shift;
    }
    bits
}

/// Maps `key` to `0..length`, where `length` is a power of two above 1. Fibonacci hashing also spreads
/// keys that differ only in their high bits.
#[inline(always)]
pub fn hash_index(key: usize, length: usize) -> usize {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - length.ilog2())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_run_starts_matches_exhaustive_search() {
        let bits = bit_range(0, 3) | bit_range(5, 7) | bit_range(48, 16);
        for length in 1..=16 {
            let fits = |&first: &usize| !bits & bit_range(first, length) == 0;
            assert!(
                iter_set_bits(find_run_starts(bits, length)).eq((0..=64 - length).filter(fits))
            );
        }
    }
}
