// Runs with interposer.c inserted too.
#include <sys/utsname.h>

#include "check.h"

static int is_macos_11(void) {
    struct utsname system;
    return uname(&system) == 0 && atoi(system.release) <= 20;
}

// The other interposer does not replace `calloc`, so these blocks are always ours.
static void *calloc_pooled(void) {
    void *block = calloc(1, 40);
    CHECK(is_pooled(block));
    return block;
}

// From macOS 12 the two chain. In macOS 11 the first in the list takes a function for itself, and
// if that is the other interposer, its `free` gets our blocks back to us through our zone.
static void blocks_pass_between_interposers(void) {
    _Atomic long *calls = dlsym(RTLD_DEFAULT, "interposer_calls");
    CHECK(calls);
    long before = *calls;
    for (int i = 0; i < 1000; i++) {
        free(calloc_pooled());
        free(realloc(calloc_pooled(), 1 << 20));
        free(realloc(malloc(40), 400));
        free(malloc(1 << 20));
    }
    int is_other_called = *calls - before >= 2000, is_malloc_ours = is_pooled(malloc(40));
    CHECK(is_macos_11() ? is_other_called || is_malloc_ours : is_other_called && is_malloc_ours);
}

static void blocks_from_before_our_initializer(void) {
    void **blocks = dlsym(RTLD_DEFAULT, "interposer_early_blocks");
    free(calloc_pooled());
    for (int i = 0; i < 3; i++) {
        CHECK(!is_pooled(blocks[i]) && malloc_size(blocks[i]) >= 40);
        memset(blocks[i], i, 40);
    }
    free(blocks[0]);
    CHECK(is_filled(realloc(blocks[1], 400), 1, 40) && is_filled(reallocf(blocks[2], 400), 2, 40));
}

SCENARIOS(SCENARIO(blocks_pass_between_interposers), SCENARIO(blocks_from_before_our_initializer))
