// Prints how many bytes of a thread's stack each kind of call takes.
#include "table.h"

enum { FILL_BYTE = 0x5a, STACK_SIZE = 256 << 10 };

static unsigned char *stack;
static void (*callback)(void);

static __attribute__((noinline)) void print_stack_usage(void) {
    unsigned char *frame = __builtin_frame_address(0);
    for (volatile unsigned char *byte = stack; byte < frame - 256; byte++) *byte = FILL_BYTE;
    callback();
    unsigned char *lowest = stack;
    while (*lowest == FILL_BYTE) lowest++;
    printf("%td\n", frame - lowest);
    fflush(stdout);
}

static void *run(void *unused) {
    print_stack_usage();
    return unused;
}

static void measure(void (*function)(void)) {
    pthread_attr_t attributes;
    pthread_t thread;
    callback = function;
    stack = (unsigned char *)create_table(STACK_SIZE / sizeof(char *)).blocks;
    pthread_attr_init(&attributes);
    CHECK(pthread_attr_setstack(&attributes, stack, STACK_SIZE) == 0);
    CHECK(pthread_create(&thread, &attributes, run, NULL) == 0);
    join_thread(thread);
}

static void allocate(void) {
    for (size_t i = 0; i < 20000; i++) free(malloc_pooled(16 + i % 5000));
}

static void open_library(void) { CHECK(dlopen(scenario_arguments[0], RTLD_NOW)); }

// Only the child goes on to print.
static void fork_child(void) {
    pid_t child = fork();
    if (child != 0) expect_success(child), _exit(0);
}

static void allocating(void) { measure(allocate); }

static void opening(void) { measure(open_library); }

static void forking(void) { measure(fork_child); }

SCENARIOS(SCENARIO(allocating), SCENARIO(opening), SCENARIO(forking))
