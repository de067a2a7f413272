// The malloc API, on every system.
#include "check.h"

enum { MAX_SLAB_SIZE = 256 << 10, MAX_SMALL_SIZE = 8192 };

#ifdef __APPLE__
enum { MAX_POOLED_SIZE = MAX_SLAB_SIZE };
#else
enum { MAX_POOLED_SIZE = 32 << 20 };
#endif

__attribute__((constructor)) static void set_up(void) { pool_all_slab_sizes(); }

static size_t get_next_size(size_t size) { return size + (size < MAX_SMALL_SIZE ? 1 : 1024); }

static void every_size_is_pooled_aligned_and_distinct(void) {
    static unsigned char *blocks[MAX_SLAB_SIZE + 1];
    for (size_t size = 0; size <= MAX_SLAB_SIZE; size = get_next_size(size)) {
        blocks[size] = malloc_pooled(size);
        CHECK((uintptr_t)blocks[size] % 16 == 0 && usable_size(blocks[size]) >= size);
        memset(blocks[size], (int)size, usable_size(blocks[size]));
    }
    for (size_t size = 0; size <= MAX_SLAB_SIZE; size = get_next_size(size)) {
        CHECK(is_filled(blocks[size], (int)size, usable_size(blocks[size])));
        free(blocks[size]);
    }
}

#ifdef __APPLE__
static void blocks_are_as_aligned_as_apples(void) {
    for (size_t size = 1025; size <= MAX_SLAB_SIZE; size += 127) {
        size_t alignment = size > 32 << 10 ? 16 << 10 : size > 2048 ? 512 : 256;
        void *first = malloc_pooled(size), *second = calloc(1, size);
        CHECK(((uintptr_t)first | (uintptr_t)second) % alignment == 0);
        CHECK(usable_size(first) == malloc_good_size(size));
        free(first);
        free(second);
    }
}
#endif

// A million calls take fewer than 1,000 blocks from the shared heap.
static void the_fast_path_serves(void) {
    uint64_t before = probe_served();
    for (int i = 0; i < 1000000; i++) free(malloc_pooled(48));
    CHECK(probe_served() - before < 1000);
}

static void large_blocks_are_forwarded(void) {
    free(malloc_pooled(MAX_SLAB_SIZE));
    void *large = malloc(MAX_POOLED_SIZE + 1), *page = valloc(MAX_POOLED_SIZE + 1);
    CHECK(large && !is_pooled(large) && usable_size(large) > MAX_POOLED_SIZE);
    CHECK(page && !is_pooled(page) && (uintptr_t)page % (uintptr_t)getpagesize() == 0);
    large = realloc(large, 10);
    CHECK(large);
    free(large);
    free(page);
    free(NULL);
    CHECK(usable_size(NULL) == 0);
}

static void calloc_zeroes_used_and_released_memory(void) {
    static void *blocks[2000];
    for (size_t size = 1; size <= MAX_SMALL_SIZE; size += size / 3 + 7) {
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = memset(malloc_pooled(size), 0xaa, size);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
        if (size % 2) release_now();
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
            blocks[i] = calloc(size, 1);
            CHECK(is_pooled(blocks[i]) && is_filled(blocks[i], 0, size));
        }
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    }
}

static void realloc_keeps_every_usable_byte(void) {
    unsigned char *block = realloc(NULL, 1);
    CHECK(is_pooled(block));
    while (is_pooled(block)) {
        size_t size = usable_size(block);
        block = realloc(memset(block, (int)(size / 16), size), size + 1);
        CHECK(is_filled(block, (int)(size / 16), size));
    }
    CHECK(usable_size(block) > MAX_SLAB_SIZE);
    free(block);
    block = memset(malloc_pooled(MAX_SLAB_SIZE), 7, MAX_SLAB_SIZE);
    for (size_t size = MAX_SLAB_SIZE; size > 0; size = size * 7 / 8) {
        block = realloc(block, size);
        CHECK(is_pooled(block) && is_filled(block, 7, size) && usable_size(block) <= size + size / 2 + 48);
    }
    free(block);
}

static void aligned_blocks_are_pooled(void) {
    void *page = valloc(100);
    CHECK(is_pooled(page) && (uintptr_t)page % (uintptr_t)getpagesize() == 0);
    CHECK(usable_size(page) >= (size_t)getpagesize());
    for (size_t alignment = 8; alignment <= 16 << 10; alignment *= 2) {
        for (size_t size = 0; size <= MAX_SLAB_SIZE; size += size / 4 + 9) {
            void *first, *second = aligned_alloc(alignment, size / alignment * alignment);
            CHECK(posix_memalign(&first, alignment, size) == 0 && usable_size(first) >= size);
            CHECK(is_pooled(first) && (uintptr_t)first % alignment == 0);
            CHECK(is_pooled(second) && (uintptr_t)second % alignment == 0);
            free(first);
        }
    }
}

static void free_pages_are_released_and_survivors_are_intact(void) {
    enum { BLOCK_COUNT = 400000, SIZE = 80, SURVIVOR_INTERVAL = 5000 };
    static void *blocks[BLOCK_COUNT];
    for (size_t i = 0; i < BLOCK_COUNT; i++) blocks[i] = memset(malloc_pooled(SIZE), (int)i, SIZE);
    size_t loaded_bytes = probe_resident();
    // The last huge page may be almost unused.
    CHECK(loaded_bytes >= BLOCK_COUNT * SIZE && loaded_bytes < BLOCK_COUNT * SIZE * 1.02 + (2 << 20));
    for (size_t i = 0; i < BLOCK_COUNT; i++)
        if (i % SURVIVOR_INTERVAL) free(blocks[i]);
    release_now();
    CHECK(probe_resident() < BLOCK_COUNT / SURVIVOR_INTERVAL * 2 * (size_t)getpagesize() + (1 << 20));
    for (size_t i = 0; i < BLOCK_COUNT; i += SURVIVOR_INTERVAL) CHECK(is_filled(blocks[i], (int)i, SIZE));
}

static void empty_slabs_serve_any_class(void) {
    static void *blocks[20000];
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    for (size_t size = 512; size < 1024; size += 16) {
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
            uintptr_t address = (uintptr_t)(blocks[i] = malloc_pooled(size));
            if (address < lowest) lowest = address;
            if (address > highest) highest = address;
        }
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    }
    CHECK(highest - lowest < 2 * 1024 * ARRAY_LENGTH(blocks));
}

static void realloc_to_the_same_size_does_not_move(void) {
    for (size_t size = 1; size <= MAX_SLAB_SIZE; size += size < 1024 || (size > 65000 && size < 67000) ? 1 : 61) {
        uintptr_t address = (uintptr_t)malloc_pooled(size);
        CHECK((uintptr_t)realloc((void *)address, size) == address);
        CHECK((uintptr_t)realloc((void *)address, usable_size((void *)address)) == address);
        free((void *)address);
    }
}

SCENARIOS(SCENARIO(every_size_is_pooled_aligned_and_distinct), SCENARIO(the_fast_path_serves),
          SCENARIO(large_blocks_are_forwarded), SCENARIO(calloc_zeroes_used_and_released_memory),
          SCENARIO(realloc_keeps_every_usable_byte), SCENARIO(aligned_blocks_are_pooled),
#ifdef __APPLE__
          SCENARIO(blocks_are_as_aligned_as_apples),
#endif
          SCENARIO(free_pages_are_released_and_survivors_are_intact), SCENARIO(empty_slabs_serve_any_class),
          SCENARIO(realloc_to_the_same_size_does_not_move))
