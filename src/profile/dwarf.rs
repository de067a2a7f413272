//! Rules from `.eh_frame`, which C++ exceptions need and so even stripped programs keep.

use gimli::{BaseAddresses, CfaRule, EhFrame, NativeEndian, Register, RegisterRule};
use gimli::{UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow, Vendor};

use super::unwind_rule::{UnwindRule, WORD_SIZE};

/// The stack pointer and the frame pointer.
const REGISTERS: [Register; 2] = if cfg!(target_arch = "x86_64") {
    [gimli::X86_64::RSP, gimli::X86_64::RBP]
} else {
    [gimli::AArch64::SP, gimli::AArch64::X29]
};

pub type Context = UnwindContext<usize, Storage>;

/// Capacity for the callee-saved registers and little more, since gimli copies rows on the stack.
pub struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules =
        [(Register, RegisterRule<usize>); if cfg!(target_arch = "x86_64") { 8 } else { 22 }];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

/// The address of `.eh_frame`, by `.eh_frame_hdr`.
#[cfg(target_os = "linux")]
pub fn find_eh_frame(index: &[u8]) -> Option<usize> {
    Some(parse_index(index)?.0.eh_frame_ptr().direct().ok()? as usize)
}

/// The offset in `.eh_frame` of the entry that may cover an address, by `.eh_frame_hdr`.
#[cfg(target_os = "linux")]
pub fn find_entry(index: &[u8], address: usize) -> Option<usize> {
    let (header, bases) = parse_index(index)?;
    let entry = header.table()?.lookup(address as u64, &bases).ok()?.direct().ok()?;
    (entry as usize).checked_sub(find_eh_frame(index)?)
}

#[cfg(target_os = "linux")]
fn parse_index(
    index: &[u8],
) -> Option<(gimli::ParsedEhFrameHdr<gimli::EndianSlice<'_, NativeEndian>>, BaseAddresses)> {
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.as_ptr().addr() as u64);
    Some((gimli::EhFrameHdr::new(index, NativeEndian).parse(&bases, WORD_SIZE as u8).ok()?, bases))
}

/// The rule at an address, by the entry at that offset in `frames`.
pub fn find_rule(
    frames: &[u8],
    entry: usize,
    address: usize,
    context: &mut Context,
) -> Option<UnwindRule> {
    let mut section = EhFrame::new(frames, NativeEndian);
    section.set_vendor(if cfg!(target_arch = "aarch64") {
        Vendor::AArch64
    } else {
        Vendor::Default
    });
    let bases = BaseAddresses::default().set_eh_frame(frames.as_ptr().addr() as u64);
    let entry = section.fde_from_offset(&bases, entry.into(), EhFrame::cie_from_offset).ok()?;
    let row = entry.unwind_info_for_address(&section, &bases, context, address as u64).ok()?;
    let find_slot = |register| match row.register(register) {
        Some(RegisterRule::Offset(bytes)) => Some(bytes / -(WORD_SIZE as i64)),
        _ => None,
    };
    let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
    let Some(return_address) = find_slot(entry.cie().return_address_register()) else {
        return Some(UnwindRule::OUTERMOST);
    };
    Some(UnwindRule {
        uses_frame_pointer: REGISTERS.iter().position(|&loaded| loaded == register)? == 1,
        cfa_offset: u32::try_from(offset / WORD_SIZE as i64).ok()?,
        return_address: u32::try_from(return_address).ok()?,
        frame_pointer: i8::try_from(
            find_slot(REGISTERS[1]).map_or(0, |slot| slot - return_address),
        )
        .ok()?,
    })
}
