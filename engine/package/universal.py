"""Usage: universal.py X86_64_FILE ARM64_FILE > FILE

Combines two static libraries like `lipo -create`, which is unavailable on Linux.
"""

import struct
import sys
from pathlib import Path

FAT_MAGIC = 0xCAFEBABE
# The CPU type and subtype of x86-64, then of arm64.
CPUS = [(0x01000007, 3), (0x0100000C, 0)]
ALIGNMENT_BITS = 3


def build_fat_file(slices: list[bytes]) -> bytes:
    header, body = struct.pack(">2I", FAT_MAGIC, len(CPUS)), b""
    data_offset = len(header) + len(CPUS) * struct.calcsize(">5I")
    for cpu, contents in zip(CPUS, slices):
        body += bytes(-(data_offset + len(body)) % (1 << ALIGNMENT_BITS))
        header += struct.pack(">5I", *cpu, data_offset + len(body), len(contents), ALIGNMENT_BITS)
        body += contents
    return header + body


if __name__ == "__main__":
    sys.stdout.buffer.write(build_fat_file([Path(name).read_bytes() for name in sys.argv[1:]]))
