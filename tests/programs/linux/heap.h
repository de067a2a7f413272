// A linked list of blocks with verified contents.
#pragma once
#include "check.h"

struct node {
    struct node *next;
    size_t size;
    char bytes[];
};

struct heap {
    struct node *first;
    size_t bytes, pooled_bytes;
};

// Adds blocks of mixed sizes until the heap holds `bytes`. Returns 0 if malloc fails.
static inline int grow_heap(struct heap *heap, size_t bytes) {
    while (heap->bytes < bytes) {
        size_t size = (size_t)32 << heap->bytes / 100000 % 7;
        struct node *node = malloc(size);
        if (!node) return 0;
        *node = (struct node){heap->first, size};
        memset(node->bytes, (int)((uintptr_t)node >> 5), size - sizeof *node);
        heap->first = node;
        heap->bytes += size;
        heap->pooled_bytes += is_pooled(node) ? size : 0;
    }
    return 1;
}

// Checks every block, and frees all but one in `survivor_interval`, or all if that is 0.
static inline void shrink_heap(struct heap *heap, size_t survivor_interval) {
    size_t index = 0;
    for (struct node **link = &heap->first, *node; (node = *link); index++) {
        CHECK(is_filled(node->bytes, (int)((uintptr_t)node >> 5), node->size - sizeof *node));
        if (survivor_interval && index % survivor_interval == 0) {
            link = &node->next;
            continue;
        }
        *link = node->next;
        heap->bytes -= node->size;
        heap->pooled_bytes -= is_pooled(node) ? node->size : 0;
        free(node);
    }
}

// Runs a heap through growth, release, reuse and a failed request. Returns the percentage of
// its first growth that the pool served.
static inline int exercise_heap(size_t bytes) {
    static volatile size_t impossible_size = SIZE_MAX / 2;
    struct heap heap = {0};
    CHECK(grow_heap(&heap, bytes));
    int pooled_percent = (int)(heap.pooled_bytes * 100 / heap.bytes);
    shrink_heap(&heap, 3000);
    release_now();
    CHECK(grow_heap(&heap, bytes));
    shrink_heap(&heap, 0);
    CHECK(!malloc(impossible_size));
    CHECK(grow_heap(&heap, bytes));
    shrink_heap(&heap, 0);
    return pooled_percent;
}
