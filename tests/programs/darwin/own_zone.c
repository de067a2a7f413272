// An allocator that makes itself the default zone as it loads, in the way that jemalloc does.
#include <mach/mach.h>

#include "check.h"

static malloc_zone_t zone, *inner;

static size_t own_size(malloc_zone_t *unused, const void *block) { return inner->size(inner, block); }

static void *own_malloc(malloc_zone_t *unused, size_t size) { return inner->malloc(inner, size); }

static void *own_calloc(malloc_zone_t *unused, size_t count, size_t size) {
    return inner->calloc(inner, count, size);
}

static void *own_realloc(malloc_zone_t *unused, void *block, size_t size) {
    return inner->realloc(inner, block, size);
}

static void own_free(malloc_zone_t *unused, void *block) { inner->free(inner, block); }

static malloc_zone_t *get_first_zone(void) {
    vm_address_t *zones;
    unsigned count;
    CHECK(malloc_get_all_zones(mach_task_self(), NULL, &zones, &count) == KERN_SUCCESS);
    return (malloc_zone_t *)zones[0];
}

__attribute__((constructor)) static void become_default_zone(void) {
    inner = malloc_create_zone(0, 0);
    zone = (malloc_zone_t){.size = own_size, .malloc = own_malloc, .calloc = own_calloc,
                           .realloc = own_realloc, .free = own_free, .zone_name = "own",
                           .introspect = inner->introspect, .version = 4};
    malloc_zone_t *system = get_first_zone();
    malloc_zone_register(&zone);
    malloc_zone_unregister(system);
    malloc_zone_register(system);
    CHECK(get_first_zone() == &zone);
    // From here on any new block may be passed to this zone.
    CHECK(own_size(&zone, malloc(100)) >= 100);
}
