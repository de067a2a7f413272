// A library whose fork handlers are registered before the allocator's, where the loader allows that.
#include "check.h"

void (*early_prepare)(void), (*early_after)(void);

static void on_prepare(void) {
    if (early_prepare) early_prepare();
}

static void on_parent_or_child(void) {
    if (early_after) early_after();
}

__attribute__((constructor)) static void register_handlers(void) {
    CHECK(pthread_atfork(on_prepare, on_parent_or_child, on_parent_or_child) == 0);
}
