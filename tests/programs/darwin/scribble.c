// Runs with MallocScribble, under which libmalloc fills each new block with 0xaa.
#include "check.h"

int main(void) {
    find_probes();
    CHECK(probe_owns && is_filled(malloc(2000), 0xaa, 2000));
}
