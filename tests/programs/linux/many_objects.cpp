// Allocates 20,000 objects, and then one in a plug-in that has its own operators. Built with
// PLUGIN, this is that plug-in.
#include <new>

#include "check.h"

#ifdef PLUGIN
static int new_count;

void *operator new(size_t size) { return new_count++, malloc(size); }

extern "C" int count_own_new() {
    void *(*volatile allocate)(size_t) = operator new;
    return free(allocate(8)), new_count;
}
#else
int main(int count, char **arguments) {
    CHECK(count == 2);
    find_probes();
    for (int i = 0; i < 20000; i++) {
        char *volatile object = new char[24];
        CHECK(is_pooled(object));
        delete[] object;
    }
    Dl_info owner;
    void *(*volatile address)(size_t) = operator new;
    CHECK(dladdr(reinterpret_cast<void *>(address), &owner) && strstr(owner.dli_fname, "libstdc++"));
    void *plugin = dlopen(arguments[1], RTLD_NOW | RTLD_DEEPBIND);
    CHECK(plugin && reinterpret_cast<int (*)()>(dlsym(plugin, "count_own_new"))() == 1);
}
#endif
