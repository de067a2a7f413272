// Pool blocks passed to libmalloc's zones, and libmalloc's blocks passed to this library.
#include <dispatch/dispatch.h>
#include <mach/mach.h>

#include "check.h"

static void *fill_block(void *block, size_t size) {
    CHECK(block);
    return memset(block, 0x5a, size);
}

static malloc_zone_t *get_pool_zone(void) {
    void *block = malloc_pooled(1);
    malloc_zone_t *zone = malloc_zone_from_ptr(block);
    free(block);
    CHECK(zone && strcmp(malloc_get_zone_name(zone), "tinymemmgr") == 0);
    return zone;
}

static unsigned count_pool_blocks(void) {
    malloc_statistics_t statistics;
    malloc_zone_statistics(get_pool_zone(), &statistics);
    return statistics.blocks_in_use;
}

static void use_foreign_blocks(void *(*foreign)(void)) {
    free(malloc_pooled(1));
    void *(*resizers[])(void *, size_t) = {realloc, reallocf};
    for (size_t i = 0; i < ARRAY_LENGTH(resizers); i++) {
        void *block = fill_block(foreign(), 40);
        CHECK(!is_pooled(block) && malloc_size(block) >= 40);
        block = resizers[i](block, 400);
        CHECK(is_filled(block, 0x5a, 40) && malloc_size(block) >= 400);
        free(block);
    }
    free(foreign());
}

static malloc_zone_t *custom_zone;

static void *allocate_from_custom_zone(void) { return malloc_zone_malloc(custom_zone, 40); }

static void blocks_of_a_custom_zone(void) {
    custom_zone = malloc_create_zone(0, 0);
    use_foreign_blocks(allocate_from_custom_zone);
    void *blocks[] = {
        malloc_zone_calloc(custom_zone, 2, 20),
        malloc_zone_memalign(custom_zone, 64, 64),
        malloc_zone_realloc(custom_zone, NULL, 40),
        malloc_zone_realloc(custom_zone, allocate_from_custom_zone(), 80),
        realloc(allocate_from_custom_zone(), 80),
    };
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) CHECK(malloc_zone_from_ptr(blocks[i]) == custom_zone);
    malloc_destroy_zone(custom_zone);
}

static void *allocate_from_default_zone(void) {
    return malloc_default_zone()->malloc(malloc_default_zone(), 40);
}

static void blocks_of_the_default_zone(void) { use_foreign_blocks(allocate_from_default_zone); }

static void requests_that_name_the_default_zone(void) {
    malloc_zone_t *zone = malloc_default_zone();
    CHECK(is_pooled(malloc_zone_malloc(zone, 40)) && is_pooled(malloc_zone_realloc(zone, NULL, 40)));
    free(fill_block(malloc_pooled(2000), 2000));
    void *zeroed = malloc_zone_calloc(zone, 2, 1000), *aligned = malloc_zone_memalign(zone, 64, 40);
    CHECK(is_pooled(zeroed) && is_filled(zeroed, 0, 2000));
    CHECK(is_pooled(aligned) && (uintptr_t)aligned % 64 == 0);
    void *page = malloc_zone_valloc(zone, 40), *large = malloc_zone_malloc(zone, 1 << 20);
    CHECK(is_pooled(page) && (uintptr_t)page % getpagesize() == 0 && !is_pooled(large));
    malloc_zone_free(zone, page);
    malloc_zone_free(zone, large);
}

static void our_blocks_with_any_zone_named(void) {
    malloc_zone_t *zones[] = {malloc_default_zone(), malloc_create_zone(0, 0), get_pool_zone()};
    unsigned live_count = count_pool_blocks();
    for (size_t i = 0; i < ARRAY_LENGTH(zones); i++) {
        void *block = malloc_zone_realloc(zones[i], fill_block(malloc_pooled(40), 40), 400);
        CHECK(is_pooled(block) && is_filled(block, 0x5a, 40));
        malloc_zone_free(zones[i], block);
        block = malloc_zone_realloc(zones[i], fill_block(malloc_pooled(400), 400), 1 << 20);
        CHECK(!is_pooled(block) && is_filled(block, 0x5a, 400));
        free(block);

        block = malloc_pooled(700);
        void *mixed[] = {zones[i]->malloc(zones[i], 40), block, zones[i]->malloc(zones[i], 40)};
        malloc_zone_batch_free(zones[i], mixed, ARRAY_LENGTH(mixed));
        CHECK(count_pool_blocks() == live_count);
    }
}

