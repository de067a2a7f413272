"""A mock of libSystem that raises an error on misuse that a Mac would accept silently.

A method that has the name of one of the library's imports is called for it.
"""

import errno
import itertools

ZONE_NAME_OFFSET = 72
# Offsets in `malloc_zone_t`, and in its `malloc_introspection_t`.
ZONE = {
    "size": 16,
    "malloc": 24,
    "calloc": 32,
    "valloc": 40,
    "free": 48,
    "realloc": 56,
    "destroy": 64,
}
ZONE |= {"batch_malloc": 80, "batch_free": 88, "introspect": 96, "version": 104, "memalign": 112}
ZONE |= {"free_definite_size": 120, "pressure_relief": 128, "claimed_address": 136}
INTROSPECTION = {"enumerator": 0, "good_size": 8, "check": 16, "print": 24, "log": 32}
INTROSPECTION |= {"force_lock": 40, "force_unlock": 48, "statistics": 56, "zone_locked": 64}
INTROSPECTION |= {"reinit_lock": 104}


class Threads:
    """A thread is the address of its 768 key slots."""

    def __init__(self, machine):
        self.machine = machine
        self.destructors, self.highest_key = {}, {}

    def start_thread(self):
        thread = self.machine.thread = self.machine.allocate(bytes(768 * 8))
        self.machine.write_word(thread, thread)
        return thread

    def exit_thread(self, after_each_pass):
        thread = self.machine.thread
        for _ in range(4):
            for key, destructor in self.destructors.items():
                value = self.machine.read_word(thread + 8 * key)
                if value and key <= self.highest_key.get(thread, 0):
                    self.machine.write_word(thread + 8 * key, 0)
                    if destructor:
                        self.machine.call(destructor, value)
            after_each_pass()

    def pthread_self(self):
        return self.machine.thread

    def pthread_key_create(self, out, destructor):
        key = 258 + len(self.destructors)
        self.destructors[key] = destructor
        self.machine.write_word(out, key)

    def pthread_setspecific(self, key, value):
        assert key in self.destructors
        thread = self.machine.thread
        self.highest_key[thread] = max(key, self.highest_key.get(thread, 0))
        self.machine.write_word(thread + 8 * key, value)


class Libmalloc:
    """Aborts on a block that is not its own."""

    def __init__(self, machine):
        self.machine = machine
        self.sizes, self.zones, self.forwarded_options = {}, [], []
        self.default_zone = machine.allocate(bytes(200), alignment=16384)
        machine.write_word(self.default_zone + ZONE["version"], 10)
        for name, callback in {
            "size": lambda _zone, block: self.malloc_size(block),
            "free": self.malloc_zone_free,
            "free_definite_size": self.malloc_zone_free,
            "realloc": self.malloc_zone_realloc,
        }.items():
            machine.write_word(self.default_zone + ZONE[name], machine.export(callback))

    def aligned_alloc(self, alignment, size):
        block = self.machine.allocate(bytes(size), alignment)
        self.sizes[block] = size
        return block

    def posix_memalign(self, out, alignment, size):
        if alignment < 8 or alignment.bit_count() != 1:
            return errno.EINVAL
        return self.machine.write_word(out, self.aligned_alloc(alignment, size))

    def malloc(self, size):
        return self.aligned_alloc(16, size)

    def calloc(self, count, size):
        return self.malloc(count * size)

    def valloc(self, size):
        return self.aligned_alloc(16384, size)

    def free(self, block):
        if block:
            del self.sizes[block]

    def realloc(self, block, size):
        moved = self.malloc(size)
        self.machine.write(moved, self.machine.read(block, min(size, self.sizes.pop(block))))
        return moved

    def malloc_size(self, block):
        return self.sizes.get(block, 0)

    def malloc_good_size(self, size):
        return size

    def malloc_default_zone(self):
        return self.default_zone

    def malloc_get_all_zones(self, _task, _reader, zones, count):
        self.machine.write_word(zones, self.machine.allocate_words([self.default_zone]))
        self.machine.write(count, (1).to_bytes(4, "little"))

    def malloc_zone_register(self, zone):
        self.zones.append(zone)

    def malloc_zone_malloc(self, _zone, size):
        return self.malloc(size)

    def malloc_zone_calloc(self, _zone, count, size):
        return self.calloc(count, size)

    def malloc_zone_valloc(self, _zone, size):
        return self.valloc(size)

    def malloc_zone_memalign(self, _zone, alignment, size):
        return self.aligned_alloc(alignment, size)

    def malloc_zone_realloc(self, _zone, block, size):
        return self.realloc(block, size)

    def malloc_zone_free(self, _zone, block):
        self.free(block)

    def malloc_zone_batch_free(self, _zone, blocks, count):
        for index in range(count % 2**32):
            self.free(self.machine.read_word(blocks + 8 * index))

    def malloc_zone_malloc_with_options_np(self, _zone, alignment, size, options):
        self.forwarded_options.append(options)
        return self.aligned_alloc(max(alignment, 16), size)

    malloc_zone_malloc_with_options = malloc_zone_malloc_with_options_np


