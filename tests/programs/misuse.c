// A program's own bugs. Each scenario prints the address that it is about to misuse.
#include "load.h"

#include <signal.h>
#include <sys/mman.h>
#ifdef __APPLE__
#include <mach/mach.h>
#endif

// The compiler must not see the bugs.
static void (*volatile opaque_free)(void *) = free;
static void *(*volatile opaque_realloc)(void *, size_t) = realloc;

enum { SIZE = 208 };

static char *print_address(char *address) {
    char line[32];
    int length = snprintf(line, sizeof line, "%p\n", (void *)address);
    CHECK(write(STDOUT_FILENO, line, (size_t)length) == length);
    return address;
}

static void print_returned(void) { CHECK(write(STDOUT_FILENO, "returned\n", 9) == 9); }

// Returns a block whose slab has another live block, after the thread has created its cache.
static char *allocate_target_block(void) {
    for (int i = 0; i < 100; i++) free(malloc_pooled(SIZE));
    malloc_pooled(SIZE);
    return malloc_pooled(SIZE);
}

static void free_twice_in_a_row(void) {
    char *block = print_address(allocate_target_block());
    opaque_free(block);
    opaque_free(block);
}

static void free_twice_with_another_between(void) {
    char *block = print_address(allocate_target_block()), *other = malloc_pooled(SIZE);
    opaque_free(block);
    opaque_free(other);
    opaque_free(block);
}

static void free_twice_with_twenty_neighbours_between(void) {
    char *block = print_address(allocate_target_block()), *others[20];
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++) others[i] = malloc_pooled(SIZE);
    opaque_free(block);
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++) opaque_free(others[i]);
    opaque_free(block);
}

static void free_twice_in_a_new_thread(void) {
    char *block = print_address(malloc_pooled(SIZE));
    opaque_free(block);
    opaque_free(block);
}

static void *free_in_thread(void *block) {
    opaque_free(block);
    return NULL;
}

static void *free_after_another_thread(void *unused) {
    char *block = print_address(allocate_target_block());
    join_thread(start_thread(free_in_thread, block));
    opaque_free(block);
    print_returned();
    return unused;
}

// The second free stays in its thread's cache until that thread ends.
static void free_in_two_threads(void) { join_thread(start_thread(free_after_another_thread, NULL)); }

static void free_again_after_the_pages_were_released(void) {
    static char *blocks[5000];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(SIZE);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) opaque_free(blocks[i]);
    release_now();
    opaque_free(print_address(blocks[ARRAY_LENGTH(blocks) / 2]));
}

static void free_an_interior_pointer(void) { opaque_free(print_address(allocate_target_block() + 16)); }

static void free_a_misaligned_pointer(void) { opaque_free(print_address(allocate_target_block() + 1)); }

// The slab has 78 blocks, and 160 bytes of padding after the last.
static void free_a_pointer_past_the_last_block(void) {
    opaque_free(print_address((char *)((uintptr_t)allocate_target_block() & -(uintptr_t)16384) + 78 * SIZE));
}

static void resize_a_freed_block(void) {
    char *block = print_address(allocate_target_block());
    opaque_free(block);
    opaque_realloc(block, 1000);
}

static void resize_an_interior_pointer(void) { opaque_realloc(print_address(allocate_target_block() + 16), 1000); }

static void resize_an_interior_pointer_in_place(void) { opaque_realloc(print_address(allocate_target_block() + 16), SIZE - 16); }

static void write_after_free(void) {
    char *block = print_address(allocate_target_block());
    opaque_free(block);
    block[SIZE - 1] = 0;
    for (int i = 0; i < 1000; i++) malloc_pooled(SIZE);
}

// Whole blocks are overwritten after they are freed, and so is what follows each live one.
static void write_out_of_bounds(void) {
    static char *blocks[20000];
    for (size_t size = 16; size <= 1024; size *= 2) {
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(size);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) memset(blocks[i], 0xff, size + 64);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) opaque_free(blocks[i]);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) memset(blocks[i], 0x41, size);
        CHECK(run_burst(size) == BURST_BLOCK_COUNT);
    }
}

