// A shared library with its own copy of the pool.
#include <tinymemmgr.h>

// glibc keeps a few hundred bytes in reserve for the thread-locals of plug-ins.
_Thread_local char scratch[SCRATCH];

int plugin_uses_the_pool(void) {
    int is_pooled = 1;
    // Enough calls for the thread to get a cache, and so to take the fast paths.
    for (int i = 0; i < 1000; i++) {
        void *block = tinymemmgr_alloc(40, 8);
        is_pooled &= tinymemmgr_owns(block) && scratch[i % SCRATCH]++ == (char)(i / SCRATCH);
        tinymemmgr_free(block);
    }
    return is_pooled;
}
