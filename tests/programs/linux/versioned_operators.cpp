// With LIBRARY, this is a library whose operators put a header on each block. A version script binds
// its own calls to them, though it loads after the C++ runtime.
#include "check.h"

#ifdef LIBRARY
__attribute__((noinline)) void *operator new(size_t size) { return (char *)malloc(size + 16) + 16; }
__attribute__((noinline)) void operator delete(void *block) noexcept { free((char *)block - 16); }

extern "C" void *create_object() { return operator new(24); }
extern "C" void destroy_object(void *block) { operator delete(block); }
#else
extern "C" void *create_object(), destroy_object(void *);

int main() {
    find_probes();
    operator delete(operator new(1));
    for (int i = 0; i < 1000; i++) {
        char *block = (char *)create_object();
        CHECK(is_pooled(block - 16) && (uintptr_t)block % 16 == 0);
        destroy_object(block);
    }
}
#endif
