// Fiber stacks that are freed with a guard page, in each pattern that survives on glibc. Arguments:
// the stack size, and "mprotect", "syscall" or the path of this file built with PLUGIN.
#include "table.h"

#include <sys/syscall.h>

int call_mprotect(void *page) { return mprotect(page, (size_t)getpagesize(), PROT_NONE); }

#ifndef PLUGIN
enum { STACK_COUNT = 4 };

static int call_syscall(void *page) { return (int)syscall(SYS_mprotect, page, (size_t)getpagesize(), PROT_NONE); }

static int (*protect_page)(void *);

static void set_up(void) {
    const char *method = scenario_arguments[1];
    protect_page = strcmp(method, "syscall") == 0 ? call_syscall : call_mprotect;
    if (strchr(method, '/')) {
        void *plugin = dlopen(method, RTLD_NOW | RTLD_DEEPBIND);
        CHECK(plugin && (protect_page = dlsym(plugin, "call_mprotect")));
    }
    for (int i = 0; i < 100; i++) free(malloc_checked(64));
}

// Protects the first whole page of a new block, and writes every byte above that page.
static char *create_stack(size_t size) {
    uintptr_t page_size = (uintptr_t)getpagesize();
    char *stack = malloc(size), *guard = (char *)(((uintptr_t)stack + page_size - 1) & -page_size);
    CHECK(stack && protect_page(guard) == 0);
    memset(guard + page_size, 1, (size_t)(stack + size - guard) - page_size);
    return stack;
}

static void create_and_free_stacks(size_t count, size_t size) {
    char *stacks[STACK_COUNT];
    for (size_t i = 0; i < count; i++) stacks[i] = create_stack(size);
    for (size_t i = 0; i < count; i++) free(stacks[i]);
}

// Crashes if any guard page is still there.
static void overwrite_freed_memory(size_t size) {
    destroy_table(allocate_table(STACK_COUNT * size, size));
    allocate_table(STACK_COUNT * size + MIB, 1000);
}

// glibc maps all of them, since none has been freed yet.
static void all_allocated_before_any_is_freed(void) {
    set_up();
    create_and_free_stacks(STACK_COUNT, get_argument(0));
    overwrite_freed_memory(get_argument(0));
}

// Each is above the mmap threshold that the previous one set.
static void each_larger_than_the_last(void) {
    set_up();
    for (size_t i = 0; i < STACK_COUNT; i++) create_and_free_stacks(1, get_argument(0) + i * 64 * KIB);
    overwrite_freed_memory(get_argument(0));
}

// The test fixes the threshold through the environment.
static void threshold_fixed_by_a_variable(void) {
    set_up();
    for (int round = 0; round < 3; round++) create_and_free_stacks(STACK_COUNT, get_argument(0));
    overwrite_freed_memory(get_argument(0));
}

static void threshold_fixed_by_mallopt(void) {
    CHECK(mallopt(M_MMAP_THRESHOLD, 128 << 10) == 1);
    threshold_fixed_by_a_variable();
}

// Setting any of four parameters also stops glibc from raising the threshold.
static void threshold_fixed_by_another_parameter(void) {
    CHECK(mallopt(M_TOP_PAD, 64 << 10) == 1);
    threshold_fixed_by_a_variable();
}

// From the second round on the guard stays in glibc's heap, and each new stack has the same address.
static void one_stack_at_a_time(void) {
    set_up();
    for (int round = 0; round < 10; round++) create_and_free_stacks(1, get_argument(0));
}

SCENARIOS(SCENARIO(all_allocated_before_any_is_freed), SCENARIO(each_larger_than_the_last),
          SCENARIO(threshold_fixed_by_a_variable), SCENARIO(threshold_fixed_by_mallopt),
          SCENARIO(threshold_fixed_by_another_parameter), SCENARIO(one_stack_at_a_time))
#endif
