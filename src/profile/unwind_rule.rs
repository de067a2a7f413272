//! How to compute a caller's registers from its callee's.

pub const WORD_SIZE: usize = size_of::<usize>();
const DISTANCE_BITS: u32 = 20;

/// The rule at a call site. Offsets are in words. The canonical frame address (CFA) is the caller's
/// stack pointer.
#[derive(Clone, Copy)]
pub struct UnwindRule {
    /// Whether the CFA is relative to the frame pointer, or else to the stack pointer.
    pub uses_frame_pointer: bool,
    /// From that register up to the CFA, or 0 in the outermost frame.
    pub cfa_offset: u32,
    /// From the CFA down to the return address.
    pub return_address: u32,
    /// From the return address down to the saved frame pointer, or 0 if that was not saved.
    pub frame_pointer: i8,
}

impl UnwindRule {
    /// A standard frame record. It is also assumed for code with no unwind table, such as a JIT's.
    pub const FRAME_POINTER: Self =
        Self { uses_frame_pointer: true, cfa_offset: 2, return_address: 1, frame_pointer: 1 };
    pub const OUTERMOST: Self = Self { cfa_offset: 0, ..Self::FRAME_POINTER };

    /// How many of the low bits [`Self::pack`] uses.
    pub const BITS: u32 = 2 * DISTANCE_BITS + u8::BITS + 1;

    /// A rule whose offsets do not fit becomes [`Self::OUTERMOST`].
    pub fn pack(self) -> u64 {
        let rule = if (self.cfa_offset | self.return_address) >> DISTANCE_BITS == 0 {
            self
        } else {
            Self::OUTERMOST
        };
        let distances =
            u64::from(rule.cfa_offset) << DISTANCE_BITS | u64::from(rule.return_address);
        (distances << 1 | u64::from(rule.uses_frame_pointer)) << u8::BITS
            | u64::from(rule.frame_pointer as u8)
    }

    pub fn unpack(packed: u64) -> Self {
        let distance =
            |shift: u32| (packed >> (u8::BITS + 1 + shift)) as u32 % (1 << DISTANCE_BITS);
        Self {
            uses_frame_pointer: packed >> u8::BITS & 1 != 0,
            cfa_offset: distance(DISTANCE_BITS),
            return_address: distance(0),
            frame_pointer: packed as i8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_every_field() {
        let largest = (1 << DISTANCE_BITS) - 1;
        for fields @ (uses_frame_pointer, cfa_offset, return_address, frame_pointer) in
            [(true, largest, 1, i8::MIN), (false, 2, largest, -1), (false, 7, 3, i8::MAX)]
        {
            let packed =
                UnwindRule { uses_frame_pointer, cfa_offset, return_address, frame_pointer }.pack();
            let it = UnwindRule::unpack(packed);
            assert_eq!(packed >> UnwindRule::BITS, 0);
            assert_eq!(
                (it.uses_frame_pointer, it.cfa_offset, it.return_address, it.frame_pointer),
                fields
            );
        }
    }

    #[test]
    fn a_frame_too_large_to_pack_ends_the_walk() {
        let rule = UnwindRule { cfa_offset: (1 << DISTANCE_BITS) + 5, ..UnwindRule::FRAME_POINTER };
        assert_eq!(UnwindRule::unpack(rule.pack()).cfa_offset, 0);
    }
}
