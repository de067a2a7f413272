//! Random numbers cheap enough to generate inside a timed loop.

/// A multiplicative congruential generator. A step is one multiplication, and unlike a precomputed
/// table it has no cache footprint and no period that the branch predictor can learn.
///
/// Invariant: the state is odd.
#[derive(Clone)]
pub struct Random(u64);

/// Enough random bits for one index and one size.
#[derive(Clone, Copy)]
pub struct RandomBits(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1)
    }

    /// Returns an independent stream, seeded from this one.
    pub fn fork(&mut self) -> Self {
        Self::new(self.next_bits().0.rotate_left(32))
    }

    #[inline(always)]
    pub fn next_bits(&mut self) -> RandomBits {
        self.0 = self.0.wrapping_mul(0xF135_7AEA_2E62_A9C5);
        RandomBits(self.0)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.next_bits().to_index(last + 1));
        }
    }

    /// Returns a random permutation of `0..count`.
    pub fn generate_permutation(&mut self, count: usize) -> Vec<u32> {
        let mut order: Vec<u32> = (0..count as u32).collect();
        self.shuffle(&mut order);
        order
    }
}

impl RandomBits {
    /// Returns an index in `0..limit`, from the highest bits.
    #[inline(always)]
    pub fn to_index(self, limit: usize) -> usize {
        ((u128::from(self.0) * limit as u128) >> 64) as usize
    }

    /// Returns bits of which the lowest 12 are independent of [`Self::to_index`].
    #[inline(always)]
    pub fn middle_bits(self) -> usize {
        (self.0 >> 26) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_and_a_size_from_one_step_are_independent() {
        let (mut random, mut counts) = (Random::new(0), [[0; 8]; 8]);
        for _ in 0..640_000 {
            let bits = random.next_bits();
            counts[bits.to_index(8)][bits.middle_bits() % 8] += 1;
        }
        assert!(counts.as_flattened().iter().all(|count| (9500..10_500).contains(count)));
    }
}