static char *allocate_large_block(void) {
    raise_mmap_threshold(1 << 20);
    return malloc_pooled(1 << 20);
}

static void free_a_large_block_twice(void) {
    char *block = print_address(allocate_large_block());
    opaque_free(block);
    opaque_free(block);
}

static void free_inside_a_large_block(void) { opaque_free(print_address(allocate_large_block() + (512 << 10))); }

static int protect_by_mach(void *start, size_t size, int protection) {
#ifdef __APPLE__
    return vm_protect(mach_task_self(), (vm_address_t)start, size, 0, protection);
#else
    return mprotect(start, size, protection);
#endif
}

// The arguments are the size of a stack, and the index of its guard page.
static void free_stacks_with_their_guard_pages(void) {
    size_t size = (size_t)atol(scenario_arguments[0]), page = (size_t)getpagesize();
    pool_all_slab_sizes();
    // By now the thread has a cache with capacity for this size.
    for (int i = 0; i < 100; i++) opaque_free(malloc_pooled(size));
    for (int round = 0; round < 20; round++) {
        char *stack = memset(round % 2 ? valloc(size) : malloc(size), 1, size);
        uintptr_t guard = ((uintptr_t)stack + page - 1) / page + (size_t)atol(scenario_arguments[1]);
        CHECK(is_pooled(stack));
        CHECK((round % 4 < 2 ? mprotect : protect_by_mach)((void *)(guard * page), page, PROT_NONE) == 0);
        opaque_free(stack);
    }
    release_now();
    for (int i = 0; i < 50000; i++) memset(malloc_pooled(64), 1, 64);
}

static void print_an_address(void) { print_address(malloc_pooled(SIZE)); }

static void run_correct_load(void) {
    start_load();
    CHECK(run_burst_of_each_size() == 0);
    stop_load();
}

static const struct scenario MISUSES[] = {
    SCENARIO(free_twice_in_a_row),
    SCENARIO(free_twice_with_another_between),
    SCENARIO(free_twice_with_twenty_neighbours_between),
    SCENARIO(free_twice_in_a_new_thread),
    SCENARIO(free_in_two_threads),
    SCENARIO(free_again_after_the_pages_were_released),
    SCENARIO(free_an_interior_pointer),
    SCENARIO(free_a_misaligned_pointer),
    SCENARIO(free_a_pointer_past_the_last_block),
    SCENARIO(resize_a_freed_block),
    SCENARIO(resize_an_interior_pointer),
    SCENARIO(resize_an_interior_pointer_in_place),
    SCENARIO(write_after_free),
};

static void run_misuse(void) {
    for (size_t i = 0; i < ARRAY_LENGTH(MISUSES); i++)
        if (strcmp(scenario_arguments[0], MISUSES[i].name) == 0) MISUSES[i].run();
    print_returned();
}

// Prints how many of 200 double frees abort at the call. Between the two frees of each come 20 frees
// of blocks with seeded random sizes and addresses.
static void count_detected_double_frees(void) {
    static char *blocks[20000];
    uint64_t random = 1;
    int abort_count = 0, status;
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(16 + next_random(&random) % 1000);
    for (int trial = 0; trial < 200; trial++) {
        size_t indices[21], stride = ARRAY_LENGTH(blocks) / ARRAY_LENGTH(indices);
        for (size_t i = 0; i < ARRAY_LENGTH(indices); i++) indices[i] = i * stride + next_random(&random) % stride;
        pid_t child = fork();
        if (child == 0) {
            for (size_t i = 0; i < ARRAY_LENGTH(indices); i++) opaque_free(blocks[indices[i]]);
            signal(SIGABRT, _exit);
            opaque_free(blocks[indices[0]]);
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
        abort_count += WEXITSTATUS(status) == SIGABRT;
    }
    printf("%d\n", abort_count);
}

SCENARIOS(SCENARIO(run_misuse), SCENARIO(write_out_of_bounds), SCENARIO(print_an_address),
          SCENARIO(free_a_large_block_twice), SCENARIO(free_inside_a_large_block),
          SCENARIO(run_correct_load),
          SCENARIO(free_stacks_with_their_guard_pages), SCENARIO(count_detected_double_frees))
