// Replaces one pair of operators, with versions that accept no other block.
#pragma once

#include <new>
#include <stdlib.h>

namespace {
constexpr size_t magic = 0x6f776e206e6577;
}

// Weak, or zig's linker would not tell dyld that they override the library's.
__attribute__((weak)) void *operator new(size_t size) {
    auto *header = static_cast<size_t *>(malloc(size + 16));
    header[0] = magic;
    return header + 2;
}

__attribute__((weak)) void operator delete(void *block) noexcept {
    size_t *header = static_cast<size_t *>(block) - 2;
    if (header[0] != magic) abort();
    free(header);
}
