// Resource limits. The argument, "addresses" or "data", selects RLIMIT_AS or RLIMIT_DATA.
#include "linux/heap.h"
#include "linux/proc.h"

#include <sys/mman.h>
#include <sys/resource.h>

enum { MIB = 1 << 20, NOBODY = 65534 };

static void set_limit(int resource, rlim_t bytes) {
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    CHECK(setrlimit(resource, &limit) == 0);
}

static void limit_memory(rlim_t bytes) {
    set_limit(strcmp(scenario_arguments[0], "data") == 0 ? RLIMIT_DATA : RLIMIT_AS, bytes);
}

static void a_large_block_fits(void) {
    free(malloc_pooled(1));
    CHECK(malloc(128 * MIB));
}

// Prints the MiB allocated before the first failure.
static void exhaust_memory_and_recover(void) {
    struct heap heap = {0};
    limit_memory(64 * MIB);
    CHECK(!grow_heap(&heap, SIZE_MAX) && errno == ENOMEM);
    size_t allocated_bytes = heap.bytes;
    CHECK(!probe_owns || heap.pooled_bytes > allocated_bytes / 10 * 9);
    shrink_heap(&heap, 2);
    CHECK(grow_heap(&heap, allocated_bytes / 10 * 9));
    shrink_heap(&heap, 0);
    printf("%zu\n", allocated_bytes / MIB);
}

static void freed_small_blocks_are_unmapped_for_a_large_one(void) {
    struct heap heap = {0};
    limit_memory(64 * MIB);
    for (int round = 0; round < 3; round++) {
        CHECK(grow_heap(&heap, 40 * MIB) && heap.pooled_bytes > 32 * MIB);
        // From round 1 on, a live block prevents the range from shrinking at its end.
        if (round == 1) malloc_pooled(8000);
        shrink_heap(&heap, 0);
        void *large = malloc(40 * MIB);
        CHECK(large);
        free(large);
    }
}

static void *map_anonymous(void *hint, size_t bytes) {
    return mmap(hint, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void a_trim_frees_address_space_for_a_mapping(void) {
    struct heap heap = {0};
    limit_memory(64 * MIB);
    CHECK(grow_heap(&heap, 40 * MIB) && heap.pooled_bytes > 32 * MIB);
    malloc_pooled(8000);
    shrink_heap(&heap, 0);
    release_now();
    CHECK(map_anonymous(NULL, 40 * MIB) != MAP_FAILED);
}

// The block is laid out as one that glibc has mapped singly, whose free unmaps it.
static void a_foreign_block_lies_in_a_hole(void) {
    struct heap heap = {0};
    CHECK(grow_heap(&heap, 10 * MIB));
    size_t *hole = (size_t *)((uintptr_t)heap.first & -(uintptr_t)MIB);
    CHECK(grow_heap(&heap, 20 * MIB));
    malloc_pooled(8000);
    shrink_heap(&heap, 0);
    release_now();
    CHECK(map_anonymous(hole, MIB) == hole);
    hole[1] = MIB | 2;
    CHECK(grow_heap(&heap, 30 * MIB) && heap.pooled_bytes == heap.bytes);
    CHECK(!is_pooled(hole + 2) && usable_size(hole + 2) == MIB - 16);
    free(hole + 2);
    CHECK(map_anonymous(hole, MIB) == hole);
    shrink_heap(&heap, 0);
}

static void the_limit_is_lowered_and_raised(void) {
    struct heap heap = {0};
    CHECK(grow_heap(&heap, 8 * MIB));
    limit_memory(MIB);
    CHECK(!grow_heap(&heap, SIZE_MAX));
    limit_memory(RLIM_INFINITY);
    CHECK(grow_heap(&heap, 40 * MIB) && heap.pooled_bytes > 32 * MIB);
    shrink_heap(&heap, 0);
}

static void *do_nothing(void *unused) { return unused; }

// Prints each step's outcome under the default RLIMIT_MEMLOCK of 8 MiB, and then the resident KiB.
static void lock_all_memory(void) {
    struct heap heap = {0};
    pthread_attr_t attributes;
    pthread_t thread;
    set_limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK(geteuid() != 0 || seteuid(NOBODY) == 0);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    printf("%d ", mlockall(MCL_CURRENT | MCL_FUTURE));
    printf("%d ", pthread_create(&thread, &attributes, do_nothing, NULL));
    printf("%d ", grow_heap(&heap, 2 * MIB));
    CHECK(!probe_owns || heap.pooled_bytes == heap.bytes);
    shrink_heap(&heap, 100);
    release_now();
    shrink_heap(&heap, 0);
    printf("%ld\n", read_status_field("VmRSS:"));
}

// Blocks of 4 MiB are pooled, and their address space serves a forwarded block.
static void freed_large_blocks_are_unmapped_for_a_larger_one(void) {
    void *blocks[10];
    limit_memory(64 * MIB);
    raise_mmap_threshold(4 * MIB);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(4 * MIB);
    malloc_pooled(8000);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    CHECK(malloc(40 * MIB));
}

// glibc would trim its heap, so the addresses serve a mapping that malloc knows nothing of.
static void freed_large_blocks_are_unmapped_for_a_mapping(void) {
    void *blocks[40];
    limit_memory(64 * MIB);
    raise_mmap_threshold(MIB);
    for (int is_reversed = 0; is_reversed < 2; is_reversed++) {
        for (int i = 0; i < 40; i++) blocks[i] = malloc_pooled(MIB);
        for (int i = 0; i < 40; i++) free(blocks[is_reversed ? 39 - i : i]);
        void *mapping = mmap(NULL, 40 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(mapping != MAP_FAILED && munmap(mapping, 40 * MIB) == 0);
    }
}

SCENARIOS(SCENARIO(freed_large_blocks_are_unmapped_for_a_mapping),
          SCENARIO(a_large_block_fits), SCENARIO(exhaust_memory_and_recover),
          SCENARIO(freed_small_blocks_are_unmapped_for_a_large_one), SCENARIO(the_limit_is_lowered_and_raised),
          SCENARIO(a_trim_frees_address_space_for_a_mapping), SCENARIO(a_foreign_block_lies_in_a_hole),
          SCENARIO(lock_all_memory), SCENARIO(freed_large_blocks_are_unmapped_for_a_larger_one))
