/* The tinymemmgr pool, called directly. Link with libtinymemmgr_engine.a.
 *
 * Blocks of up to 256 KiB, aligned to at most 16 KiB, come from the pool, and the rest from malloc.
 * Any thread may call any function at any time, and free a block that another thread allocated.
 * No initialization or shutdown is needed. */
#ifndef TINYMEMMGR_H
#define TINYMEMMGR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TINYMEMMGR_NOEXCEPT noexcept
extern "C" {
#else
#define TINYMEMMGR_NOEXCEPT
#endif

/* Allocates `size` bytes at a multiple of `alignment`. A size of 0 returns a unique block.
 * Returns null if `alignment` is not a power of two, `size` overflows, or memory is exhausted. */
void *tinymemmgr_alloc(size_t size, size_t alignment) TINYMEMMGR_NOEXCEPT;

/* Like tinymemmgr_alloc, but on failure returns the result of `on_failure`, which may also abort
 * or throw. A wrapper can tail-call this function, and so needs no stack frame. */
void *tinymemmgr_alloc_or(size_t size, size_t alignment,
                          void *(*on_failure)(size_t size, size_t alignment));

/* Like tinymemmgr_alloc, but fills the block with zeros. */
void *tinymemmgr_alloc_zeroed(size_t size, size_t alignment) TINYMEMMGR_NOEXCEPT;

/* Changes a block's size or alignment, in place or by moving it, and keeps as much of its contents
 * as fits. A null pointer allocates, and a size of 0 does not free. On failure the result is null
 * and the old block is untouched. */
void *tinymemmgr_resize(void *pointer, size_t size, size_t alignment) TINYMEMMGR_NOEXCEPT;

/* Frees a block from these functions or from malloc. Null is ignored.
 * Never pass a block from these functions to free or realloc. */
void tinymemmgr_free(void *pointer) TINYMEMMGR_NOEXCEPT;

/* Like tinymemmgr_free, for allocator hooks that pass a size. `size` is ignored. */
void tinymemmgr_free_sized(void *pointer, size_t size) TINYMEMMGR_NOEXCEPT;

/* Returns the usable size of a block from these functions or from malloc, or 0 for null. */
size_t tinymemmgr_usable_size(const void *pointer) TINYMEMMGR_NOEXCEPT;

/* Returns 1 if a pool block, allocated or free, starts at `address`, which need not be valid. */
int tinymemmgr_owns(const void *address) TINYMEMMGR_NOEXCEPT;

/* Flushes the calling thread's cache, releases every idle page, and returns the bytes released. */
size_t tinymemmgr_release_now(void) TINYMEMMGR_NOEXCEPT;

/* The pool's statistics. They exclude blocks that were forwarded to malloc. */
typedef struct tinymemmgr_stats {
    uint64_t served_blocks; /* Transferred to threads so far, excluding reuse within a cache. */
    uint64_t held_blocks;   /* In use, or in a thread's cache. */
    uint64_t held_bytes;
    uint64_t resident_bytes; /* Including metadata. */
    uint64_t peak_resident_bytes;
    uint64_t released_bytes; /* Released to the operating system so far. */
} tinymemmgr_stats;

tinymemmgr_stats tinymemmgr_statistics(void) TINYMEMMGR_NOEXCEPT;

#ifdef __cplusplus
}
#endif

#undef TINYMEMMGR_NOEXCEPT

#endif
