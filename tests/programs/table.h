// Large sets of blocks. The pointer arrays are mapped directly, so they belong to no heap.
#pragma once
#include "check.h"

#include <sys/mman.h>
#include <time.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

struct table {
    char **blocks;
    size_t count;
};

static inline struct table create_table(size_t count) {
    int flags = MAP_PRIVATE | MAP_ANON;
    void *blocks = mmap(NULL, count * sizeof(char *), PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(blocks != MAP_FAILED);
    return (struct table){blocks, count};
}

static inline void allocate_blocks(struct table table, size_t size) {
    for (size_t i = 0; i < table.count; i++) {
        CHECK((table.blocks[i] = malloc(size)));
        memset(table.blocks[i], 0x5a, size);
    }
    CHECK(!probe_owns || size > 8 * KIB || is_pooled(table.blocks[table.count - 1]));
}

static inline struct table allocate_table(size_t bytes, size_t size) {
    struct table table = create_table(bytes / size);
    allocate_blocks(table, size);
    return table;
}

static inline void free_blocks(struct table table) {
    for (size_t i = 0; i < table.count; i++) free(table.blocks[i]);
}

static inline void destroy_table(struct table table) {
    free_blocks(table);
    munmap(table.blocks, table.count * sizeof(char *));
}

static inline double get_seconds(void) {
    struct timespec now;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

// A 10 ms frame of 20 allocations, none of which misses the thread's cache.
static inline void run_light_frame(void) {
    for (int i = 0; i < 20; i++) free(malloc_checked(32));
    usleep(10000);
}

static inline void run_light_frames(size_t duration_ms) {
    for (double end = get_seconds() + (double)duration_ms / 1e3; get_seconds() < end;) run_light_frame();
}

static inline size_t get_argument(int index) { return (size_t)atol(scenario_arguments[index]); }
