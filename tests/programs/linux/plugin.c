// A plug-in that takes blocks from its host and from the C library.
#include "check.h"

void __libc_free(void *);
void *__libc_realloc(void *, size_t);

// Returns a block of its own for the host to free.
void *use_blocks(void *(*host_allocate)(size_t)) {
    free(strdup("from the C library"));
    free(host_allocate(100));
    __libc_free(host_allocate(100));
    void *(*resizers[])(void *, size_t) = {realloc, __libc_realloc};
    for (size_t i = 0; i < ARRAY_LENGTH(resizers); i++) {
        void *block = memset(host_allocate(100), 7, 100);
        CHECK(malloc_usable_size(block) >= 100 && malloc_usable_size(block) < 200);
        block = resizers[i](resizers[i](block, 1000), 100000);
        CHECK(is_filled(block, 7, 100));
        free(block);
    }
#if __GLIBC_PREREQ(2, 26)
    free(reallocarray(host_allocate(100), 10, 50));
#endif
    return malloc(100);
}
