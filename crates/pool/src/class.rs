//! Size classes: steps of 16 bytes to 1 KiB, eight per doubling to 64 KiB, then steps of a unit.
//! Callers that need less alignment than `malloc` gives also get steps of 4 bytes to 128.
//!
//! Blocks whose size is a multiple of 512 start in only a few of the CPU's cache sets, which slows a
//! walk down the columns of a grid. So from 2 to 16 KiB each such class has a *padded* variant that is
//! one cache line larger, for callers that need no more than `malloc`'s alignment.

/// The page heap's granularity, and the largest macOS page size. A slab is a run of units.
pub const UNIT_SIZE: usize = 16 << 10;
pub const MAX_UNITS_PER_SLAB: usize = Class::MAX_SIZE / UNIT_SIZE;

const QUANTUM: usize = 16;
const CLASSES_PER_DOUBLING: usize = 8;
const MAX_GEOMETRIC_SIZE: usize = 64 << 10;
const FINE_QUANTUM: usize = 4;
const MAX_FINE_SIZE: usize = 128;
/// Every block size above `MAX_TINY_SIZE` is a multiple of this.
const COARSE_QUANTUM: usize = Class::MAX_TINY_SIZE / CLASSES_PER_DOUBLING;
const PADDING: usize = 64;
const PADDED_COUNT: usize = 21;

/// A size class. Invariant: in `1..Class::COUNT`. It is a `usize` so that the fast paths can index with
/// it without widening.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Class(usize);

/// An `Option<Class>` in one byte, where 0 is `None`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct PackedClass(u8);

impl PackedClass {
    pub const NONE: Self = Self(0);

    /// # Safety
    /// `byte < Class::COUNT`.
    #[inline(always)]
    pub unsafe fn from_byte(byte: u8) -> Self {
        Self(byte)
    }

    #[inline(always)]
    pub fn get(self) -> Option<Class> {
        (self.0 != 0).then_some(Class(self.0.into()))
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        Class(self.0.into()).index()
    }
}

impl Class {
    /// The largest size of the classes that step by 16 bytes.
    pub const MAX_TINY_SIZE: usize = 1024;
    pub const MAX_SIZE: usize = 256 << 10;
    pub const MAX_ALIGNMENT: usize = UNIT_SIZE;
    /// The 16-byte-aligned classes have the indices below this, in ascending order of size.
    pub const MALLOC_COUNT: usize = 1
        + Self::MAX_TINY_SIZE / QUANTUM
        + CLASSES_PER_DOUBLING * (MAX_GEOMETRIC_SIZE / Self::MAX_TINY_SIZE).ilog2() as usize
        + (Self::MAX_SIZE - MAX_GEOMETRIC_SIZE) / UNIT_SIZE;
    pub const COUNT: usize = Self::UNPADDED_COUNT + PADDED_COUNT;
    const UNPADDED_COUNT: usize =
        Self::MALLOC_COUNT + MAX_FINE_SIZE / FINE_QUANTUM - MAX_FINE_SIZE / QUANTUM;

    /// The smallest class that holds `size` bytes at an alignment of 16.
    #[inline(always)]
    pub fn for_size(size: usize) -> Option<Self> {
        let last_byte = size.saturating_sub(1);
        Self::for_tiny_size(last_byte + 1).or_else(|| Self::for_coarse_size(last_byte))
    }

    /// As [`Class::for_size`] without a table, for sizes from 1 to [`Class::MAX_TINY_SIZE`].
    #[inline(always)]
    pub fn for_tiny_size(size: usize) -> Option<Self> {
        let last_byte = size.wrapping_sub(1);
        (last_byte < Self::MAX_TINY_SIZE).then_some(Self(last_byte / QUANTUM + 1))
    }

    /// The smallest class that holds `size` bytes at `alignment`, if that is a power of two.
    #[inline(always)]
    pub fn for_layout(size: usize, alignment: usize) -> Option<Self> {
        Self::for_nonzero_layout(size.max(1), alignment)
    }

    /// As [`Class::for_layout`], except that a size of 0 has no class.
    #[inline(always)]
    pub fn for_nonzero_layout(size: usize, alignment: usize) -> Option<Self> {
        // Slabs are unit-aligned, so a block size that is a multiple of `alignment` is aligned. A
        // `size` or `alignment` of 0 wraps `last_byte` to `usize::MAX`, which has no class.
        let alignment_mask = alignment.wrapping_sub(1);
        let last_byte = size.wrapping_sub(1) | alignment_mask;
        if alignment & alignment_mask != 0 {
            None
        } else if last_byte < Self::MAX_TINY_SIZE {
            Some(Self(CLASS_BY_FINE_QUANTA[last_byte / FINE_QUANTUM].into()))
        } else {
            Self::for_coarse_size(last_byte).filter(|_| alignment <= Self::MAX_ALIGNMENT)
        }
    }

