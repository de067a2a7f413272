// Rounds of a few blocks, all of which a warm cache can serve.
#include "check.h"

static void *blocks[8];

static void run_round(void) {
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc(16 + 8 * i);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
}

// Callgrind counts within this function alone.
__attribute__((noinline)) void run_measured_calls(long call_count) {
    for (long i = 0; i < call_count; i += ARRAY_LENGTH(blocks)) run_round();
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    find_probes();
    for (int i = 0; i < 100; i++) run_round();
    uint64_t served = probe_served ? probe_served() : 0;
    run_measured_calls(atol(arguments[1]));
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) CHECK(is_pooled(blocks[i]));
    CHECK(probe_served() - served < 1000);
    return 0;
}
