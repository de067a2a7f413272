// Repeats one call on a block of 1 MiB. Argument: the number of calls.
#include "table.h"

static void *block;

// Callgrind counts within this function alone.
__attribute__((noinline)) void run_measured_calls(void (*make_call)(size_t)) {
    for (size_t i = 0, call_count = get_argument(0); i < call_count; i++) make_call(i);
}

static void repeat_call(void (*make_call)(size_t)) {
    raise_mmap_threshold(2 * MIB);
    free(malloc_checked(1));
    block = malloc(MIB);
    for (size_t i = 0; i < 100; i++) make_call(i);
    run_measured_calls(make_call);
}

static void allocate_and_free(size_t index) { free(malloc(MIB)); }
static void resize_slightly(size_t index) { block = realloc(block, MIB + index % 16); }

static void malloc_and_free(void) { repeat_call(allocate_and_free); }
static void realloc_by_a_few_bytes(void) { repeat_call(resize_slightly); }

SCENARIOS(SCENARIO(malloc_and_free), SCENARIO(realloc_by_a_few_bytes))