class Libc:
    """The other imports. `files` holds each file's first bytes, and `launches` each child's environment."""

    def __init__(self, machine, library_path):
        self.machine, self.library_path = machine, machine.allocate(library_path.encode())
        self.environ, self.errno = (
            machine.allocate_words([machine.allocate_strings([])]),
            machine.allocate_words([0]),
        )
        self.files, self.open_file, self.launches = {}, None, []
        self.system_path = machine.allocate(b"/usr/lib/libSystem.B.dylib\0")
        # As in the child of a fork, on macOS 11.
        self.is_loader_locked = False
        self.aliases = {
            "_NSGetEnviron": lambda: self.environ,
            "__error": lambda: self.errno,
            "__bzero": self.bzero,
            "memcpy": self.memmove,
            "stat": lambda: -1,
        }
        self.aliases |= dict.fromkeys(
            ["_NSGetMachExecuteHeader", "getsectiondata", "issetugid", "getentropy", "close"],
            lambda: 0,
        )

    def memmove(self, destination, source, size):
        self.machine.write(destination, self.machine.read(source, size))
        return destination

    def memset(self, destination, byte, size):
        self.machine.write(destination, bytes([byte % 256]) * size)
        return destination

    def bzero(self, destination, size):
        self.memset(destination, 0, size)

    def memcmp(self, first, second, size):
        first, second = self.machine.read(first, size), self.machine.read(second, size)
        return (first > second) - (first < second)

    def strlen(self, text):
        return len(self.machine.read_string(text))

    def write(self, _descriptor, text, size):
        raise AssertionError(self.machine.read(text, size))

    def dladdr(self, address, out):
        assert not self.is_loader_locked, "dladdr would deadlock"
        is_ours = address not in self.machine.functions
        self.machine.write_word(out, self.library_path if is_ours else self.system_path)
        return 1

    def open(self, path):
        self.open_file = self.files.get(self.machine.read_string(path))
        return 3 if self.open_file else -1

    def pread(self, _descriptor, destination, size):
        self.machine.write(destination, self.open_file[:size])
        return len(self.open_file[:size])

    def posix_spawnattr_getbinpref_np(self, attributes, _capacity, out):
        if not attributes:
            return errno.EINVAL
        return self.machine.write(out, self.machine.read(attributes, 4))

    def execve(self, _path, _arguments, environment):
        entries = itertools.takewhile(
            bool, map(self.machine.read_word, itertools.count(environment, 8))
        )
        self.launches.append([self.machine.read_string(entry) for entry in entries])

    def posix_spawn(self, _pid, path, _actions, _attributes, arguments, environment):
        self.execve(path, arguments, environment)
