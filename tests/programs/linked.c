// A game that links the library and carries its own settings. Prints the largest size that is pooled.
#include "check.h"

#ifdef __APPLE__
__attribute__((used, section("__TEXT,__tinymemmgr")))
#endif
const char tinymemmgr_settings[] = "# Tuned for this game\r\n"
                                   "TINYMEMMGR_MAX_SIZE=256\r\n"
                                   "\n"
#ifdef INVALID_SETTING
                                   "TINYMEMMGR_OFF = 1\n"
#endif
    ;

int tinymemmgr_injected_owns(const void *);

int main(void) {
    size_t size = 0;
    while (tinymemmgr_injected_owns(malloc(size + 1))) size++;
    printf("%zu\n", size);
}
