// Frees a block through the `free` that a library's handle gives, and prints the file that holds that
// function. With EARLY, the first allocation comes before glibc's initializer.
#include "check.h"

#ifdef EARLY
static void allocate_early(void) { free(malloc(1)); }

__attribute__((used, section(".preinit_array"))) static void (*const preinit)(void) = allocate_early;
#endif

int main(int count, char **arguments) {
    find_probes();
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD), *block = malloc(100);
    CHECK(library && probe_owns);
    puts(is_pooled(block) ? "pooled" : "not pooled");
    void (*library_free)(void *) = dlsym(library, "free");
    Dl_info owner;
    CHECK(dladdr(library_free, &owner));
    library_free(block);
    puts(owner.dli_fname);
}
