// A library whose initializer, which runs before the allocator's, opens a plug-in.
#include "check.h"

__attribute__((constructor)) static void open_plugin(void) {
    CHECK(dlopen(getenv("PLUGIN"), RTLD_NOW | RTLD_DEEPBIND));
}
