"""Reads a function's instructions, and finds those that a fast path must not contain."""

import re
from dataclasses import dataclass

import capstone
import lief

# Rust keeps a frame pointer in every function for x86-64 macOS, whatever its flags say.
FRAME_POINTER = ["push rbp", "mov rbp, rsp", "pop rbp"]


@dataclass(frozen=True)
class Architecture:
    capstone_mode: tuple
    cpu_type: object
    jump: str
    branch: str
    # Patterns for an instruction's text.
    forbidden: dict


X86_64 = Architecture(
    (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    lief.MachO.Header.CPU_TYPE.X86_64,
    jump=r"(notrack )?jmp",
    branch=r"j\w+",
    forbidden={
        "call": r"^(call|syscall)",
        "stack": r"^(push|pop|leave)\b|\b[re]sp\b",
        "atomic": r"^(lock|mfence)|^xchg .*\[",
    },
)
ARM64 = Architecture(
    (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
    lief.MachO.Header.CPU_TYPE.ARM64,
    jump=r"b|br",
    branch=r"b\.\w+|[ct]bn?z",
    forbidden={
        "call": r"^(bl|blr\w*|svc) ",
        "stack": r"\bsp\b",
        # A store with release order is allowed: it waits for nothing.
        "atomic": r"^(ld(a?x|a[pr])|stl?x|cas|swp|(ld|st)(add|clr|eor|set|[su]m)|d[ms]b)",
    },
)


class Function:
    def __init__(self, architecture, start, code, allowed=()):
        decoded = capstone.Cs(*architecture.capstone_mode).disasm(bytes(code), start)
        self.instructions = {instruction.address: instruction for instruction in decoded}
        self.architecture, self.start, self.allowed = architecture, start, allowed

    def get_successors(self, address):
        """Where control goes next, unless it leaves the function."""
        instruction = self.instructions[address]
        following = [address + instruction.size]
        target = re.search(r"(?:^|#)(0x[0-9a-f]+)$", instruction.op_str)
        targets = [int(target[1], 16)] if target else []
        if instruction.mnemonic == "ret":
            following = []
        elif re.fullmatch(self.architecture.jump, instruction.mnemonic):
            following = targets
        elif re.fullmatch(self.architecture.branch, instruction.mnemonic):
            following += targets
        return self.instructions.keys() & following

    def get_fast_path_instructions(self):
        """The text of each instruction from which it can return. Slow paths are tail calls."""
        returning = {
            address for address, found in self.instructions.items() if found.mnemonic == "ret"
        }
        while (
            more := {
                address for address in self.instructions if self.get_successors(address) & returning
            }
            - returning
        ):
            returning |= more
        assert self.start in returning, "the function has no fast path of its own"
        return [self.format_instruction(address) for address in sorted(returning)]

    def format_instruction(self, address):
        return f"{self.instructions[address].mnemonic} {self.instructions[address].op_str}"

    def find_instructions(self, pattern):
        return [
            text
            for text in map(self.format_instruction, self.instructions)
            if re.match(pattern, text)
        ]

    def find_violations(self):
        texts = [text for text in self.get_fast_path_instructions() if text not in self.allowed]
        return {
            kind: found
            for kind, pattern in self.architecture.forbidden.items()
            if (found := [text for text in texts if re.search(pattern, text)])
        }


def load_function(binary, architecture, symbol):
    """Mach-O symbols have no size, so there a function ends at the next one."""
    start = symbol.value
    later = (other.value for other in binary.symbols if other.value > start)
    size = symbol.size or min(later) - start
    code = binary.get_content_from_virtual_address(start, size)
    has_frame_pointer = isinstance(binary, lief.MachO.Binary) and architecture is X86_64
    return Function(architecture, start, code, FRAME_POINTER if has_frame_pointer else ())
