// The C interface.
#include "check.h"

#include <sys/wait.h>
#include <tinymemmgr.h>

static const size_t SIZES[] = {0, 1, 4, 7, 12, 16, 24, 100, 129, 1000, 1025, 8192, 8193, 100000, 262144, 262145};

static int is_aligned(const void *block, size_t alignment) {
    return block && (uintptr_t)block % alignment == 0;
}

static uint64_t count_held_blocks(void) {
    tinymemmgr_release_now();
    return tinymemmgr_statistics().held_blocks;
}

static void every_size_and_alignment(void) {
    for (size_t alignment = 1; alignment <= 65536; alignment *= 2) {
        for (size_t i = 0; i < ARRAY_LENGTH(SIZES); i++) {
            void *blocks[5];
            for (size_t n = 0; n < ARRAY_LENGTH(blocks); n++) {
                blocks[n] = tinymemmgr_alloc(SIZES[i], alignment);
                CHECK(is_aligned(blocks[n], alignment));
                CHECK(tinymemmgr_owns(blocks[n]) == (SIZES[i] <= 262144 && alignment <= 16384));
                CHECK(tinymemmgr_usable_size(blocks[n]) >= SIZES[i]);
                memset(blocks[n], (int)n + 1, tinymemmgr_usable_size(blocks[n]));
            }
            for (size_t n = 0; n < ARRAY_LENGTH(blocks); n++) {
                CHECK(is_filled(blocks[n], (int)n + 1, tinymemmgr_usable_size(blocks[n])));
                tinymemmgr_free_sized(blocks[n], SIZES[i]);
            }
            for (size_t n = 0; n < ARRAY_LENGTH(blocks); n++) {
                blocks[n] = tinymemmgr_alloc_zeroed(SIZES[i], alignment);
                CHECK(is_aligned(blocks[n], alignment) && is_filled(blocks[n], 0, SIZES[i]));
            }
            for (size_t n = 0; n < ARRAY_LENGTH(blocks); n++) tinymemmgr_free(blocks[n]);
        }
    }
    CHECK(count_held_blocks() == 0);
}

static void small_sizes_step_by_the_alignment(void) {
    for (size_t alignment = 4; alignment <= 16; alignment *= 2)
        for (size_t size = alignment; size <= 128; size += alignment)
            CHECK(tinymemmgr_usable_size(tinymemmgr_alloc(size - 1, alignment)) == size);
}

// The kernel's count on native Linux, and the pool's own count elsewhere.
static size_t get_resident_bytes(void) {
#ifdef NATIVE_LINUX
    char line[256];
    size_t kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file)) sscanf(line, "Anonymous: %zu", &kib);
    fclose(file);
    return kib * 1024;
#else
    return tinymemmgr_statistics().resident_bytes;
#endif
}

static void a_million_12_byte_blocks_take_12_and_a_half_each(void) {
    size_t before = get_resident_bytes();
    for (int i = 0; i < 1000000; i++) memset(tinymemmgr_alloc(12, 4), 1, 12);
    size_t growth = get_resident_bytes() - before;
    printf("%zu bytes\n", growth);
    CHECK(growth >= 12000000 && growth <= 12500000);
}

static size_t failed_request[2];

static void *record_failure(size_t size, size_t alignment) {
    failed_request[0] = size, failed_request[1] = alignment;
    return failed_request;
}

static void on_failure_runs_only_in_place_of_null(void) {
    for (int i = 0; i < 10000; i++) {
        void *block = tinymemmgr_alloc_or(i % 2 * 12, 4, record_failure);
        CHECK(tinymemmgr_owns(block) && tinymemmgr_usable_size(block) == (i % 2 ? 12 : 4));
    }
    CHECK(is_aligned(tinymemmgr_alloc_or(100000, 4096, record_failure), 4096) && !failed_request[1]);
    CHECK(tinymemmgr_alloc_or(SIZE_MAX, 8, record_failure) == failed_request);
    CHECK(failed_request[0] == SIZE_MAX && failed_request[1] == 8);
    CHECK(tinymemmgr_alloc_or(8, 3, record_failure) == failed_request && failed_request[1] == 3);
}

