// Passes blocks through every function that other allocators in the process may define, and prints
// whether the pool served malloc.
#include "load.h"

void *__libc_malloc(size_t), __libc_free(void *);
__attribute__((weak)) void dallocx(void *, int);

static void *call_malloc_api(void *unused) {
    run_burst_of_each_size();
    void *block = memset(calloc(10, 10), 5, 100);
    for (size_t size = 100; size < 1000000; size *= 3) {
        CHECK((block = realloc(block, size)) && is_filled(block, 5, 100));
        CHECK(malloc_usable_size(block) >= size);
    }
    free(block);
    free(memalign(64, 100));
    free(reallocarray(strdup("from the C library"), 100, 100));
    __libc_free(__libc_malloc(100));
    if (dallocx) dallocx(malloc(100), 0);
    return unused;
}

int main(void) {
    find_probes();
    join_thread(start_thread(call_malloc_api, NULL));
    call_malloc_api(NULL);
    puts(is_pooled(malloc(1)) ? "pooled" : "not pooled");
}
