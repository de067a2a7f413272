"""Reading the shipped file's slices, and making small Mach-O files."""

import functools
import struct

import lief
from targets import DYLIB

ARCHITECTURES = ["x86_64", "arm64"]
THIN_MAGIC, FAT_MAGIC = 0xFEEDFACF, 0xCAFEBABE
SLICE_ALIGNMENT_BITS = 14

# A thin file's header, with only the fields that decide whether a library suits it.
X86_64 = struct.pack("<3I20x", THIN_MAGIC, 0x01000007, 3)
ARM64 = struct.pack("<3I20x", THIN_MAGIC, 0x0100000C, 0)
ARM64E = struct.pack("<3I20x", THIN_MAGIC, 0x0100000C, 0x80000002)


def build_universal(slices):
    header, body = struct.pack(">2I", FAT_MAGIC, len(slices)), b""
    alignment = 1 << SLICE_ALIGNMENT_BITS
    for thin in slices:
        _, cpu, subtype = struct.unpack_from("<3I", thin)
        header += struct.pack(
            ">5I", cpu, subtype, alignment + len(body), len(thin), SLICE_ALIGNMENT_BITS
        )
        body += thin + bytes(-len(thin) % alignment)
    return header.ljust(alignment, b"\0") + body


@functools.cache
def parse_shipped_file():
    return lief.MachO.parse(DYLIB)


def get_shipped_slice(architecture):
    # A slice is valid only while its file is, so the file is parsed once and kept.
    return next(
        part for part in parse_shipped_file() if part.header.cpu_type.name.lower() == architecture
    )


def get_tuples(image):
    """For each function that is replaced: the address of its tuple, and its binding."""
    section = image.get_section("__DATA", "__interpose")
    bindings = {binding.address: binding for binding in image.bindings}
    addresses = range(section.virtual_address, section.virtual_address + section.size, 16)
    return {
        bindings[address + 8].symbol.name[1:]: (address, bindings[address + 8])
        for address in addresses
    }
