// Prints the results of edge-case requests, so that runs with and without the library can be compared.
// The last line says whether the pool serves.
#include "check.h"

static void print_result(const char *call, size_t first, size_t second, void *block) {
    printf("%s(%zu, %zu): %s\n", call, first, second, block ? "a block" : strerror(errno));
    free(block);
    errno = 0;
}

int main(void) {
    static const size_t sizes[] = {0, 1, 24, 64, 100, SIZE_MAX / 2 + 1, SIZE_MAX - 8, SIZE_MAX};
    static const size_t alignments[] = {0, 1, 2, 3, 4, 8, 24, 32, 64, 4096, SIZE_MAX};
    find_probes();
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        size_t size = sizes[i];
        errno = 0;
        print_result("malloc", 0, size, malloc(size));
        print_result("calloc", 0, size, calloc(0, size));
        print_result("calloc", 2, size, calloc(2, size));
        print_result("realloc", 0, size, realloc(NULL, size));
        print_result("realloc", 40, size, realloc(malloc(40), size));
#ifdef __APPLE__
        print_result("reallocf", 40, size, reallocf(malloc(40), size));
#else
        print_result("reallocarray", 2, size, reallocarray(malloc(40), 2, size));
#endif
        for (size_t j = 0; j < ARRAY_LENGTH(alignments); j++) {
            size_t alignment = alignments[j];
            print_result("aligned_alloc", alignment, size, aligned_alloc(alignment, size));
#ifndef __APPLE__
            print_result("memalign", alignment, size, memalign(alignment, size));
#endif
            void *block = &block;
            int status = posix_memalign(&block, alignment, size);
            printf("posix_memalign(%zu, %zu): %d, %d\n", alignment, size, status, block == &block);
            errno = 0;
        }
    }
    printf("pooled: %d\n", is_pooled(malloc(1)));
}
