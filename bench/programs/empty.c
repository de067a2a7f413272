// Measures an allocator's start-up cost: allocates one block and exits.

#include <stdlib.h>

int main(void) {
    void *volatile block = malloc(16);
    free(block);
    return 0;
}
