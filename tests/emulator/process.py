"""An emulated program with the library inserted."""

import functools

from emulator.kernel import Kernel
from emulator.libsystem import INTROSPECTION, ZONE, Libc, Libmalloc, Threads
from emulator.machine import Machine

LIBRARY_PATH = "/games/libtinymemmgr.dylib"
BURST_INTERVAL_MS, BURST_BLOCK_COUNT = 20, 40


def is_exported(name, macos_version):
    """Whether that version's libSystem has the function."""
    if name.endswith("with_options"):
        return macos_version >= 26
    if name == "malloc_type_zone_malloc_with_options_np":
        return 14 <= macos_version < 26
    return macos_version >= 14 or not ("malloc_type_" in name or "with_options" in name)


class Process:
    """Its attributes include every interposed function: `process.malloc(40)` calls our tuple."""

    def __init__(self, architecture, macos_version=26, is_translated=False):
        self.machine = machine = Machine(architecture)
        self.kernel, self.threads = Kernel(machine, macos_version, is_translated), Threads(machine)
        self.libmalloc = Libmalloc(machine)
        self.libc = Libc(machine, LIBRARY_PATH)
        self.macos_version = macos_version
        self.threads.start_thread()
        machine.load(functools.cache(self._resolve))
        self.replacements = machine.get_replacements()

    def _resolve(self, symbol):
        def unexpected():
            raise AssertionError(f"{symbol} was called")

        name = symbol.partition("$")[0]
        if not is_exported(name, self.macos_version):
            return 0
        parts = self.kernel, self.threads, self.libmalloc, self.libc
        methods = (getattr(part, name) for part in parts if hasattr(part, name))
        return self.machine.export(self.libc.aliases.get(name) or next(methods, unexpected))

    def __getattr__(self, name):
        return functools.partial(self.machine.call, self.replacements[name])

    def initialize(self):
        for slot in self.machine.get_section_range("__mod_init_func")[::8]:
            self.machine.call(self.machine.read_word(slot))
        return self

    def call_zone(self, zone, name, *arguments):
        if name in ZONE:
            slot = zone + ZONE[name]
        else:
            slot = self.machine.read_word(zone + ZONE["introspect"]) + INTROSPECTION[name]
        return self.machine.call(self.machine.read_word(slot), zone, *arguments)

    def is_pooled(self, block):
        return (
            self.machine.call(self.machine.get_symbol_address("tinymemmgr_injected_owns"), block)
            % 2**32
            == 1
        )

    def _read_statistic(self, offset):
        statistics = self.machine.allocate(b"\xff" * 32)
        self.call_zone(self.libmalloc.zones[0], "statistics", statistics)
        return self.machine.read_word(statistics + offset)

    def count_live_blocks(self):
        """In the pool, by our zone's statistics. Other threads' caches count as live."""
        return self._read_statistic(0) % 2**32

    def get_resident_bytes(self):
        """The pool's own count, which tests compare with the kernel's footprint."""
        return self._read_statistic(24)

    def release_now(self):
        self.call_zone(self.libmalloc.zones[0], "pressure_relief", 0)

    def allocate_for(self, duration_ms, advance_clock=None):
        """Allocates two blocks per millisecond, since only a busy thread does maintenance."""
        for _ in range(0, duration_ms, BURST_INTERVAL_MS):
            (advance_clock or self.kernel.advance_clock)(BURST_INTERVAL_MS)
            for _ in range(BURST_BLOCK_COUNT):
                self.free(self.malloc(100))
