// A stub of a glibc whose `free` is a GNU indirect function.
#include <stddef.h>

void __libc_free(void *);

const char *gnu_get_libc_version(void) { return "2.99"; }

static void real_free(void *block) { __libc_free(block); }

static void (*resolve_free(void))(void *) { return real_free; }

void free(void *) __attribute__((ifunc("resolve_free")));
