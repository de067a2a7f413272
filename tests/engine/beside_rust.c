// Links with other.rs.
#include "check.h"

#include <tinymemmgr.h>

int other_rust_works(void);

int main(void) {
    CHECK(tinymemmgr_owns(tinymemmgr_alloc(12, 4)) && other_rust_works());
    return 0;
}
