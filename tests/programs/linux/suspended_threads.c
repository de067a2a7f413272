// Threads that are suspended at any point, temporarily or permanently, while others allocate.
#include "linux/proc.h"
#include "linux/syscall_wrapper.h"
#include "load.h"
#include "table.h"

#include <semaphore.h>
#include <signal.h>

static void *allocate_and_free_forever(void *unused) {
    struct table table = create_table(600000);
    for (uint64_t random = (uintptr_t)&table;;) {
        table.count = 1 + next_random(&random) % 600000;
        allocate_blocks(table, 48);
        free_blocks(table);
    }
    return unused;
}

static sem_t has_stopped;
static atomic_int is_world_stopped;

static void suspend_in_handler(int number) {
    (void)number;
    sem_post(&has_stopped);
    while (is_world_stopped) usleep(100);
    sem_post(&has_stopped);
}

static void allocate_small_batch(void) {
    static void *blocks[3000];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) CHECK((blocks[i] = malloc(48)));
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
}

static void a_collector_stops_the_world(void) {
    pthread_t threads[3];
    sem_init(&has_stopped, 0, 0);
    signal(SIGUSR1, suspend_in_handler);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) threads[i] = start_thread(allocate_and_free_forever, NULL);
    alarm(60);
    for (int stop = 0; stop < 100; stop++) {
        usleep(3000);
        is_world_stopped = 1;
        for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) pthread_kill(threads[i], SIGUSR1);
        for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) sem_wait(&has_stopped);
        allocate_small_batch();
        is_world_stopped = 0;
        for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) sem_wait(&has_stopped);
    }
    free(malloc_pooled(48));
}

// A raw clone runs no pthread_atfork handler.
static void a_raw_fork_leaves_threads_behind(void) {
    start_load();
    for (int i = 0; i < 200; i++) {
        pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (child == 0) {
            alarm(30);
            _exit(run_burst(24) + run_burst(500) == 0);
        }
        expect_success(child);
    }
}

// The thread blocks permanently in this system call. For mremap, only growth by under 100,000 bytes
// blocks: that is the metadata, which grows under a lock.
static _Thread_local volatile long blocking_syscall = -1;

static enum syscall_action on_syscall(long number, long *arguments) {
    if (number == blocking_syscall && (number != SYS_mremap || arguments[2] - arguments[1] < 100000))
        for (sem_post(&has_stopped);;) pause();
    return FORWARD_SYSCALL;
}

static void *allocate_until_blocked(void *call) {
    struct table table = create_table(40000);
    for (blocking_syscall = (long)call;; release_now()) {
        allocate_blocks(table, 200);
        for (size_t i = 0; i < table.count; i++)
            if (i % 1000) free(table.blocks[i]);
    }
    return NULL;
}

static void check_peak_with_a_thread_blocked_in(long call) {
    sem_init(&has_stopped, 0, 0);
    alarm(100);
    start_thread(allocate_until_blocked, (void *)call);
    sem_wait(&has_stopped);
    struct table table = create_table(400000);
    long early_peak_kib = 0;
    for (int round = 0; round < 13; round++) {
        for (size_t i = 0; i < table.count; i++) table.blocks[i] = memset(malloc(200), 1, 200);
        free_blocks(table);
        if (round == 5) early_peak_kib = read_status_field("VmHWM:");
    }
    CHECK(read_status_field("VmHWM:") < early_peak_kib + 1024);
    free(malloc_pooled(48));
}

static void memory_stays_flat_while_the_arena_cannot_grow(void) {
    for (int i = 0; i < 100; i++) free(malloc_pooled(48));
    check_peak_with_a_thread_blocked_in(SYS_mremap);
}

static void memory_stays_flat_while_a_purge_never_ends(void) {
    check_peak_with_a_thread_blocked_in(SYS_madvise);
}

static atomic_size_t forwarded_count;

static void *run_bursts(void *unused) {
    for (int i = 0; i < 200; i++) forwarded_count += run_burst_of_each_size();
    return unused;
}

static void few_calls_are_forwarded_among_64_busy_threads(void) {
    pthread_t threads[64];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) threads[i] = start_thread(run_bursts, NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) join_thread(threads[i]);
    CHECK(forwarded_count < ARRAY_LENGTH(threads) * 200 * 3 * BURST_BLOCK_COUNT / 100);
}

SCENARIOS(SCENARIO(a_collector_stops_the_world), SCENARIO(a_raw_fork_leaves_threads_behind),
          SCENARIO(memory_stays_flat_while_the_arena_cannot_grow),
          SCENARIO(memory_stays_flat_while_a_purge_never_ends),
          SCENARIO(few_calls_are_forwarded_among_64_busy_threads))