// SQLite takes each buffer's capacity from the default zone's `size`.
static void the_default_zones_callbacks(void) {
    malloc_zone_t *zone = malloc_default_zone();
    unsigned live_count = count_pool_blocks();
    void *block = fill_block(malloc_zone_malloc(zone, 40), 40);
    CHECK(is_pooled(block) && zone->size(zone, block) == malloc_size(block));
    block = zone->realloc(zone, block, 400);
    CHECK(is_pooled(block) && is_filled(block, 0x5a, 40));
    zone->free(zone, block);
    zone->free_definite_size(zone, malloc_pooled(48), 48);
    CHECK(count_pool_blocks() == live_count);

    block = zone->realloc(zone, fill_block(allocate_from_default_zone(), 40), 4000);
    CHECK(!is_pooled(block) && is_filled(block, 0x5a, 40) && zone->size(zone, block) >= 4000);
    zone->free(zone, block);
}

static void the_default_zone_claims_and_batch_frees_our_blocks(void) {
    malloc_zone_t *zone = malloc_default_zone();
    unsigned live_count = count_pool_blocks();
    void *blocks[] = {malloc_pooled(40), allocate_from_default_zone(), NULL, malloc_pooled(4000)};
    CHECK(zone->claimed_address(zone, blocks[0]) && zone->claimed_address(zone, blocks[1]));
    CHECK(zone->claimed_address(zone, (char *)blocks[3] + 100));
    CHECK(!zone->claimed_address(zone, &live_count));
    zone->batch_free(zone, blocks, ARRAY_LENGTH(blocks));
    CHECK(count_pool_blocks() == live_count);
}

static void our_zones_allocation_callbacks(void) {
    malloc_zone_t *zone = get_pool_zone();
    unsigned live_count = count_pool_blocks();
    static const size_t sizes[] = {40, 1 << 20};
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        size_t size = sizes[i];
        int is_small = i == 0;
        void *block = fill_block(zone->malloc(zone, size), size);
        CHECK(is_pooled(block) == is_small && (zone->size(zone, block) >= size) == is_small);
        CHECK(!!zone->claimed_address(zone, (char *)block + 1) == is_small);
        block = zone->realloc(zone, block, size * 3);
        CHECK(is_filled(block, 0x5a, size));
        zone->free_definite_size(zone, block, malloc_size(block));
        block = zone->calloc(zone, 3, size);
        CHECK(is_filled(block, 0, size * 3));
        zone->free(zone, block);
        CHECK((block = zone->memalign(zone, 64, size)) && (uintptr_t)block % 64 == 0);
        zone->free(zone, block);
        CHECK((block = zone->valloc(zone, size)) && (uintptr_t)block % getpagesize() == 0);
        zone->free(zone, block);
        CHECK(zone->introspect->good_size(zone, size) >= size);
    }
    void *batch[5];
    CHECK(zone->batch_malloc(zone, 40, batch, ARRAY_LENGTH(batch)) == ARRAY_LENGTH(batch));
    for (size_t i = 0; i < ARRAY_LENGTH(batch); i++) CHECK(is_pooled(batch[i]));
    zone->batch_free(zone, batch, ARRAY_LENGTH(batch));
    CHECK(count_pool_blocks() == live_count);
}

static void our_zones_other_callbacks(void) {
    malloc_zone_t *zone = get_pool_zone();
    malloc_introspection_t *introspect = zone->introspect;
    CHECK(introspect->enumerator(mach_task_self(), NULL, 0, (vm_address_t)zone, NULL, NULL) != 0);
    CHECK(malloc_zone_check(zone) && !introspect->zone_locked(zone));
    malloc_zone_print(zone, 1);
    malloc_zone_log(zone, NULL);
    introspect->force_lock(zone);
    introspect->force_unlock(zone);
    introspect->force_lock(zone);
    introspect->reinit_lock(zone);
    zone->destroy(zone);
    for (int i = 0; i < 10000; i++) malloc_pooled(500);
}

