// Which sizes the pool serves. Each scenario takes sizes as its arguments.
#include "table.h"

// Allocates and frees a block of each size in turn, and prints 1 for each that was pooled.
static void print_routing(void) {
    free(malloc_pooled(1));
    for (int i = 0; scenario_arguments[i]; i++) {
        char *block = malloc(get_argument(i));
        CHECK(block && usable_size(block) >= get_argument(i));
        block[0] = block[get_argument(i) - 1] = 1;
        printf("%d", is_pooled(block));
        free(block);
    }
}

static void print_routing_with_a_threshold_of_1_mib(void) {
    CHECK(mallopt(M_MMAP_THRESHOLD, 1 << 20) == 1);
    print_routing();
}

SCENARIOS(SCENARIO(print_routing), SCENARIO(print_routing_with_a_threshold_of_1_mib))
