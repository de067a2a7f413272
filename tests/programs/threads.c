// Every way for a thread to exit. Each leaves a marked block in the thread's cache, and checks that
// another thread can get it afterwards.
#include "load.h"

#include <limits.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

enum { RARE_SIZE = 7000 };

static void *_Atomic marked_block;

static void cache_a_marked_block(void) {
    for (int i = 0; i < 100; i++) free(malloc_pooled(1));
    void *block = malloc_pooled(RARE_SIZE);
    // This one keeps the slab from passing to another class.
    malloc_pooled(RARE_SIZE);
    free(block);
    marked_block = block;
}

static int can_get_the_marked_block(void) {
    void *blocks[200];
    int found = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) found |= (blocks[i] = malloc_pooled(RARE_SIZE)) == marked_block;
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    return found;
}

static void wait_for_the_marked_block(void) {
    // Otherwise this thread could take the rest of the slab, and the second block would not pin it.
    while (!marked_block) usleep(100);
    for (int attempt = 0; !can_get_the_marked_block(); attempt++) {
        CHECK(attempt < 2000);
        // Otherwise this thread's own cache would grow to serve every attempt.
        release_now();
        usleep(10000);
    }
}

static void *mark_and_return(void *unused) {
    cache_a_marked_block();
    return unused;
}

static void *mark_and_exit(void *unused) {
    cache_a_marked_block();
    pthread_exit(unused);
}

static void *mark_and_wait(void *unused) {
    cache_a_marked_block();
    for (;;) {
        usleep(1000);
        pthread_testcancel();
    }
    return unused;
}

static void a_thread_that_returns(void) {
    join_thread(start_thread(mark_and_return, NULL));
    CHECK(can_get_the_marked_block());
}

static void a_thread_that_exits(void) {
    join_thread(start_thread(mark_and_exit, NULL));
    CHECK(can_get_the_marked_block());
}

static void a_cancelled_thread(void) {
    pthread_t thread = start_thread(mark_and_wait, NULL);
    while (!marked_block) usleep(100);
    CHECK(pthread_cancel(thread) == 0 && join_thread(thread) == PTHREAD_CANCELED);
    CHECK(can_get_the_marked_block());
}

static void a_detached_thread(void) {
    CHECK(pthread_detach(start_thread(mark_and_return, NULL)) == 0);
    wait_for_the_marked_block();
}

static void *outlive_main(void *unused) {
    wait_for_the_marked_block();
    exit(0);
    return unused;
}

static void the_main_thread_exits_first(void) {
    cache_a_marked_block();
    start_thread(outlive_main, NULL);
    pthread_exit(NULL);
}

static pthread_key_t late_key;
static uintptr_t first_working_pass;

// `value` is the destructor pass, from 1. It sets the key again until the last pass.
static void late_destructor(void *value) {
    uintptr_t pass = (uintptr_t)value;
    if (pass >= first_working_pass) {
        CHECK(run_burst_of_each_size() == 0);
        cache_a_marked_block();
    }
    if (pass < PTHREAD_DESTRUCTOR_ITERATIONS) pthread_setspecific(late_key, (void *)(pass + 1));
}

static void *set_late_key(void *unused) {
    CHECK(pthread_setspecific(late_key, (void *)1) == 0);
    return unused;
}

// The key is numbered after the library's, so in each pass its destructor is the later one.
static void end_a_thread_that_allocates_from_pass(uintptr_t pass) {
    for (int i = 0; i < 40; i++) CHECK(pthread_key_create(&late_key, late_destructor) == 0);
    first_working_pass = pass;
    join_thread(start_thread(set_late_key, NULL));
    CHECK(marked_block);
}

static void destructors_allocate_in_every_pass(void) {
    end_a_thread_that_allocates_from_pass(1);
    CHECK(can_get_the_marked_block());
}

// The library's destructor never runs for this thread, so another thread must collect its cache.
static void the_first_call_comes_from_the_last_destructor(void) {
    end_a_thread_that_allocates_from_pass(PTHREAD_DESTRUCTOR_ITERATIONS);
    wait_for_the_marked_block();
}

#ifdef __linux__
static void *mark_and_call_sys_exit(void *unused) {
    cache_a_marked_block();
    syscall(SYS_exit, 0);
    return unused;
}

static void a_thread_that_ends_by_a_system_call(void) {
    join_thread(start_thread(mark_and_call_sys_exit, NULL));
    wait_for_the_marked_block();
}
#endif

static _Thread_local char thread_buffer[100];

static void *leave_one_block(void *unused) {
    thread_buffer[0] = 1;
    for (size_t size = 16; size <= 4096; size *= 2) free(memset(malloc_pooled(size), 1, size));
    return malloc_pooled(64);
}

static void memory_follows_live_blocks_and_not_threads(void) {
    int thread_count = atoi(scenario_arguments[0]);
    for (int i = 0; i < thread_count; i++) join_thread(start_thread(leave_one_block, NULL));
    CHECK(probe_resident() < (size_t)thread_count * 64 + (1 << 20));
}

SCENARIOS(SCENARIO(a_thread_that_returns), SCENARIO(a_thread_that_exits),
          SCENARIO(a_cancelled_thread), SCENARIO(a_detached_thread),
          SCENARIO(the_main_thread_exits_first), SCENARIO(destructors_allocate_in_every_pass),
          SCENARIO(the_first_call_comes_from_the_last_destructor),
#ifdef __linux__
          SCENARIO(a_thread_that_ends_by_a_system_call),
#endif
          SCENARIO(memory_follows_live_blocks_and_not_threads))
