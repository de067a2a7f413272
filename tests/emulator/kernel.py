"""A model of the kernel's virtual memory and clocks, after xnu-12377's osfmk/vm/vm_map.c.

A method that has the name of one of the library's imports is called for it.
"""

from dataclasses import dataclass

MAP_FIXED, MADV_FREE_REUSABLE, MADV_FREE_REUSE = 0x10, 7, 8
MINCORE_INCORE, MINCORE_MODIFIED = 1, 4
KERN_NO_SPACE = 3
P_AFFINITY, P_TRANSLATED = 0x10000, 0x20000
CLOCK_UPTIME_RAW, CLOCK_UPTIME_RAW_APPROX = 8, 9
# `vm_copy` never puts file-backed pages into a mapping with one of these tags.
MALLOC_TAGS = range(1, 13)
# From macOS 14, `vm_copy` copies from a mapping with one of these tags without shadowing it.
NO_COPY_ON_WRITE_TAGS = {1, 2, 7, 11, 12}
# Where the kernel starts to place mappings whose hint it does not use.
ANYWHERE_START = 0x7000_0000_0000
POISON = b"\xdb"


@dataclass(eq=False)
class VmObject:
    """The backing store of a mapping."""

    tag: int
    is_shadowed: bool = False
    is_file_backed: bool = False


class Kernel:
    """A reusable page is poisoned, and must not be written until MADV_FREE_REUSE."""

    def __init__(self, machine, macos_version, is_translated):
        self.machine, self.macos_version = machine, macos_version
        self.page_size = 4096 if is_translated else 16384
        self.process_flags = P_TRANSLATED if is_translated else 0
        # The VM object of each mapped page, by the page's address.
        self.mapped = {}
        self.reusable = set()
        self.allows_mprotect = True
        # As with the guard objects of Enhanced Security.
        self.ignores_hints = False
        self.next_address = ANYWHERE_START
        self.mapping_count = self.madvise_count = 0
        self.clocks_ms = dict.fromkeys([CLOCK_UPTIME_RAW, CLOCK_UPTIME_RAW_APPROX], 1000)

    def _get_pages(self, start, size):
        assert start % self.page_size == 0 and size % self.page_size == 0 and size
        return range(start, start + size, self.page_size)

    def _is_dirty(self, page):
        return page not in self.reusable and self.machine.read(page, self.page_size) != bytes(
            self.page_size
        )

    def _clear_reusable(self, pages):
        for page in self.reusable.intersection(pages):
            assert self.machine.read(page, self.page_size) == POISON * self.page_size
        self.reusable.difference_update(pages)

    def _is_free(self, start, size):
        return self.mapped.keys().isdisjoint(self._get_pages(start, size))

    def _map(self, start, size, flags):
        self.machine.cpu.mem_map(start, size)
        self.mapped |= dict.fromkeys(self._get_pages(start, size), VmObject((flags >> 24) % 256))
        self.mapping_count += 1
        return start

    def get_footprint(self):
        return self.page_size * sum(map(self._is_dirty, self.mapped))

    def advance_clock(self, duration_ms, clocks=(CLOCK_UPTIME_RAW, CLOCK_UPTIME_RAW_APPROX)):
        for clock in clocks:
            self.clocks_ms[clock] += duration_ms

    def share_with_child(self):
        """What `fork` does to the parent's mappings."""
        for vm_object in self.mapped.values():
            vm_object.is_shadowed = True

    def copy_from(self, page):
        """What `vm_copy`, or a message that carries the page out of line, does to its source."""
        vm_object = self.mapped[page]
        if self.macos_version < 14 or vm_object.tag not in NO_COPY_ON_WRITE_TAGS:
            vm_object.is_shadowed = True

    def copy_to(self, page, is_from_file=False):
        """What `vm_copy` does to its destination: it maps a shadow of the source there."""
        tag = self.mapped[page].tag
        if not (is_from_file and tag in MALLOC_TAGS):
            self.mapped[page] = VmObject(tag, is_shadowed=True, is_file_backed=is_from_file)

    def mach_vm_allocate(self, _task, address, size, flags):
        assert flags % 2**24 == 0, "only VM_FLAGS_FIXED is modelled"
        start = self.machine.read_word(address)
        if not self._is_free(start, size):
            return KERN_NO_SPACE
        self._map(start, size, flags)
        return 0

    def mmap(self, start, size, _protection, flags, tag):
        if flags & MAP_FIXED:
            self.munmap(start, size)
        elif self.ignores_hints or not start or not self._is_free(start, size):
            start, self.next_address = self.next_address, self.next_address + size
        return self._map(start, size, tag)

    def munmap(self, start, size):
        pages = self._get_pages(start, size)
        dirty_objects = {self.mapped[page] for page in pages if self._is_dirty(page)}
        self._clear_reusable(pages)
        for page in pages:
            del self.mapped[page]
        assert dirty_objects.isdisjoint(self.mapped.values()), "an object is only freed whole"
        self.machine.cpu.mem_unmap(start, size)

    def madvise(self, start, size, advice):
        """MADV_FREE_REUSABLE succeeds, but skips shadowed objects and translated processes."""
        pages = self._get_pages(start, size)
        assert all(page in self.mapped for page in pages)
        self.madvise_count += 1
        if advice % 2**32 == MADV_FREE_REUSE:
            self._clear_reusable(pages)
            return
        assert advice % 2**32 == MADV_FREE_REUSABLE
        assert self.reusable.isdisjoint(pages), "a page is already reusable"
        for page in pages:
            if not self.mapped[page].is_shadowed and not self.process_flags & P_TRANSLATED:
                self.reusable.add(page)
                self.machine.write(page, POISON * self.page_size)

    def mincore(self, start, size, vector):
        pages = self._get_pages(start, size)
        flags = [MINCORE_INCORE | MINCORE_MODIFIED * self._is_dirty(page) for page in pages]
        self.machine.write(vector, bytes(flags))

    def mprotect(self):
        return 0 if self.allows_mprotect else -1

    def clock_gettime_nsec_np(self, clock):
        return self.clocks_ms[clock % 2**32] * 1_000_000

    def sysconf(self, _name):
        return self.page_size

    def getpid(self):
        return 1000

    def sysctl(self, _name, _length, process):
        self.machine.write_word(process + 32, self.process_flags)
