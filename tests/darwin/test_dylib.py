"""What dyld, `codesign` and the kernel will find in each slice of the shipped file."""

import hashlib
import struct

import lief
import pytest
from darwin.macho import ARCHITECTURES, get_shipped_slice, get_tuples, parse_shipped_file
from targets import DYLIB

DEBUG_SYMBOL = 0xE0
PLAIN = ["malloc", "calloc", "realloc", "free", "valloc", "aligned_alloc", "posix_memalign"]
ZONED = ["zone_malloc", "zone_calloc", "zone_realloc", "zone_free", "zone_valloc", "zone_memalign"]
# Each function that is replaced, with the name of its replacement.
IN_MACOS_11 = (
    {name: name for name in [*PLAIN, "reallocf", "malloc_size", "malloc_good_size"]}
    | {f"malloc_{name}": name for name in [*ZONED, "zone_batch_free", "zone_unregister"]}
    | {name: name for name in ["execve", "posix_spawn", "mprotect", "vm_protect"]}
    | {"mach_vm_protect": "vm_protect"}
)
NEWER = {f"malloc_type_{name}": name for name in PLAIN + ZONED} | {
    "malloc_zone_malloc_with_options": "zone_malloc_with_options",
    "malloc_type_zone_malloc_with_options": "zone_malloc_with_type_and_options",
    "malloc_zone_malloc_with_options_np": "zone_malloc_with_options",
    "malloc_type_zone_malloc_with_options_np": "zone_malloc_with_options",
    "malloc_type_zone_malloc_with_options_internal": "zone_malloc_with_type_and_options",
}
# A new import must exist in macOS 11 and, if `malloc` can reach it, must never allocate.
OTHER_IMPORTS = [
    "_NSGetEnviron",
    "_NSGetExecutablePath",
    "_NSGetMachExecuteHeader",
    "__bzero",
    "__chkstk_darwin",
    "__error",
    "_dyld_register_func_for_add_image",
    "abort",
    "atexit",
    "bzero",
    "clock_gettime",
    "clock_gettime_nsec_np",
    "close",
    "close$NOCANCEL",
    "dladdr",
    "fcntl",
    "fstat",
    "fstat$INODE64",
    "getcwd",
    "getentropy",
    "getpid",
    "getrlimit",
    "getsectiondata",
    "issetugid",
    "kill",
    "mach_task_self_",
    "mach_vm_allocate",
    "mach_vm_read_overwrite",
    "mach_vm_region",
    "madvise",
    "malloc_default_zone",
    "malloc_get_all_zones",
    "malloc_zone_register",
    "memcmp",
    "memcpy",
    "memmove",
    "memset",
    "mincore",
    "mmap",
    "munmap",
    "open",
    "posix_spawnattr_getbinpref_np",
    "pread",
    "pthread_atfork",
    "pthread_get_stackaddr_np",
    "pthread_key_create",
    "pthread_self",
    "pthread_setspecific",
    "read",
    "sigaction",
    "stat",
    "stat$INODE64",
    "strdup",
    "strerror",
    "strlen",
    "unlink",
    "strndup",
    "sysconf",
    "sysctl",
    "write",
]


@pytest.fixture(params=ARCHITECTURES, scope="module")
def image(request):
    return get_shipped_slice(request.param)


def test_there_are_two_slices_and_neither_is_arm64e():
    kinds = {(part.header.cpu_type.name, part.header.cpu_subtype) for part in parse_shipped_file()}
    assert kinds == {("X86_64", 3), ("ARM64", 0)}


def test_every_tuple_pairs_our_function_with_libsystems(image):
    table, expected = get_tuples(image), IN_MACOS_11 | NEWER
    assert table.keys() == expected.keys()
    assert image.get_section("__DATA", "__interpose").size == 16 * len(expected)
    rebased = {relocation.address for relocation in image.relocations}
    for name, (address, binding) in table.items():
        replacement = image.get_symbol(f"_tinymemmgr_interposed_{expected[name]}")
        assert address in rebased and address % 8 == 0, name
        assert image.get_int_from_virtual_address(address, 8) == replacement.value, name
        assert binding.addend == 0


def test_exactly_the_imports_newer_than_macos_11_are_weak(image):
    for binding in image.bindings:
        assert binding.weak_import == (binding.symbol.name[1:] in NEWER), binding.symbol.name
        assert binding.weak_import or binding.library.name == "/usr/lib/libSystem.B.dylib"


def test_the_imports_are_known(image):
    imports = {binding.symbol.name for binding in image.bindings} - {"dyld_stub_binder"}
    assert {name[1:] for name in imports} - {*IN_MACOS_11, *NEWER, *OTHER_IMPORTS} == set()


def test_only_the_probes_are_exported(image):
    # zig's linker exports its own names for the image's header.
    exports = {symbol.name for symbol in image.exported_symbols}
    exports -= {"__mh_dylib_header", "___dso_handle"}
    assert exports and all(name.startswith("_tinymemmgr_injected_") for name in exports), exports


def test_it_links_libsystem_alone_and_can_be_bundled(image):
    names = [library.name for library in image.libraries]
    assert names == ["@rpath/libtinymemmgr.dylib", "/usr/lib/libSystem.B.dylib"]
    assert image.header.has(lief.MachO.Header.FLAGS.TWOLEVEL)
    assert image.has_uuid and list(image.build_version.minos) == [11, 0, 0]


def test_there_is_no_thread_local_storage(image):
    assert not [part.name for part in image.sections if "THREAD_LOCAL" in part.type.name]


def test_signing_has_room_for_its_load_command(image):
    end_of_commands = 32 + image.header.sizeof_cmds
    assert min(part.offset for part in image.sections if part.offset) - end_of_commands >= 1024


def test_the_symbol_and_string_tables_are_aligned(image):
    """From macOS 27, dyld refuses a library in which they are not."""
    tables = image.symbol_command
    assert (tables.symbol_offset % 8, tables.strings_offset % 8) == (0, 0)


def test_cargo_has_not_stripped_the_library(image):
    """Stripping misaligns those tables in some builds only, so aligned ones prove little."""
    assert any(symbol.raw_type & DEBUG_SYMBOL for symbol in image.symbols)


def test_the_arm64_signature_matches_every_page():
    image = get_shipped_slice("arm64")
    blob = bytes(image.code_signature.content)
    magic, _, _, first_kind, first_offset = struct.unpack_from(">5I", blob)
    assert (magic, first_kind) == (0xFADE0CC0, 0)
    directory = blob[first_offset:]
    hashes, _, _, pages, limit, _, algorithm, _, page_bits = struct.unpack_from(
        ">5I4B", directory, 16
    )
    assert (algorithm, limit) == (2, image.code_signature.data_offset)
    signed = DYLIB.read_bytes()[image.fat_offset :][:limit]
    starts = range(0, limit, 1 << page_bits)
    actual = b"".join(
        hashlib.sha256(signed[offset : offset + (1 << page_bits)]).digest() for offset in starts
    )
    assert directory[hashes : hashes + 32 * pages] == actual