static void bad_requests_give_null(void) {
    static const size_t requests[][2] = {
        {8, 0},  {8, 3},        {8, 12},           {0, 0},         {100000, 24},
        {8, -1}, {SIZE_MAX, 1}, {SIZE_MAX - 7, 16}, {SIZE_MAX, 4096}, {SIZE_MAX / 2 + 1, 8},
        {8, SIZE_MAX / 2 + 1},
    };
    void *live_blocks[] = {NULL, tinymemmgr_alloc(8, 8), tinymemmgr_alloc(300000, 8)};
    memset(live_blocks[1], 7, 8);
    memset(live_blocks[2], 7, 100000);
    // The fast path has to refuse them too, with blocks of every small size in the cache.
    for (size_t size = 4; size <= 64; size += 4) tinymemmgr_free(tinymemmgr_alloc(size, 4));
    for (size_t i = 0; i < ARRAY_LENGTH(requests); i++) {
        CHECK(!tinymemmgr_alloc(requests[i][0], requests[i][1]));
        CHECK(!tinymemmgr_alloc_zeroed(requests[i][0], requests[i][1]));
        for (size_t n = 0; n < ARRAY_LENGTH(live_blocks); n++)
            CHECK(!tinymemmgr_resize(live_blocks[n], requests[i][0], requests[i][1]));
    }
    CHECK(is_filled(live_blocks[1], 7, 8) && is_filled(live_blocks[2], 7, 100000) && count_held_blocks() == 1);
}

static void resize_keeps_contents_and_alignment(void) {
    static const size_t alignments[] = {1, 4, 8, 16, 64, 4096};
    uint64_t random = 1;
    size_t size = 0;
    void *block = NULL;
    for (int step = 1; step < 3000; step++) {
        size_t new_size = step % 2 ? SIZES[next_random(&random) % ARRAY_LENGTH(SIZES)] : size + 3;
        size_t alignment = alignments[next_random(&random) % ARRAY_LENGTH(alignments)];
        block = tinymemmgr_resize(block, new_size, alignment);
        CHECK(is_aligned(block, alignment) && tinymemmgr_usable_size(block) >= new_size);
        CHECK(is_filled(block, step - 1, size < new_size ? size : new_size));
        CHECK(tinymemmgr_owns(block) || new_size > 262144);
        memset(block, step, size = new_size);
    }
    tinymemmgr_free_sized(block, size);
    CHECK(count_held_blocks() == 0);
}

static void sized_free_follows_a_resize_in_place(void) {
    // Only a cache serves the newest block first, and a thread's first calls use none.
    for (int i = 0; i < 100; i++) tinymemmgr_free(tinymemmgr_alloc(100, 4));
    void *block = tinymemmgr_alloc(100, 4);
    CHECK(tinymemmgr_resize(block, 60, 4) == block);
    tinymemmgr_free_sized(block, 60);
    CHECK(tinymemmgr_alloc(60, 4) != block);
    CHECK(tinymemmgr_alloc(100, 4) == block);
}

static void system_blocks_are_accepted(void) {
    tinymemmgr_free(NULL);
    CHECK(tinymemmgr_usable_size(NULL) == 0 && !tinymemmgr_owns(NULL));
    char *text = strdup("goblin");
    CHECK(!tinymemmgr_owns(text) && tinymemmgr_usable_size(text) >= 7);
    text = tinymemmgr_resize(text, 40, 1);
    CHECK(tinymemmgr_owns(text) && !tinymemmgr_owns(text + 1) && strcmp(text, "goblin") == 0);
    tinymemmgr_free(malloc(40));
    tinymemmgr_free_sized(malloc(40), 40);
    CHECK(count_held_blocks() == 1);
}

static void statistics_follow_the_blocks(void) {
    static void *blocks[50000];
    CHECK(tinymemmgr_statistics().served_blocks == 0 && tinymemmgr_release_now() == 0);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = tinymemmgr_alloc_zeroed(64, 16);
    CHECK(count_held_blocks() == ARRAY_LENGTH(blocks));
    tinymemmgr_stats full = tinymemmgr_statistics();
    CHECK(full.held_bytes == 64 * ARRAY_LENGTH(blocks) && full.resident_bytes >= full.held_bytes);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) tinymemmgr_free(blocks[i]);
    CHECK(count_held_blocks() == 0);
    tinymemmgr_stats empty = tinymemmgr_statistics();
    CHECK(empty.served_blocks >= ARRAY_LENGTH(blocks) && empty.resident_bytes < full.held_bytes / 4);
    CHECK(empty.peak_resident_bytes >= full.held_bytes && empty.released_bytes >= full.held_bytes);
}

