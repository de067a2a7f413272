// A profiler's wrapper, which counts calls and passes them on: to the next definition, or with
// TO_LIBC directly to glibc's `__libc_*` functions.
#include "check.h"

#ifdef TO_LIBC
void *__libc_malloc(size_t), *__libc_realloc(void *, size_t), __libc_free(void *);
#define NEXT(name) __libc_##name
#else
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#endif

static _Atomic long call_count;

void *malloc(size_t size) {
    static void *(*next)(size_t);
    call_count++;
    if (!next) next = NEXT(malloc);
    return next(size);
}

void *realloc(void *block, size_t size) {
    static void *(*next)(void *, size_t);
    if (!next) next = NEXT(realloc);
    return next(block, size);
}

void free(void *block) {
    static void (*next)(void *);
    if (!next) next = NEXT(free);
    next(block);
}

__attribute__((destructor)) static void check_call_count(void) { CHECK(call_count > 0); }
