// Signal handlers that call the allocator while their thread may be inside it. The argument is the
// number of repeats.
#include "load.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>
#include <time.h>

// The interrupted code never uses this size, as it must not with the system's allocator either.
enum { HANDLER_SIZE = 7000 };

static volatile sig_atomic_t handled_count, forwarded_count;

static int get_repeat_count(void) { return atoi(scenario_arguments[0]); }

static void arm_timer(int microseconds) {
    struct itimerval timer = {.it_value = {.tv_usec = microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

// Spends most of its time in the pool's slow paths.
static void run_slow_paths(void) {
    void *blocks[BURST_BLOCK_COUNT];
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) CHECK((blocks[i] = malloc(4000)));
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) free(blocks[i]);
}

static void allocate_in_handler(void) {
    void *block = malloc(HANDLER_SIZE);
    CHECK(block);
    forwarded_count += !is_pooled(block);
    free(memset(block, 1, HANDLER_SIZE));
}

static void (*handler_action)(void);

static void on_signal(int number) {
    (void)number;
    handler_action();
    handled_count++;
}

static void interrupt_work(int signal_count, void (*handler)(void)) {
    handler_action = handler;
    signal(SIGALRM, on_signal);
    for (handled_count = 0; handled_count < signal_count;) {
        int before = handled_count;
        arm_timer(50 + before % 100);
        while (handled_count == before) run_slow_paths();
    }
}

static void a_handler_allocates(void) {
    interrupt_work(2 * get_repeat_count(), allocate_in_handler);
    CHECK(forwarded_count > 0 && run_burst_of_each_size() == 0);
}

static volatile long round_count, skipped_seconds;

#ifdef __linux__
#include "linux/syscall_wrapper.h"

#include <sys/auxv.h>

static volatile int has_skipped_time;

// Without the vDSO, the library reads its clock through `syscall`.
unsigned long getauxval(unsigned long type) {
    unsigned long __getauxval(unsigned long);
    return type == AT_SYSINFO_EHDR ? 0 : __getauxval(type);
}

// The pool trims caches a few times a second. This clock lets it do so in nearly every handler.
static enum syscall_action on_syscall(long number, long *arguments) {
    if (number != SYS_clock_gettime) return FORWARD_SYSCALL;
    struct timespec *time = (struct timespec *)arguments[1];
    CHECK(clock_gettime((clockid_t)arguments[0], time) == 0);
    time->tv_sec += skipped_seconds;
    has_skipped_time |= skipped_seconds > 0;
    return RETURN_ZERO;
}
#endif

static void allocate_another_size(void) {
    void *blocks[BURST_BLOCK_COUNT];
    if (round_count > 2) skipped_seconds++, round_count = 0;
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) CHECK((blocks[i] = malloc(200)));
    for (int i = 0; i < BURST_BLOCK_COUNT; i++) free(blocks[i]);
    if (handled_count + 1 < 25 * get_repeat_count()) arm_timer(15);
}

// The handler's slow paths maintain the whole cache, and must skip the interrupted size's bin.
static void a_busy_handler_interrupts_the_fast_paths(void) {
    free(malloc_pooled(48));
    handler_action = allocate_another_size;
    signal(SIGALRM, on_signal);
    arm_timer(15);
    for (long last_burst = 0; handled_count < 25 * get_repeat_count(); round_count++) {
        // This leaves the cache with spare blocks to trim.
        if (skipped_seconds > last_burst + 4) run_burst(48), last_burst = skipped_seconds;
        int *blocks[4];
        for (int i = 0; i < 4; i++) *(blocks[i] = malloc(48)) = i;
        for (int i = 0; i < 4; i++) {
            CHECK(*blocks[i] == i);
            free(blocks[i]);
        }
    }
    CHECK(run_burst_of_each_size() == 0);
#ifdef __linux__
    CHECK(has_skipped_time || skipped_seconds == 0);
#endif
}

static void *blocks_to_free[2000];

static void free_next_block(void) { free(blocks_to_free[handled_count]); }

static void what_a_handler_frees_is_not_lost(void) {
    int count = get_repeat_count() < (int)ARRAY_LENGTH(blocks_to_free) ? get_repeat_count() : (int)ARRAY_LENGTH(blocks_to_free), found = 0;
    for (int i = 0; i < count; i++) blocks_to_free[i] = malloc_pooled(HANDLER_SIZE);
    interrupt_work(count, free_next_block);
    release_now();
    for (int attempt = 0; found < count; attempt++) {
        CHECK(attempt < 10000);
        void *block = malloc_pooled(HANDLER_SIZE);
        for (int i = 0; i < count; i++) found += blocks_to_free[i] == block;
    }
}

static volatile sig_atomic_t is_child;

static void fork_and_return_in_both(void) {
    pid_t child = fork();
    if (child != 0) return expect_success(child);
    is_child = 1;
    allocate_in_handler();
}

static void a_handler_forks(void) {
    for (int i = get_repeat_count() / 2; i > 0 && !is_child; i--) interrupt_work(1, fork_and_return_in_both);
    CHECK(run_burst_of_each_size() == 0);
}

static void allocate_at_exit(void) { run_burst(HANDLER_SIZE); }

static void call_exit(void) { exit(0); }

static void work_until_exit(void) {
    CHECK(atexit(allocate_at_exit) == 0);
    interrupt_work(1, call_exit);
    CHECK(!"reached");
}

static void a_handler_exits(void) {
    CHECK(run_burst_of_each_size() == 0);
    for (int i = get_repeat_count() / 2; i > 0; i--) run_in_child(work_until_exit);
}

static sigjmp_buf jump_buffer;

// A request is forwarded only if the handler has interrupted a slow path. A jump out of a fast path
// is not supported.
static void jump_out_of_a_slow_path(void) {
    allocate_in_handler();
    if (forwarded_count) siglongjmp(jump_buffer, 1);
}

static void *check_pooled_in_thread(void *unused) {
    CHECK(run_burst_of_each_size() == 0);
    return unused;
}

// Both the thread that jumped and others can still allocate.
static void work_until_jump(void) {
    if (sigsetjmp(jump_buffer, 1) == 0) {
        interrupt_work(100000, jump_out_of_a_slow_path);
        CHECK(!"reached");
    }
    run_burst(2 * HANDLER_SIZE);
    run_slow_paths();
    join_thread(start_thread(check_pooled_in_thread, NULL));
}

static void a_handler_jumps_out(void) {
    CHECK(run_burst_of_each_size() == 0);
    for (int i = get_repeat_count() / 2; i > 0; i--) run_in_child(work_until_jump);
}

SCENARIOS(SCENARIO(a_handler_allocates), SCENARIO(a_busy_handler_interrupts_the_fast_paths),
          SCENARIO(what_a_handler_frees_is_not_lost),
          SCENARIO(a_handler_forks), SCENARIO(a_handler_exits), SCENARIO(a_handler_jumps_out))
