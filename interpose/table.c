// The tuples that dyld applies at launch: our replacement, then the function that it replaces.
// This is C because stable Rust has no weak imports. Only addresses are taken, so the names are
// declared by their symbols and without their types.

struct tuple {
    void (*replacement)(void);
    void (*replacee)(void);
};

#define TUPLE(function, symbol, attributes)                                                  \
    extern void tinymemmgr_interposed_##function(void);                                      \
    extern void original_##symbol(void) __asm__("_" #symbol) attributes;                 \
    __attribute__((used, section("__DATA,__interpose"))) static const struct tuple       \
        tuple_##symbol = {tinymemmgr_interposed_##function, original_##symbol};

// In macOS 11 and later.
#define ALWAYS(function, symbol) TUPLE(function, symbol, )
// Newer: where the function is absent, dyld skips the tuple.
#define IF_PRESENT(function, symbol) TUPLE(function, symbol, __attribute__((weak_import)))

ALWAYS(malloc, malloc)
ALWAYS(calloc, calloc)
ALWAYS(realloc, realloc)
ALWAYS(reallocf, reallocf)
ALWAYS(free, free)
ALWAYS(valloc, valloc)
ALWAYS(aligned_alloc, aligned_alloc)
ALWAYS(posix_memalign, posix_memalign)
ALWAYS(malloc_size, malloc_size)
ALWAYS(malloc_good_size, malloc_good_size)

ALWAYS(zone_malloc, malloc_zone_malloc)
ALWAYS(zone_calloc, malloc_zone_calloc)
ALWAYS(zone_realloc, malloc_zone_realloc)
ALWAYS(zone_free, malloc_zone_free)
ALWAYS(zone_valloc, malloc_zone_valloc)
ALWAYS(zone_memalign, malloc_zone_memalign)
ALWAYS(zone_batch_free, malloc_zone_batch_free)
ALWAYS(zone_unregister, malloc_zone_unregister)

IF_PRESENT(malloc, malloc_type_malloc)
IF_PRESENT(calloc, malloc_type_calloc)
IF_PRESENT(realloc, malloc_type_realloc)
IF_PRESENT(free, malloc_type_free)
IF_PRESENT(valloc, malloc_type_valloc)
IF_PRESENT(aligned_alloc, malloc_type_aligned_alloc)
IF_PRESENT(posix_memalign, malloc_type_posix_memalign)

IF_PRESENT(zone_malloc, malloc_type_zone_malloc)
IF_PRESENT(zone_calloc, malloc_type_zone_calloc)
IF_PRESENT(zone_realloc, malloc_type_zone_realloc)
IF_PRESENT(zone_free, malloc_type_zone_free)
IF_PRESENT(zone_valloc, malloc_type_zone_valloc)
IF_PRESENT(zone_memalign, malloc_type_zone_memalign)

IF_PRESENT(zone_malloc_with_options, malloc_zone_malloc_with_options)
IF_PRESENT(zone_malloc_with_type_and_options, malloc_type_zone_malloc_with_options)
// Their private predecessors, from before macOS 26.
IF_PRESENT(zone_malloc_with_options, malloc_zone_malloc_with_options_np)
IF_PRESENT(zone_malloc_with_options, malloc_type_zone_malloc_with_options_np)
IF_PRESENT(zone_malloc_with_type_and_options, malloc_type_zone_malloc_with_options_internal)

__attribute__((visibility("hidden"))) void (*const tinymemmgr_originals_with_options[])(void) = {
    original_malloc_zone_malloc_with_options, original_malloc_zone_malloc_with_options_np};

ALWAYS(mprotect, mprotect)
ALWAYS(vm_protect, vm_protect)
ALWAYS(vm_protect, mach_vm_protect)

ALWAYS(execve, execve)
ALWAYS(posix_spawn, posix_spawn)
