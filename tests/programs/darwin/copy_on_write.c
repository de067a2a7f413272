// Passes every block through vm_copy in both directions, as Swift's Data does, and then frees most.
#include "memory_probe.h"

enum { BLOCK_SIZE = 128 << 10, BLOCK_COUNT = 512, SURVIVOR_INTERVAL = 64 };

int main(void) {
    find_probes();
    static void *blocks[BLOCK_COUNT];
    vm_address_t buffer = 0;
    CHECK(vm_allocate(mach_task_self(), &buffer, BLOCK_SIZE, VM_FLAGS_ANYWHERE) == KERN_SUCCESS);
    for (int i = 0; i < BLOCK_COUNT; i++) {
        blocks[i] = memset(malloc_pooled(BLOCK_SIZE), 1, BLOCK_SIZE);
        CHECK(vm_copy(mach_task_self(), (uintptr_t)blocks[i], BLOCK_SIZE, buffer) == KERN_SUCCESS);
        CHECK(vm_copy(mach_task_self(), buffer, BLOCK_SIZE, (uintptr_t)blocks[i]) == KERN_SUCCESS);
        CHECK(is_filled(blocks[i], 1, BLOCK_SIZE));
        memset(blocks[i], 2, BLOCK_SIZE);
    }
    size_t full_bytes = get_resident_bytes();
    for (int i = 0; i < BLOCK_COUNT; i++)
        if (i % SURVIVOR_INTERVAL != 0) free(blocks[i]);
    release_now();
    // Of 64 MiB, each of the 8 survivors keeps at most its 1 MiB segment.
    CHECK(get_resident_bytes() + (48 << 20) < full_bytes);
    for (int i = 0; i < BLOCK_COUNT; i += SURVIVOR_INTERVAL) CHECK(is_filled(blocks[i], 2, BLOCK_SIZE));
}