// The pool cannot start without a thread key.
static void malloc_serves_if_the_pool_cannot_start(void) {
    pthread_key_t key;
    while (pthread_key_create(&key, NULL) == 0) continue;
    void *block = tinymemmgr_alloc_zeroed(12, 64);
    CHECK(is_aligned(block, 64) && !tinymemmgr_owns(block) && is_filled(block, 0, 12));
    block = tinymemmgr_resize(block, 40, 4);
    CHECK(block && !tinymemmgr_owns(block) && is_filled(block, 0, 12));
    tinymemmgr_free(block);
}

enum { THREAD_COUNT = 6, BATCH_SIZE = 3000 };
static int waiting_count = THREAD_COUNT, is_stopping;

static void *fill_batch(void *batch) {
    for (int i = 0; i < BATCH_SIZE; i++) {
        CHECK(tinymemmgr_owns(((void **)batch)[i] = tinymemmgr_alloc(4 + i % 200, 4)));
        *((int **)batch)[i] = i;
    }
    return NULL;
}

static void free_batch(void **batch) {
    for (int i = 0; i < BATCH_SIZE; i++) {
        CHECK(*(int *)batch[i] == i);
        tinymemmgr_free(batch[i]);
    }
}

static void *fill_batch_after_barrier(void *batch) {
    __atomic_fetch_sub(&waiting_count, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&waiting_count, __ATOMIC_SEQ_CST)) continue;
    return fill_batch(batch);
}

static void threads_race_to_start_and_leave_nothing(void) {
    static void *batches[THREAD_COUNT][BATCH_SIZE];
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++)
        CHECK(pthread_create(&threads[i], NULL, fill_batch_after_barrier, batches[i]) == 0);
    for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREAD_COUNT; i++) free_batch(batches[i]);
    CHECK(count_held_blocks() == 0);
}

static void *allocate_until_stopped(void *unused) {
    while (!__atomic_load_n(&is_stopping, __ATOMIC_SEQ_CST)) {
        void *blocks[600];
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) CHECK((blocks[i] = tinymemmgr_alloc(48, 4)));
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) tinymemmgr_free(blocks[i]);
        tinymemmgr_release_now();
    }
    return unused;
}

static void a_fork_child_can_allocate(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, allocate_until_stopped, NULL) == 0);
    for (int round = 0; round < 20; round++) {
        int status;
        if (fork() == 0) {
            static void *batch[BATCH_SIZE];
            alarm(30);
            fill_batch(batch);
            free_batch(batch);
            tinymemmgr_release_now();
            _exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
    __atomic_store_n(&is_stopping, 1, __ATOMIC_SEQ_CST);
    pthread_join(thread, NULL);
}

static void malloc_is_not_replaced(void) {
    void *system_block = malloc(24), *engine_block = tinymemmgr_alloc(24, 8);
    CHECK(!tinymemmgr_owns(system_block) && tinymemmgr_owns(engine_block) && !is_pooled(engine_block));
    printf("malloc is pooled: %d\n", is_pooled(system_block));
    tinymemmgr_free(system_block);
    CHECK(!is_pooled(system_block) || malloc(24) == system_block);
}

SCENARIOS(SCENARIO(every_size_and_alignment), SCENARIO(small_sizes_step_by_the_alignment),
          SCENARIO(a_million_12_byte_blocks_take_12_and_a_half_each),
          SCENARIO(on_failure_runs_only_in_place_of_null),
          SCENARIO(bad_requests_give_null), SCENARIO(resize_keeps_contents_and_alignment),
          SCENARIO(sized_free_follows_a_resize_in_place), SCENARIO(system_blocks_are_accepted),
          SCENARIO(statistics_follow_the_blocks), SCENARIO(threads_race_to_start_and_leave_nothing),
          SCENARIO(malloc_serves_if_the_pool_cannot_start),
          SCENARIO(a_fork_child_can_allocate), SCENARIO(malloc_is_not_replaced))
