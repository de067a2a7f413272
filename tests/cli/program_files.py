"""Programs and bundles, written byte by byte, for kinds that no compiler here makes."""

import plistlib
import shutil
import struct
from pathlib import Path

X86_64, ARM64, ARM64E, I386 = (0x1000007, 3), (0x100000C, 0), (0x100000C, 0x80000002), (7, 3)
HARDENED, RESTRICT, LIBRARY_VALIDATION = 0x10000, 0x800, 0x2000
ALLOW_VARIABLES = "com.apple.security.cs.allow-dyld-environment-variables"
ALLOW_ANY_LIBRARY = "com.apple.security.cs.disable-library-validation"
PAGE = 4096


def build_macho(cpu=ARM64, *, segment="__DATA", library="/usr/lib/libSystem.B.dylib", signed=b""):
    """One slice of a macOS executable."""
    if cpu == I386:
        return struct.pack("<7I", 0xFEEDFACE, *cpu, 2, 0, 0, 0).ljust(PAGE, b"\0")
    name = library.encode().ljust(104, b"\0")
    commands = [
        struct.pack("<2I16s4Q4I", 0x19, 72, segment.encode(), 0, PAGE, 0, PAGE, 1, 1, 0, 0),
        struct.pack("<6I", 0xC, 24 + len(name), 24, 0, 0, 0) + name,
    ]
    if signed:
        commands.append(struct.pack("<4I", 0x1D, 16, PAGE, len(signed)))
    body = b"".join(commands)
    header = struct.pack("<8I", 0xFEEDFACF, *cpu, 2, len(commands), len(body), 0, 0)
    return (header + body).ljust(PAGE, b"\0") + signed


def build_signature(flags, entitlements=None):
    directory = struct.pack(">4I", 0xFADE0C02, 44, 0x20001, flags).ljust(44, b"\0")
    granted = plistlib.dumps(entitlements or {})
    blobs = directory + struct.pack(">2I", 0xFADE7171, 8 + len(granted)) + granted
    return struct.pack(">7I", 0xFADE0CC0, 28 + len(blobs), 2, 0, 28, 5, 28 + 44) + blobs


def build_universal(*slices):
    slice_size = 2 * PAGE
    header = struct.pack(">2I", 0xCAFEBABE, len(slices))
    for index, contents in enumerate(slices, start=1):
        cpu = struct.unpack_from("<2I", contents, 4)
        header += struct.pack(">5I", *cpu, index * slice_size, len(contents), 12)
    return b"".join(part.ljust(slice_size, b"\0") for part in (header, *slices[:-1])) + slices[-1]


def build_32_bit_elf(launches=False):
    """An i386 program that exits with status 7, or first tries to become its arguments."""
    # execve(argv[1], argv + 1, envp), from the stack that the kernel has laid out.
    become = "8b0424 8d548408 8d4c2408 8b19 b80b000000 cd80" if launches else ""
    base, code = 0x8048000, bytes.fromhex(f"{become} b801000000 bb07000000 cd80")
    size = 84 + len(code)
    header = b"\x7fELF\1\1\1".ljust(16, b"\0")
    header += struct.pack("<2H5I6H", 2, 3, 1, base + 84, 52, 0, 0, 52, 32, 1, 40, 0, 0)
    return header + struct.pack("<8I", 1, 0, base, base, size, size, 5, PAGE) + code


def build_pe(clr_address=0):
    """A 32-bit PE file. With a `clr_address` it is a .NET assembly."""
    directories = struct.pack("<I112x2I8x", 16, clr_address, 72 * bool(clr_address))
    optional_header = struct.pack("<H90x", 0x10B) + directories
    file_header = struct.pack("<4sH14xH2x", b"PE", 0x14C, len(optional_header))
    return struct.pack("<2s58xI", b"MZ", 0x40) + file_header + optional_header


def write_executable(path: Path, contents: bytes | str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    path.chmod(0o755)
    return path


def create_bundle(path: Path, program: Path, name="Not the Bundle's & Name", form=plistlib.FMT_XML):
    (path / "Contents/MacOS").mkdir(parents=True)
    shutil.copy(program, path / "Contents/MacOS" / name)
    info = {"CFBundleName": "Game", "CFBundleExecutable": name, "CFBundleVersion": "1"}
    (path / "Contents/Info.plist").write_bytes(plistlib.dumps(info, fmt=form))
    return path
