// Forks and exits while other threads allocate. The argument is the number of repeats.
#include "load.h"

extern void (*early_prepare)(void), (*early_after)(void);

static int get_repeat_count(void) { return atoi(scenario_arguments[0]); }

static void check_pooled(void) { CHECK(run_burst_of_each_size() == 0); }

static void *check_pooled_in_thread(void *unused) {
    check_pooled();
    return unused;
}

static void fork_under_load(void) {
    start_load();
    for (int i = get_repeat_count(); i > 0; i--) run_in_child(check_pooled);
    stop_load();
    check_pooled();
}

static pthread_mutex_t program_lock = PTHREAD_MUTEX_INITIALIZER;

static void run_bursts(void) { run_burst_of_each_size(); }

static void lock_and_allocate(void) {
    CHECK(pthread_mutex_lock(&program_lock) == 0);
    run_bursts();
}

static void allocate_and_unlock(void) {
    run_bursts();
    CHECK(pthread_mutex_unlock(&program_lock) == 0);
}

static void *allocate_under_the_lock(void *unused) {
    while (!is_load_stopping) {
        lock_and_allocate();
        allocate_and_unlock();
        usleep(100);
    }
    return unused;
}

static void fork_handlers_allocate_and_lock(void) {
    early_prepare = lock_and_allocate;
    early_after = allocate_and_unlock;
    CHECK(pthread_atfork(run_bursts, run_bursts, run_bursts) == 0);
    start_thread(allocate_under_the_lock, NULL);
    fork_under_load();
}

static void *fork_repeatedly(void *unused) {
    for (int i = get_repeat_count() / 4; i > 0; i--) {
        run_bursts();
        run_in_child(check_pooled);
    }
    return unused;
}

static void threads_fork_at_the_same_time(void) {
    pthread_t threads[4];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) threads[i] = start_thread(fork_repeatedly, NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) join_thread(threads[i]);
    check_pooled();
}

static void *inherited_blocks[1000];

static void use_inherited_blocks(void) {
    for (size_t i = 0; i < ARRAY_LENGTH(inherited_blocks); i++) {
        CHECK(is_filled(inherited_blocks[i], (int)i, 200));
        free(inherited_blocks[i]);
    }
    release_now();
    join_thread(start_thread(check_pooled_in_thread, NULL));
    run_in_child(check_pooled);
}

static void a_child_frees_starts_threads_and_forks(void) {
    for (size_t i = 0; i < ARRAY_LENGTH(inherited_blocks); i++) inherited_blocks[i] = memset(malloc_pooled(200), (int)i, 200);
    join_thread(start_thread(check_pooled_in_thread, NULL));
    run_in_child(use_inherited_blocks);
    use_inherited_blocks();
}

static void exit_under_load(void) {
    CHECK(atexit(check_pooled) == 0);
    start_load();
    exit(0);
}

static void exit_while_threads_allocate(void) {
    for (int i = get_repeat_count() / 10; i > 0; i--) run_in_child(exit_under_load);
    exit_under_load();
}

SCENARIOS(SCENARIO(fork_under_load), SCENARIO(fork_handlers_allocate_and_lock),
          SCENARIO(threads_fork_at_the_same_time), SCENARIO(a_child_frees_starts_threads_and_forks),
          SCENARIO(exit_while_threads_allocate))