    #[inline(always)]
    fn for_coarse_size(last_byte: usize) -> Option<Self> {
        CLASS_BY_COARSE_QUANTA.get(last_byte / COARSE_QUANTUM).map(|&class| Self(class.into()))
    }

    /// The padded variant of this class, if it has one, and otherwise the class itself.
    #[inline(always)]
    pub fn to_padded(self) -> Self {
        Self(self.layout().variant.into()).max(self)
    }

    /// The inverse of [`Self::to_padded`].
    #[inline(always)]
    pub fn to_unpadded(self) -> Self {
        Self(self.layout().variant.into()).min(self)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..Self::COUNT).map(Self)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        // SAFETY: every constructor keeps the index below `COUNT`.
        unsafe { core::hint::assert_unchecked(self.0 < Self::COUNT) };
        self.0
    }

    pub(crate) fn pack(self) -> PackedClass {
        PackedClass(self.0 as u8)
    }

    /// The usable size of a block.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.layout().size as usize
    }

    /// As [`Self::size`] without a table, for a class from [`Self::for_tiny_size`].
    #[inline(always)]
    pub fn tiny_size(self) -> usize {
        self.0 * QUANTUM
    }

    #[inline(always)]
    pub(crate) fn layout(self) -> SlabLayout {
        LAYOUTS[self.index()]
    }
}

/// The block size, block count and unit count of a class's slabs.
#[derive(Clone, Copy)]
pub struct SlabLayout {
    pub divisor: Divisor,
    size: u32,
    capacity: u16,
    unit_count: u8,
    /// The index of the class's padded or unpadded variant, or else its own.
    variant: u8,
}

impl SlabLayout {
    /// A tiny class uses one unit, so that a long-lived block pins at most 16 KiB. Other classes use
    /// the fewest units that waste at most 1/16 of the slab, or 1/40 if the blocks are already padded.
    const fn new(size: usize, variant: usize) -> Self {
        let mut unit_count = size.div_ceil(UNIT_SIZE);
        let waste_divisor = if size % COARSE_QUANTUM == PADDING { 40 } else { 16 };
        while size > Class::MAX_TINY_SIZE
            && unit_count < MAX_UNITS_PER_SLAB
            && unit_count * UNIT_SIZE % size > unit_count * UNIT_SIZE / waste_divisor
        {
            unit_count += 1;
        }
        assert!(unit_count <= MAX_UNITS_PER_SLAB);
        let capacity = unit_count * UNIT_SIZE / size;
        let divisor = Divisor::new(size as u64, capacity as u64);
        Self {
            divisor,
            size: size as u32,
            capacity: capacity as u16,
            unit_count: unit_count as u8,
            variant: variant as u8,
        }
    }

    pub fn capacity(self) -> usize {
        self.capacity.into()
    }

    pub fn unit_count(self) -> usize {
        self.unit_count.into()
    }

    pub fn bitmap_words(self) -> usize {
        self.capacity().div_ceil(64)
    }

    /// Returns `offset / size`, for a byte offset within the slab.
    #[inline(always)]
    pub fn get_block_index(self, offset: usize) -> usize {
        ((offset as u128 * u128::from(self.divisor.0)) >> 64) as usize
    }
}

/// A fixed-point reciprocal, slightly above 2^64 / size. The high 64 bits of `offset * divisor` are the
/// block index. The low 64 bits are below [`Self::LIMIT`] only at a block's start; they grow with the
/// index, and the excess is chosen so that they reach the limit just past the last block.
#[derive(Clone, Copy)]
pub struct Divisor(u64);

impl Divisor {
    const LIMIT: u64 = 1 << 31;

    const fn new(size: u64, capacity: u64) -> Self {
        let excess = Self::LIMIT.div_ceil(capacity) as u128;
        Self(((1 << 64) + excess).div_ceil(size as u128) as u64)
    }

    #[inline(always)]
    pub fn is_block_start(self, offset: usize) -> bool {
        (offset as u64).wrapping_mul(self.0) < Self::LIMIT
    }
}

