// The pool's effect on the process: threads, mappings, scheduling, core files and privileges.
#include "linux/heap.h"
#include "linux/proc.h"
#include "load.h"

#include <sched.h>
#include <sys/auxv.h>
#include <sys/resource.h>

static void no_thread_is_started(void) {
    CHECK(exercise_heap(8 << 20) == 100);
    usleep(100000);
    CHECK(run_burst_of_each_size() == 0 && read_status_field("Threads:") == 1);
}

static void releases_do_not_split_mappings(void) {
    enum { SIZE = 8192, SLAB = 64 << 10, TOTAL_KIB = 1 << 20, AHEAD_KIB = 32 << 10 };
    static void *blocks[TOTAL_KIB / (SIZE >> 10)];
    long data_kib = read_status_field("VmData:");
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = check_pooled_if_injected(aligned_alloc(SIZE, SIZE));
    int mapping_count = count_mappings();
    size_t resident = probe_resident();
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        if ((uintptr_t)blocks[i] / SLAB % 2) free(blocks[i]);
    release_now();
    CHECK(probe_resident() < resident / 10 * 6);
    CHECK(count_mappings() <= mapping_count && mapping_count < 100);
    CHECK(read_status_field("VmData:") - data_kib < TOTAL_KIB + TOTAL_KIB / 100 + AHEAD_KIB);
}

static void *_Atomic queue[1024];
static size_t block_count;

static void *consume_blocks(void *unused) {
    for (size_t i = 0; i < block_count; i++) {
        void *block;
        while (!(block = queue[i % ARRAY_LENGTH(queue)])) sched_yield();
        atomic_store_explicit(&queue[i % ARRAY_LENGTH(queue)], NULL, memory_order_release);
        free(block);
    }
    return unused;
}

// The argument is the number of blocks.
static void a_consumer_thread_caches_under_4_mib(void) {
    block_count = (size_t)atol(scenario_arguments[0]);
    pthread_t consumer = start_thread(consume_blocks, NULL);
    for (size_t i = 0; i < block_count; i++) {
        void *block = malloc_pooled(16 + i % 16 * 16);
        while (queue[i % ARRAY_LENGTH(queue)]) sched_yield();
        atomic_store_explicit(&queue[i % ARRAY_LENGTH(queue)], block, memory_order_release);
        CHECK(probe_resident() < 4 << 20);
    }
    join_thread(consumer);
}

static void set_priority(int priority) {
    struct sched_param parameters = {.sched_priority = priority};
    if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &parameters) == 0) return;
    puts("not permitted");
    exit(0);
}

// The high-priority thread preempts the other while that holds a lock. If it spun on the lock,
// RLIMIT_RTTIME would kill the process after 2 s.
static void priority_inversion_on_one_core(void) {
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    CHECK(sched_setaffinity(0, sizeof core, &core) == 0);
    CHECK(setrlimit(RLIMIT_RTTIME, &(struct rlimit){2000000, 2000000}) == 0);
    set_priority(1);
    pthread_t low_priority_thread = start_thread(run_load, NULL);
    set_priority(2);
    for (int i = 0; i < 200; i++) {
        usleep(100);
        CHECK(run_burst_of_each_size() == 0);
    }
    is_load_stopping = 1;
    join_thread(low_priority_thread);
}

static void abort_with_a_mib_live(void) {
    struct heap heap = {0};
    CHECK(grow_heap(&heap, 1 << 20) && (!probe_owns || heap.pooled_bytes == heap.bytes));
    memset(malloc(3000), 'L', 3000);
    abort();
}

static void print_privilege_and_pooling(void) {
    printf("%lu %d\n", getauxval(AT_SECURE), is_pooled(malloc(1)));
}

SCENARIOS(SCENARIO(no_thread_is_started), SCENARIO(releases_do_not_split_mappings),
          SCENARIO(a_consumer_thread_caches_under_4_mib),
          SCENARIO(priority_inversion_on_one_core), SCENARIO(abort_with_a_mib_live),
          SCENARIO(print_privilege_and_pooling))
