// A bump allocator that fails the test if it receives a block that it did not allocate. With
// PRIVATE_FREE it also exports non-standard functions that free blocks.
#include "check.h"

#include <stdatomic.h>

enum { HEADER_SIZE = 64 };

static _Alignas(HEADER_SIZE) char arena[64 << 20];
static atomic_size_t used_bytes;

static void *allocate_block(size_t size) {
    size_t start = atomic_fetch_add(&used_bytes, HEADER_SIZE + (size + HEADER_SIZE - 1) / HEADER_SIZE * HEADER_SIZE);
    CHECK(start + HEADER_SIZE + size <= sizeof arena);
    *(size_t *)(arena + start) = size;
    return arena + start + HEADER_SIZE;
}

static size_t get_block_size(void *block) {
    if (!block) return 0;
    CHECK((uintptr_t)block - (uintptr_t)arena < sizeof arena);
    return *(size_t *)((char *)block - HEADER_SIZE);
}

void *malloc(size_t size) { return allocate_block(size); }
void *calloc(size_t count, size_t size) { return allocate_block(count * size); }
void *memalign(size_t alignment, size_t size) { return allocate_block(size); }
void free(void *block) { get_block_size(block); }
size_t malloc_usable_size(void *block) { return get_block_size(block); }

void *realloc(void *block, size_t size) {
    size_t old_size = get_block_size(block);
    return memcpy(allocate_block(size), block ? block : arena, old_size < size ? old_size : size);
}

#ifdef PRIVATE_FREE
void *__libc_malloc(size_t size) { return allocate_block(size); }
void __libc_free(void *block) { get_block_size(block); }
void dallocx(void *block, int flags) { get_block_size(block); }
#endif
