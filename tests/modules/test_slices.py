"""Rebinding in each slice of the dylib, on an emulated processor: no other test runs arm64's."""

import struct

import pytest
from darwin.macho import ARCHITECTURES
from emulator.process import Process

PAGE = 16384
READ, WRITE = 1, 2
LC_SEGMENT_64, S_NON_LAZY_SYMBOL_POINTERS = 0x19, 0x6


class OneLibrary(Process):
    """A process with a library whose imports are bound and read-only, as after chained fixups."""

    def __init__(self, architecture, imports):
        self.observers, self.protection = [], READ
        super().__init__(architecture)
        machine = self.machine
        addresses = [self.replacements[name] for name in imports]
        self.table = machine.allocate(struct.pack(f"<{len(imports)}Q", *addresses), PAGE)
        bounds = self.table, 8 * len(imports)
        section = struct.pack("<16s16x2Q16xI12x", b"__got", *bounds, S_NON_LAZY_SYMBOL_POINTERS)
        fields = LC_SEGMENT_64, 72 + len(section), b"__DATA_CONST", *bounds, READ | WRITE, 1
        segment = struct.pack("<2I16s2Q20x2I4x", *fields) + section
        header = machine.allocate(struct.pack("<16x2I8x", 1, len(segment)) + segment)

        machine.write_word(
            self.libc.environ, machine.allocate_strings(["TINYMEMMGR_ONLY=libengine"])
        )
        self.libc.library_path = machine.allocate(b"/games/libengine.dylib")
        self.initialize()
        for observer in self.observers:
            machine.call(observer, header, 0)

    def _resolve(self, symbol):
        own = {
            "_dyld_register_func_for_add_image": lambda observer: self.observers.append(observer),
            "mach_vm_region": self.mach_vm_region,
            "mach_vm_protect": self.mach_vm_protect,
            "atexit": lambda: 0,
        }
        return self.machine.export(own[symbol]) if symbol in own else super()._resolve(symbol)

    def mach_vm_region(self, _task, _start, _size, _flavor, info):
        self.machine.write(info, struct.pack("<i", self.protection))

    def mach_vm_protect(self, _task, start, size, _is_maximum, protection):
        assert (start, size) == (self.table, PAGE)
        self.protection = protection % 2**32

    def call_import(self, index, *arguments):
        return self.machine.call(self.machine.read_word(self.table + 8 * index), *arguments)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_rebound_import_pools_small_requests_and_passes_on_the_rest(architecture):
    process = OneLibrary(architecture, ["malloc", "malloc_type_posix_memalign"])
    assert process.protection == READ
    assert not process.is_pooled(process.malloc(64))
    out = process.machine.allocate_words([0])
    for size in 64, 64, 300_000:
        by_malloc = process.call_import(0, size)
        assert process.call_import(1, out, 256, size) % 2**32 == 0
        assert process.machine.read_word(out) % 256 == 0
        for block in by_malloc, process.machine.read_word(out):
            assert process.is_pooled(block) == (size == 64)
            assert process.malloc_size(block) >= size
            process.free(block)