static LAYOUTS: [SlabLayout; Class::COUNT] = {
    let mut layouts = [SlabLayout::new(QUANTUM, 0); Class::COUNT];
    let (mut class, mut size) = (1, 0);
    while size < Class::MAX_SIZE {
        size += match size {
            0..Class::MAX_TINY_SIZE => QUANTUM,
            Class::MAX_TINY_SIZE..MAX_GEOMETRIC_SIZE => (1 << size.ilog2()) / CLASSES_PER_DOUBLING,
            _ => UNIT_SIZE,
        };
        layouts[class] = SlabLayout::new(size, class);
        class += 1;
    }
    assert!(class == Class::MALLOC_COUNT);
    size = FINE_QUANTUM;
    while size < MAX_FINE_SIZE {
        if !size.is_multiple_of(QUANTUM) {
            layouts[class] = SlabLayout::new(size, class);
            class += 1;
        }
        size += FINE_QUANTUM;
    }
    let mut unpadded = 1;
    while unpadded < Class::MALLOC_COUNT {
        if let size @ 2048..=UNIT_SIZE = layouts[unpadded].size as usize
            && size.is_multiple_of(512)
        {
            layouts[unpadded].variant = class as u8;
            layouts[class] = SlabLayout::new(size + PADDING, unpadded);
            class += 1;
        }
        unpadded += 1;
    }
    assert!(class == Class::COUNT && class <= 256);
    layouts
};

static CLASS_BY_FINE_QUANTA: [u8; Class::MAX_TINY_SIZE / FINE_QUANTUM] =
    build_class_table(FINE_QUANTUM);
static CLASS_BY_COARSE_QUANTA: [u8; Class::MAX_SIZE / COARSE_QUANTUM] =
    build_class_table(COARSE_QUANTUM);

/// Returns a table whose entry `i` is the smallest unpadded class that holds `(i + 1) * quantum` bytes.
const fn build_class_table<const N: usize>(quantum: usize) -> [u8; N] {
    let mut table = [0; N];
    let mut entry = 0;
    while entry < N {
        let (mut class, mut best_size) = (1, usize::MAX);
        while class < Class::UNPADDED_COUNT {
            let size = LAYOUTS[class].size as usize;
            if size >= (entry + 1) * quantum && size < best_size {
                (table[entry], best_size) = (class as u8, size);
            }
            class += 1;
        }
        entry += 1;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_a_padded_slab_start_in_different_cache_sets() {
        for size in [2048, 4000, 6144, 8192, 16_000] {
            let class = Class::for_size(size).unwrap();
            let (padded, capacity) = (class.to_padded(), class.to_padded().layout().capacity());
            let sets = (0..capacity)
                .fold(0u64, |sets, index| sets | 1 << (index * padded.size() / 64 % 64));
            assert!(capacity >= 5 && sets.count_ones() as usize == capacity, "size {size}");
            assert_eq!((padded.to_unpadded(), padded.to_padded()), (class, padded));
        }
    }

    #[test]
    fn for_size_bounds_internal_fragmentation() {
        for size in 0..=Class::MAX_SIZE {
            let class = Class::for_size(size).unwrap();
            let (block_size, waste_divisor) =
                (class.size(), if size > MAX_GEOMETRIC_SIZE { 4 } else { 8 });
            assert!(block_size >= size && block_size.is_multiple_of(16));
            assert!(class.index() < Class::MALLOC_COUNT);
            assert_eq!(Class::for_tiny_size(size), (1..=1024).contains(&size).then_some(class));
            assert!(block_size <= size + (size / waste_divisor).max(16), "size {size}");
        }
        assert_eq!(Class::for_size(Class::MAX_SIZE + 1), None);
        assert_eq!(Class::for_size(usize::MAX), None);
    }

    #[test]
    fn aligned_class_size_is_multiple_of_alignment() {
        for alignment in (0..=14).map(|bits| 1 << bits) {
            for size in 0..=Class::MAX_SIZE {
                let block_size = Class::for_layout(size, alignment).unwrap().size();
                assert!(block_size >= size.max(1) && block_size.is_multiple_of(alignment));
            }
        }
        assert_eq!(Class::for_layout(12, 4).unwrap().size(), 12);
        assert_eq!(Class::for_layout(12, 8).unwrap().size(), 16);
        for alignment in [0, 3, 24, 1023, 2 * UNIT_SIZE, usize::MAX] {
            assert_eq!(Class::for_layout(8, alignment), None, "alignment {alignment}");
        }
        assert_eq!(Class::for_nonzero_layout(0, 8), None);
        assert_eq!(Class::for_layout(usize::MAX, 8), None);
    }

    #[test]
    fn divisor_matches_integer_division() {
        for class in Class::all() {
            let (layout, size) = (class.layout(), class.size());
            let bytes = layout.unit_count() * UNIT_SIZE;
            for offset in 0..bytes {
                let is_start = offset % size == 0 && offset + size <= bytes;
                assert_eq!(layout.divisor.is_block_start(offset), is_start, "{offset} of {size}");
                assert_eq!(layout.get_block_index(offset), offset / size);
            }
        }
    }
}
