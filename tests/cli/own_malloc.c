// An allocator that never frees, to build into a program or to insert as a rival.
#include <stddef.h>
#include <string.h>

static _Alignas(16) char arena[256 << 20];
static size_t used;

void *malloc(size_t size) {
    char *block = arena + used;
    used += (size + 15) / 16 * 16;
    return used <= sizeof arena ? block : NULL;
}

void free(void *block) { (void)block; }

void *calloc(size_t count, size_t size) { return malloc(count * size); }

void *realloc(void *old, size_t size) {
    void *block = malloc(size);
    return old && block ? memmove(block, old, size) : block;
}
