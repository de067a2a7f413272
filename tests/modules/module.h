// What each module of the game can do. MODULE is the name under which it exports that.
#pragma once

#include <new>
#include <stdlib.h>
#include <string.h>

struct Method {
    const char *name;
    // A block of `size` bytes.
    void *(*allocate)(size_t size);
    void (*release)(void *block);
};

struct Module {
    const Method *methods;
    size_t method_count;
    void *(*resize)(void *block, size_t size);
    // From the module's constructor.
    void *const *first_block;
};

namespace {

constexpr std::align_val_t alignment{64};
constexpr auto &nothrow = std::nothrow;

void release(void *block) { free(block); }

const char *get_string(size_t size) {
    static char letters[400000];
    memset(letters, 'a', size - 1);
    letters[size - 1] = 0;
    return letters;
}

void *(*volatile hook)(size_t) = malloc;

const Method methods[] = {
    {"malloc", [](size_t size) { return malloc(size); }, release},
    {"hook", [](size_t size) { return hook(size); }, release},
    {"calloc", [](size_t size) { return calloc(size / 2, 2); }, release},
    {"realloc", [](size_t size) { return realloc(realloc(nullptr, 1), size); }, release},
    {"aligned_alloc", [](size_t size) { return aligned_alloc(64, size); }, release},
    {"posix_memalign",
     [](size_t size) {
         void *block;
         return posix_memalign(&block, 64, size) == 0 ? block : nullptr;
     },
     release},
    {"strdup", [](size_t size) -> void * { return strdup(get_string(size)); }, release},
    {"strndup", [](size_t size) -> void * { return strndup(get_string(size + 9), size - 1); }, release},
    {"new", [](size_t size) { return operator new(size); },
     [](void *block) { operator delete(block); }},
    {"new[]", [](size_t size) { return operator new[](size); },
     [](void *block) { operator delete[](block); }},
    {"new_nothrow", [](size_t size) { return operator new(size, nothrow); },
     [](void *block) { operator delete(block); }},
    {"new_aligned", [](size_t size) { return operator new(size, alignment); },
     [](void *block) { operator delete(block, alignment); }},
    {"new[]_aligned_nothrow", [](size_t size) { return operator new[](size, alignment, nothrow); },
     [](void *block) { operator delete[](block, alignment); }},
};

void *const first_block = malloc(24);

} // namespace

extern "C" const Module MODULE = {
    methods,
    sizeof methods / sizeof methods[0],
    [](void *block, size_t size) { return realloc(block, size); },
    &first_block,
};
