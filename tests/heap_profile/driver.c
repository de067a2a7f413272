// Allocates under nine frames that have no names once the library is stripped.
#include <stdlib.h>

__attribute__((noinline)) static void *recurse(int depth) {
    void *block = depth ? recurse(depth - 1) : malloc(80 << 20);
    __asm__ volatile("" ::: "memory");
    return block;
}

static void *draw(size_t unused) {
    for (int i = 0; i < 20000; i++) free(malloc(1000));
    return (char *)recurse(8) + unused;
}

void *(*const driver_table[])(size_t) = {draw};
