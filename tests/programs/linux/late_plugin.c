// Opens a plug-in, itself built with PLUGIN, that frees through jemalloc's own name. Prints whether
// the pool served malloc.
#include "check.h"

#ifdef PLUGIN
void sdallocx(void *, size_t, int);

void allocate_and_free(void) {
    for (int i = 0; i < 100000; i++) sdallocx(malloc(100), 100, 0);
}
#else
int main(int count, char **arguments) {
    find_probes();
    void *plugin = dlopen(arguments[1], RTLD_NOW);
    CHECK(plugin && probe_owns);
    ((void (*)(void))dlsym(plugin, "allocate_and_free"))();
    puts(is_pooled(malloc(1)) ? "pooled" : "not pooled");
}
#endif
