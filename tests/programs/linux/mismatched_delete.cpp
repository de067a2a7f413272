// Passes a block from malloc to operator delete, which works if one allocator implements both.
#include "check.h"

static void *volatile block;

int main() {
    find_probes();
    block = malloc(100);
    CHECK(probe_owns && !is_pooled(block));
    operator delete(block);
}