static void statistics_and_pressure_relief(void) {
    static void *blocks[8 << 10];
    malloc_zone_t *zone = get_pool_zone();
    malloc_statistics_t before, full, all, after;
    malloc_zone_statistics(zone, &before);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = fill_block(malloc_pooled(1024), 1024);
    memset(&full, 0xff, sizeof full);
    malloc_zone_statistics(zone, &full);
    malloc_zone_statistics(NULL, &all);
    CHECK(full.blocks_in_use - before.blocks_in_use == ARRAY_LENGTH(blocks));
    CHECK(full.size_in_use - before.size_in_use == 8 << 20 && all.size_in_use > full.size_in_use);
    CHECK(full.size_in_use <= full.size_allocated && full.size_allocated <= full.max_size_in_use);
    CHECK(full.max_size_in_use < 16 << 20);

    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    malloc_zone_pressure_relief(NULL, 0);
    malloc_zone_statistics(zone, &after);
    CHECK(after.size_in_use == before.size_in_use && after.size_allocated < 1 << 20);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) CHECK(is_filled(calloc(1, 1024), 0, 1024));
}

static void the_size_of_any_address(void) {
    char *block = malloc_pooled(24), on_the_stack;
    CHECK(malloc_size(block) >= 24 && malloc_size(block) == malloc_good_size(24));
    const void *others[] = {NULL,      &on_the_stack, "literal",         (void *)0x8000000000000127,
                            block + 1, block + 16,    block + (1 << 30), (void *)UINTPTR_MAX};
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++)
        CHECK(malloc_size(others[i]) == 0 && !malloc_zone_from_ptr(others[i]));
}

static void blocks_of_size_zero(void) {
    void *first = malloc_pooled(0), *second = realloc(malloc_pooled(100), 0), *third = reallocf(malloc_pooled(100), 0);
    CHECK(is_pooled(second) && is_pooled(third) && first != second && second != third);
}

static void *start_with_lazy_state(void *unused) {
    static _Thread_local char storage[100];
    arc4random_buf(storage, sizeof storage);
    free(malloc_pooled(40));
    return unused;
}

static void threads_whose_first_calls_allocate(void) {
    for (int i = 0; i < 100; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, start_with_lazy_state, NULL) == 0);
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

static void dispatch_queues(void) {
    dispatch_queue_t workers = dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0);
    dispatch_queue_t collector = dispatch_queue_create("collector", DISPATCH_QUEUE_SERIAL);
    dispatch_group_t group = dispatch_group_create();
    CHECK(is_pooled(collector) && is_pooled(group));
    __block int intact_count = 0;
    for (int job = 0; job < 500; job++) {
        dispatch_group_async(group, workers, ^{
          void *block = memset(malloc_pooled(job + 1), job, job + 1);
          dispatch_group_async(group, collector, ^{
            intact_count += is_filled(block, job, job + 1);
            free(block);
          });
        });
    }
    dispatch_group_wait(group, DISPATCH_TIME_FOREVER);
    CHECK(intact_count == 500);
}

SCENARIOS(SCENARIO(blocks_of_a_custom_zone), SCENARIO(blocks_of_the_default_zone),
          SCENARIO(requests_that_name_the_default_zone), SCENARIO(our_blocks_with_any_zone_named),
          SCENARIO(the_default_zones_callbacks), SCENARIO(our_zones_allocation_callbacks),
          SCENARIO(the_default_zone_claims_and_batch_frees_our_blocks),
          SCENARIO(our_zones_other_callbacks), SCENARIO(statistics_and_pressure_relief),
          SCENARIO(the_size_of_any_address), SCENARIO(blocks_of_size_zero),
          SCENARIO(threads_whose_first_calls_allocate), SCENARIO(dispatch_queues))
