//! The header of a universal Mach-O file. The `object` crate's reader needs an allocator, which the
//! injected library lacks.

const FAT_MAGIC: u32 = 0xcafe_babe;
const FAT_MAGIC_64: u32 = 0xcafe_babf;

/// A `fat_arch` or `fat_arch_64`: the architecture and file range of one slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FatArch {
    pub cpu_type: u32,
    pub cpu_subtype: u32,
    offset: u64,
    size: u64,
}

impl FatArch {
    /// Returns the slice's bytes, unless they extend past the end of `file`.
    pub fn get_data(self, file: &[u8]) -> Option<&[u8]> {
        file.get(self.offset.try_into().ok()?..)?.get(..self.size.try_into().ok()?)
    }
}

/// Returns the table of slices, unless `bytes` does not start with a complete fat header.
pub fn parse_fat_header(bytes: &[u8]) -> Option<impl Iterator<Item = FatArch>> {
    let read_big_endian =
        |field: &[u8]| field.iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
    let (header, table) = bytes.split_at_checked(8)?;
    let (entry_size, offset_size) = match read_big_endian(&header[..4]) as u32 {
        FAT_MAGIC => (20, 4),
        FAT_MAGIC_64 => (32, 8),
        _ => return None,
    };
    let table = table.get(..entry_size * read_big_endian(&header[4..]) as usize)?;
    Some(table.chunks_exact(entry_size).map(move |entry| FatArch {
        cpu_type: read_big_endian(&entry[..4]) as u32,
        cpu_subtype: read_big_endian(&entry[4..8]) as u32,
        offset: read_big_endian(&entry[8..][..offset_size]),
        size: read_big_endian(&entry[8 + offset_size..][..offset_size]),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_entry_formats_are_parsed_unless_truncated() {
        let fat32 = [FAT_MAGIC, 1, 7, 3, 28, 4, 0, 0x6461_7461].map(u32::to_be_bytes);
        let fat64 = [FAT_MAGIC_64, 1, 7, 3, 0, 40, 0, 4, 0, 0, 0x6461_7461].map(u32::to_be_bytes);
        for file in [fat32.as_flattened(), fat64.as_flattened()] {
            let mut table = parse_fat_header(file).unwrap();
            let arch = table.next().unwrap();
            assert_eq!((arch.cpu_type, arch.cpu_subtype, table.next()), (7, 3, None));
            assert_eq!(arch.get_data(file), Some(&b"data"[..]));
            assert_eq!(arch.get_data(&file[..file.len() - 1]), None);
            assert!(parse_fat_header(&file[..file.len() - 5]).is_none());
        }
    }
}
