// An allocator with only the four functions that glibc requires of a replacement. The page before
// each block is inaccessible, so glibc crashes if it reads a chunk header there.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// The block's size is stored two pages before it.
static size_t *get_header(void *block) { return (size_t *)((char *)block - 2 * getpagesize()); }

static void *allocate_block(size_t size) {
    size_t page_size = (size_t)getpagesize();
    char *start = mmap(NULL, 2 * page_size + size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page_size, page_size, PROT_NONE) != 0) return NULL;
    *(size_t *)start = size;
    return start + 2 * page_size;
}

static void free_block(void *block) {
    if (block) munmap(get_header(block), 2 * (size_t)getpagesize() + *get_header(block) + 1);
}

void *malloc(size_t size) { return allocate_block(size); }
void *calloc(size_t count, size_t size) { return allocate_block(count * size); }
void free(void *block) { free_block(block); }

void *realloc(void *block, size_t size) {
    void *new_block = allocate_block(size);
    if (!block || !new_block) return new_block;
    memcpy(new_block, block, *get_header(block) < size ? *get_header(block) : size);
    free_block(block);
    return new_block;
}
