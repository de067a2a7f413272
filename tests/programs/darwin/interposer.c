// Another inserted library, as an overlay or a profiler is: it counts the calls that reach it, and
// allocates in its initializer.
#include <stdlib.h>

_Atomic long interposer_calls;
void *interposer_early_blocks[3];

__attribute__((constructor)) static void allocate_early(void) {
    // Unlike `malloc`, which is bound to the original here, this goes through every interposer.
    for (int i = 0; i < 3; i++) interposer_early_blocks[i] = calloc(1, 40);
}

static void *counted_malloc(size_t size) {
    interposer_calls++;
    return malloc(size);
}

static void counted_free(void *block) {
    interposer_calls++;
    free(block);
}

__attribute__((used, section("__DATA,__interpose"))) static const void *const tuples[] = {
    counted_malloc, malloc, counted_free, free};
