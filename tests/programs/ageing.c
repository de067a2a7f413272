// The release of freed memory by age. The model tests have the exact times.
#include "table.h"

// Many programs have this bug, and run well on every other allocator.
static void a_block_can_be_read_just_after_its_free(void) {
    struct table table = allocate_table(30000 * 56, 56);
    for (size_t i = 0; i < table.count; i++) *(void **)(table.blocks[i] + 40) = &table;
    free_blocks(table);
    for (size_t i = 0; i < table.count; i++) CHECK(*(void **)(table.blocks[i] + 40) == &table);
}

// Unloads 64 MiB, and checks after each frame that no block has been discarded. Returns the age in
// seconds of the last check that ended before 0.9 s, after which a discard is allowed.
static double check_contents_after_unload(void) {
    struct table table = allocate_table(64 * MIB, 200);
    double start = get_seconds(), verified_age = 0;
    free_blocks(table);
    while (verified_age < 0.7) {
        run_light_frame();
        free(memset(malloc(MIB), 1, MIB));
        size_t zeroed_count = 0;
        for (size_t i = 0; i < table.count; i += 16) zeroed_count += table.blocks[i][0] == 0;
        double age = get_seconds() - start;
        if (age >= 0.9) break;
        // The light frames may have reused one slab, of 200 blocks at most.
        CHECK(zeroed_count <= 200 / 16);
        verified_age = age;
    }
    return verified_age;
}

static void a_level_keeps_its_contents_for_a_second(void) {
    for (int i = 0; i < 100; i++) free(malloc_pooled(32));
    for (int attempt = 0; check_contents_after_unload() < 0.7; attempt++) {
        if (attempt == 3) skip_test("this machine is too slow to read the blocks 0.7 to 0.9 s after their free");
        release_now();
    }
}

static void check_release_during(void (*run_frame)(void)) {
    destroy_table(allocate_table(32 * MIB, 200));
    for (int frame = 0; probe_resident() > 2 * MIB; frame++) {
        CHECK(frame < 300);
        run_frame();
    }
}

static void a_running_program_shrinks(void) { check_release_during(run_light_frame); }

static void use_a_large_block(void) {
    free(malloc(MIB));
    usleep(10000);
}

static void a_program_that_only_uses_large_blocks_shrinks(void) { check_release_during(use_a_large_block); }

static void use_a_forwarded_block(void) {
    free(malloc(40 * MIB));
    usleep(10000);
}

static void a_program_that_only_uses_forwarded_blocks_shrinks(void) { check_release_during(use_a_forwarded_block); }

static void calloc_is_zero_on_every_kind_of_page(void) {
    static const size_t sizes[] = {48, 1000, 5000, 40000, 250000};
    pool_all_slab_sizes();
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        // Every other time, the freed pages are released before they are reused.
        destroy_table(allocate_table(56 * MIB, sizes[i]));
        if (i % 2) release_now();
        struct table table = create_table(60 * MIB / sizes[i]);
        for (size_t n = 0; n < table.count; n++) {
            table.blocks[n] = calloc(1, sizes[i]);
            CHECK(is_pooled(table.blocks[n]) && is_filled(table.blocks[n], 0, sizes[i]));
        }
        destroy_table(table);
    }
}

SCENARIOS(SCENARIO(a_block_can_be_read_just_after_its_free),
          SCENARIO(a_level_keeps_its_contents_for_a_second), SCENARIO(a_running_program_shrinks),
          SCENARIO(a_program_that_only_uses_large_blocks_shrinks),
          SCENARIO(a_program_that_only_uses_forwarded_blocks_shrinks),
          SCENARIO(calloc_is_zero_on_every_kind_of_page))
