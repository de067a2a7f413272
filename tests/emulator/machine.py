"""One slice of the shipped dylib on an emulated processor: the loader and the calling convention."""

import inspect
import itertools
import struct

import unicorn
from darwin.macho import get_shipped_slice, get_tuples
from unicorn import arm64_const as arm
from unicorn import x86_const as x86

SLIDE, IMPORTS, STACK_TOP, HEAP = 0x1_2000_0000, 0x1_8000_0000, 0x1_7000_0000, 0x6000_0000_0000
AREA_SIZE = 16 << 20
# Emulation stops when the called function returns here.
RETURN_ADDRESS = IMPORTS + 0x2000


class X86:
    kind = unicorn.UC_ARCH_X86, unicorn.UC_MODE_64
    arguments = tuple(
        getattr(x86, f"UC_X86_REG_{name}") for name in ["RDI", "RSI", "RDX", "RCX", "R8", "R9"]
    )
    result = x86.UC_X86_REG_RAX
    return_instruction = b"\xc3" * 4

    @staticmethod
    def enter(cpu, slots, _cpu_number):
        cpu.reg_write(x86.UC_X86_REG_RSP, STACK_TOP - 8)
        cpu.reg_write(x86.UC_X86_REG_GS_BASE, slots)


class Arm:
    kind = unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM
    arguments = tuple(getattr(arm, f"UC_ARM64_REG_X{index}") for index in range(6))
    result = arm.UC_ARM64_REG_X0
    return_instruction = struct.pack("<I", 0xD65F03C0)

    @staticmethod
    def enter(cpu, slots, cpu_number):
        cpu.reg_write(arm.UC_ARM64_REG_SP, STACK_TOP)
        cpu.reg_write(arm.UC_ARM64_REG_LR, RETURN_ADDRESS)
        cpu.reg_write(arm.UC_ARM64_REG_TPIDRRO_EL0, slots | cpu_number)


class Machine:
    def __init__(self, architecture):
        self.image = get_shipped_slice(architecture)
        self.abi = Arm if architecture == "arm64" else X86
        self.cpu = unicorn.Uc(*self.abi.kind)
        if self.abi is Arm:
            self.cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        self.cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        for start in SLIDE, IMPORTS, STACK_TOP - AREA_SIZE, HEAP:
            self.cpu.mem_map(start, AREA_SIZE)
        self.write(IMPORTS, self.abi.return_instruction * 0x1000)
        self.write_word(STACK_TOP - 8, RETURN_ADDRESS)
        self.cpu.hook_add(
            unicorn.UC_HOOK_CODE, self._call_import, begin=IMPORTS, end=RETURN_ADDRESS - 1
        )
        self.functions = {}
        self.heap_end = HEAP
        self.thread = None
        # The thread moves to another core for every call.
        self.cpu_numbers = itertools.cycle(range(1, 8))

    def load(self, resolve):
        """Maps, rebases and binds the slice. `resolve` gives an import's address, or 0 if the system lacks it."""
        for segment in self.image.segments:
            self.write(SLIDE + segment.virtual_address, bytes(segment.content))
        for relocation in self.image.relocations:
            self.write_word(
                SLIDE + relocation.address, SLIDE + self.read_word(SLIDE + relocation.address)
            )
        for binding in self.image.bindings:
            address = resolve(binding.symbol.name[1:])
            assert address or binding.weak_import, binding.symbol.name
            self.write_word(SLIDE + binding.address, address)

    def get_tuple_address(self, name):
        return SLIDE + get_tuples(self.image)[name][0]

    def get_replacements(self):
        """Maps each interposed name to its replacement. dyld skips a tuple whose function is absent."""
        addresses = {name: SLIDE + address for name, (address, _) in get_tuples(self.image).items()}
        return {
            name: self.read_word(address)
            for name, address in addresses.items()
            if self.read_word(address + 8)
        }

    def get_symbol_address(self, name):
        return SLIDE + self.image.get_symbol(f"_{name}").value

    def get_section_range(self, name):
        section = self.image.get_section(name)
        return range(
            SLIDE + section.virtual_address, SLIDE + section.virtual_address + section.size
        )

    def export(self, function):
        """An address address which emulated code can call a Python function."""
        address = IMPORTS + 4 * len(self.functions)
        count = len(inspect.signature(function).parameters)
        self.functions[address] = function, self.abi.arguments[:count]
        return address

    def call(self, address, *arguments):
        # Unused argument registers hold garbage, as they do in a program.
        for register, value in zip(self.abi.arguments, [*arguments, *[0xBAD] * 6]):
            self.cpu.reg_write(register, value)
        self.abi.enter(self.cpu, self.thread, next(self.cpu_numbers))
        self.cpu.emu_start(address, RETURN_ADDRESS)
        return self.cpu.reg_read(self.abi.result)

    def _call_import(self, cpu, address, _size, _data):
        function, registers = self.functions[address]
        result = function(*map(cpu.reg_read, registers))
        cpu.reg_write(self.abi.result, (result or 0) % 2**64)

    def allocate(self, content, alignment=16):
        """Memory outside the pool, which is never reused."""
        start = self.heap_end + -self.heap_end % alignment
        self.heap_end = start + len(content) + 1
        self.write(start, content)
        return start

    def allocate_words(self, values):
        return self.allocate(struct.pack(f"<{len(values)}Q", *values))

    def allocate_strings(self, texts):
        return self.allocate_words([*(self.allocate(text.encode()) for text in texts), 0])

    def read(self, address, size):
        return bytes(self.cpu.mem_read(address, size))

    def write(self, address, content):
        self.cpu.mem_write(address, content)

    def read_word(self, address):
        return int.from_bytes(self.read(address, 8), "little")

    def write_word(self, address, value):
        self.write(address, value.to_bytes(8, "little"))

    def read_string(self, address):
        return self.read(address, 1024).split(b"\0")[0].decode()
