// Prints the default zone, the first zone and the owner of a block of the default zone's own, and
// then whether the pool serves.
#include <mach/mach.h>

#include "check.h"

int main(void) {
    find_probes();
    vm_address_t *zones;
    unsigned count;
    CHECK(malloc_get_all_zones(mach_task_self(), NULL, &zones, &count) == KERN_SUCCESS);
    malloc_zone_t *zone = malloc_default_zone();
    puts(malloc_get_zone_name(zone));
    puts(malloc_get_zone_name((malloc_zone_t *)zones[0]));
    printf("nano: %d\n", (uintptr_t)zone->malloc(zone, 16) >> 44 == 6);
    printf("pooled: %d\n", is_pooled(malloc(1)));
}
