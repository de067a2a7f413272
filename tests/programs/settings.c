// Each scenario prints what a setting changes.
#include "check.h"

static void print_max_pooled_size(void) {
    size_t size = 0;
    for (void *block; is_pooled(block = malloc(size + 1)); size++) free(block);
    printf("%zu\n", size);
}

static void count_zeroed_sizes(void) {
    int zeroed = 0;
    for (size_t size = 1; size <= 1024; size++) {
        void *block = malloc_pooled(size);
        free(memset(block, 0xaa, usable_size(block)));
        block = malloc_pooled(size);
        zeroed += is_filled(block, 0, usable_size(block));
        free(block);
    }
    printf("%d\n", zeroed);
}

static void make_known_calls(void) {
    static void *blocks[1000];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(7000);
    for (size_t i = 10; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    for (int i = 0; i < 500; i++) free(malloc(40000000));
    release_now();
    printf("%d\n", (int)getpid());
    // The statistics must be written in spite of these two calls.
    CHECK(chdir("/") == 0);
    fclose(stderr);
}

static void print_injection_variable(void) {
    free(malloc_pooled(1));
    const char *list = getenv("LD_PRELOAD") ? getenv("LD_PRELOAD") : getenv("DYLD_INSERT_LIBRARIES");
    puts(list ? list : "unset");
}

static void measure_retained_mib(void) {
    static void *blocks[32 << 10];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(1024);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    printf("%zu\n", probe_resident() >> 20);
    // 60 frames that never miss the thread's cache.
    for (int frame = 0; frame < 60; frame++) {
        for (int i = 0; i < 1000; i++) free(malloc_pooled(32));
        usleep(10000);
    }
    printf("%zu\n", probe_resident() >> 20);
}

SCENARIOS(SCENARIO(print_max_pooled_size), SCENARIO(count_zeroed_sizes), SCENARIO(make_known_calls),
          SCENARIO(print_injection_variable), SCENARIO(measure_retained_mib))
