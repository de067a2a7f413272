// A C program that opens two C++ libraries, and uses the second, which has its own operator new.
#include "check.h"

int main(int count, char **arguments) {
    CHECK(count == 3);
    find_probes();
    CHECK(dlopen(arguments[1], RTLD_LAZY | RTLD_LOCAL));
    void *plugin = dlopen(arguments[2], RTLD_LAZY | RTLD_LOCAL);
    CHECK(plugin);
    void *(*new_and_delete)(void) = (void *(*)(void))dlsym(plugin, "new_and_delete");
    CHECK(is_pooled(new_and_delete()));
}
