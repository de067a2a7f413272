// Allocation traffic with verified contents, on the calling thread or on background threads.
#pragma once
#include "check.h"

#include <stdatomic.h>

// More blocks of one size than a thread's cache holds, so that every burst takes the pool's locks.
enum { BURST_BLOCK_COUNT = 600 };

// Returns how many of the blocks the pool served.
static inline size_t run_burst(size_t size) {
    void *blocks[BURST_BLOCK_COUNT];
    size_t pooled_count = 0, checked_size = size < 64 ? size : 64;
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) {
        CHECK((blocks[i] = malloc(size)));
        pooled_count += (size_t)is_pooled(memset(blocks[i], i, checked_size));
    }
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) {
        CHECK(is_filled(blocks[i], i, checked_size));
        free(blocks[i]);
    }
    return pooled_count;
}

// Returns how many of the blocks the pool did not serve.
static inline size_t run_burst_of_each_size(void) {
    return 3 * BURST_BLOCK_COUNT - run_burst(24) - run_burst(500) - run_burst(3000);
}

static atomic_int started_thread_count, is_load_stopping;

static inline void *run_load(void *unused) {
    run_burst_of_each_size();
    started_thread_count++;
    while (!is_load_stopping) run_burst_of_each_size();
    return unused;
}

enum { LOAD_THREADS = 4 };
static pthread_t load_threads[LOAD_THREADS] __attribute__((unused));

static inline void start_load(void) {
    for (int i = 0; i < LOAD_THREADS; i++) load_threads[i] = start_thread(run_load, NULL);
    while (started_thread_count < LOAD_THREADS) usleep(100);
}

static inline void stop_load(void) {
    is_load_stopping = 1;
    for (int i = 0; i < LOAD_THREADS; i++) join_thread(load_threads[i]);
    started_thread_count = is_load_stopping = 0;
}
