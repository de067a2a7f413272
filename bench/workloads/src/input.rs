//! A workload's parameters: the seed, the scale and the size distribution.

use crate::random::{Random, RandomBits};
use clap::{Args, ValueEnum};

#[derive(Args, Clone, Copy)]
pub struct Input {
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Multiplies the live blocks and the calls
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    pub scale: f64,
    /// The sizes of the blocks
    #[arg(long, value_enum, default_value_t = Mix::Game)]
    pub mix: Mix,
}

pub fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=20.0).contains(scale));
    scale.ok_or("expected a number from 0.001 to 20")
}

impl Input {
    pub fn scaled(&self, count: usize) -> usize {
        (count as f64 * self.scale).ceil() as usize
    }

    pub fn is_held_out(&self) -> bool {
        matches!(self.mix, Mix::HeldOut)
    }

    /// Returns `held_out` on the inputs that are excluded from tuning, and otherwise `tuning`.
    pub fn select<T>(&self, tuning: T, held_out: T) -> T {
        if self.is_held_out() { held_out } else { tuning }
    }

    pub fn create_generators(&self) -> (Random, Sizes) {
        let mut random = Random::new(self.seed);
        let sizes = Sizes::new(self.mix, [1; BAND_COUNT], &mut random);
        (random, sizes)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Mix {
    /// Multiples of 8 bytes: 88% up to 160, with a tail to 1 KiB
    Game,
    /// Any number of bytes, with other weights: 83% up to 144, with a tail to 1 KiB
    HeldOut,
    /// 1 to 8 KiB
    Medium,
    /// 8 to 256 KiB
    Large,
    /// Uniform up to 16,000 bytes
    Wide,
    /// 98% up to 256 bytes, with a tail to 64 KiB
    LongTail,
}

pub const BAND_COUNT: usize = 5;

/// A size distribution: uniform within each band, rounded up to a multiple of `step`.
struct Bands {
    step: usize,
    edges: [usize; BAND_COUNT + 1],
    percent: [usize; BAND_COUNT],
}

impl Mix {
    fn get_bands(self) -> Bands {
        let (step, edges, percent) = match self {
            Self::Game => (8, [0, 32, 64, 160, 512, 1024], [30, 28, 30, 9, 3]),
            Self::HeldOut => (1, [7, 24, 80, 144, 400, 1024], [18, 47, 18, 13, 4]),
            Self::Medium => (8, [1024, 1536, 2048, 3072, 4096, 8192], [30, 20, 20, 10, 20]),
            Self::Large => (8, [8192, 16384, 32768, 65536, 131_072, 262_144], [20; BAND_COUNT]),
            Self::Wide => (8, [0, 3200, 6400, 9600, 12800, 16000], [20; BAND_COUNT]),
            Self::LongTail => (8, [0, 32, 96, 256, 4096, 65536], [40, 33, 25, 1, 1]),
        };
        Bands { step, edges, percent }
    }
}

/// The quantiles of a mix, shuffled, so that every seed has the same mean.
///
/// Invariant: each size holds at least a `usize`.
pub struct Sizes([u32; Self::COUNT]);

impl Sizes {
    pub const COUNT: usize = 2048;

    /// `band_weights` multiplies the weight of each of the mix's bands.
    pub fn new(mix: Mix, band_weights: [usize; BAND_COUNT], random: &mut Random) -> Self {
        let Bands { step, edges, percent } = mix.get_bands();
        let weights: [usize; BAND_COUNT] =
            std::array::from_fn(|band| percent[band] * band_weights[band]);
        let total: usize = weights.iter().sum();
        let mut sizes = std::array::from_fn(|index| {
            let mut rank = (index as f64 + 0.5) / Self::COUNT as f64 * total as f64;
            let mut band = 0;
            while rank > weights[band] as f64 {
                rank -= weights[band] as f64;
                band += 1;
            }
            let width = (edges[band + 1] - edges[band]) as f64;
            let size = edges[band] + (width * rank / weights[band] as f64).ceil() as usize;
            size.next_multiple_of(step) as u32
        });
        random.shuffle(&mut sizes);
        Self(sizes)
    }

    #[inline(always)]
    pub fn sample(&self, bits: RandomBits) -> Size {
        self.get_wrapping(bits.middle_bits())
    }

    /// Returns the size at `index` modulo [`Self::COUNT`].
    #[inline(always)]
    pub fn get_wrapping(&self, index: usize) -> Size {
        Size(self.0[index % Self::COUNT] as usize)
    }

    /// Returns `bytes` divided by the mean size, rounded up.
    pub fn count_blocks_in(&self, bytes: usize) -> usize {
        let total: usize = self.0.iter().map(|&size| size as usize).sum();
        (bytes * Self::COUNT).div_ceil(total)
    }
}

/// Invariant: at least the size of a `usize`.
#[derive(Clone, Copy)]
pub struct Size(usize);

impl Size {
    /// Rounds `bytes` up to the size of a `usize`, if it is smaller.
    #[inline(always)]
    pub fn from_bytes(bytes: usize) -> Self {
        Self(size_of::<usize>()).at_least(bytes)
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.0
    }

    #[inline(always)]
    pub fn at_least(self, bytes: usize) -> Self {
        Self(self.0.max(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_sizes(mix: Mix) -> [u32; Sizes::COUNT] {
        Input { seed: 1, scale: 1.0, mix }.create_generators().1.0
    }

    #[test]
    fn game_sizes_are_mostly_small_with_a_tail() {
        for mix in [Mix::Game, Mix::HeldOut] {
            let sizes = generate_sizes(mix);
            let small = sizes.iter().filter(|&&size| size <= 160).count();
            assert!((80..90).contains(&(100 * small / sizes.len())));
            assert_eq!(sizes.iter().min(), Some(&8));
            assert!((1000..=1024).contains(sizes.iter().max().unwrap()));
        }
    }

    #[test]
    fn medium_and_large_sizes_stay_within_their_ranges() {
        assert!(generate_sizes(Mix::Medium).iter().all(|size| (1025..=8192).contains(size)));
        assert!(generate_sizes(Mix::Large).iter().all(|size| (8193..=256 << 10).contains(size)));
    }
}
