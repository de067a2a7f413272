// Programs whose heaps are known. They are built with optimisation and without frame pointers.
#include "table.h"

#include <glob.h>
#include <signal.h>

#define NOINLINE __attribute__((noinline))
#define NO_TAIL_CALL() __asm__ volatile("" ::: "memory")

NOINLINE static void *wrapper(size_t size) { return memset(malloc_pooled(size), 1, size); }

static inline __attribute__((always_inline)) void *inlined_helper(size_t size) {
    void *block = wrapper(size);
    NO_TAIL_CALL();
    return block;
}

NOINLINE static void load_level(struct table level) {
    for (size_t i = 0; i < level.count; i++) level.blocks[i] = wrapper(16 + i % 61 * 8);
}

NOINLINE static void leak_one_kib(void) {
    for (int i = 0; i < 8; i++) inlined_helper(128);
}

static void *leak(void *unused) {
    double start = get_seconds();
    for (size_t leaked_count = 0;; usleep(10000))
        for (; (double)leaked_count < (get_seconds() - start) * (double)get_argument(2); leaked_count++) leak_one_kib();
    return unused;
}

// The arguments are the run's seconds, a level's milliseconds, and the KiB that leak each second.
// Each level has 50 MiB.
static void levels(void) {
    struct table level = create_table(50 * MIB / 256);
    start_thread(leak, NULL);
    for (double end = get_seconds() + (double)get_argument(0); get_seconds() < end; free_blocks(level)) {
        double unload_at = get_seconds() + (double)get_argument(1) / 1e3;
        load_level(level);
        while (get_seconds() < unload_at && get_seconds() < end) run_light_frame();
    }
}

// One stack makes every block, as in a script's interpreter. The arguments are the heap's MiB, the blocks
// that are replaced in each frame at first, the second at which a leak starts, and its KiB a second.
static void script(void) {
    struct table heap = create_table(get_argument(0) * MIB / 256);
    uint64_t random = 1;
    double start = get_seconds();
    for (size_t allocated_count = 0, leaked_count = 0; get_seconds() < start + 12; usleep(8000)) {
        size_t count = allocated_count ? get_argument(1) / (get_seconds() < start + 4 ? 1 : 100) + 400 : heap.count;
        for (size_t i = 0; i < count; i++, allocated_count++) {
            char **slot = &heap.blocks[allocated_count < heap.count ? allocated_count : next_random(&random) % heap.count];
            int is_leaked = i < 400 && (double)leaked_count < (get_seconds() - start - (double)get_argument(2)) * (double)get_argument(3) * 4;
            is_leaked ? (void)leaked_count++ : free(*slot);
            *slot = wrapper(256);
        }
    }
}

#define SITE(name, call)                                               \
    NOINLINE static void *name(void) {                                    \
        void *block = call;                                            \
        CHECK(block);                                                  \
        return block;                                                  \
    }

static void *grow_in_steps(void) {
    void *block = NULL;
    for (size_t size = 3600; size <= 4000; size += 100) block = realloc(block, size);
    return block;
}

SITE(tiny, malloc_pooled(16))
SITE(odd, malloc_pooled(100))
SITE(zeroed, calloc(10, 100))
SITE(aligned, aligned_alloc(64, 512))
SITE(medium, malloc_pooled(5000))
SITE(resized, grow_in_steps())
SITE(large, malloc(MIB))

// Each site keeps 32 MiB. They take turns in a fixed order, which a fixed interval would follow.
static void regular(void) {
    static const struct {
        void *(*allocate)(void);
        size_t size;
    } sites[] = {{tiny, 16}, {odd, 100}, {zeroed, 1000}, {aligned, 512}, {medium, 5000}, {resized, 4000}, {large, MIB}};
    size_t live_bytes[ARRAY_LENGTH(sites)] = {0};
    for (size_t target_bytes = 0; target_bytes < 32 * MIB; target_bytes += 16) {
        for (size_t i = 0; i < ARRAY_LENGTH(sites); i++)
            if (live_bytes[i] <= target_bytes) sites[i].allocate(), live_bytes[i] += sites[i].size;
        // At full speed the samples would soon be thinned out.
        if (target_bytes % (256 * KIB) == 0) usleep(10000);
    }
}

// A block of this size is always sampled.
NOINLINE static void allocate_large_block(void) { CHECK(malloc(80 * MIB) && is_pooled(malloc(1))); }

NOINLINE static void call_with_large_frame(void) {
    volatile char buffer[100000];
    buffer[0] = 1;
    allocate_large_block();
    buffer[1] = buffer[0];
}

NOINLINE static void call_with_variable_frame(size_t size) {
    volatile char buffer[size];
    buffer[0] = 1;
    call_with_large_frame();
    buffer[1] = buffer[0];
}

NOINLINE static unsigned recurse(unsigned depth, unsigned a, unsigned b) {
    if (depth == 0) return call_with_variable_frame(100 + (size_t)a % 64), b;
    unsigned result = recurse(depth - 1, a + b, b ^ depth);
    NO_TAIL_CALL();
    return result * a + b * depth;
}

static int compare(const void *a, const void *b) { return recurse((unsigned)get_argument(0), a == b, 0) > 1; }

// The argument is the depth of the recursion.
static void frames_of_each_kind(void) {
    int pair[2] = {0};
    qsort(pair, 2, sizeof(int), compare);
}

// Calls `callback` with the stack pointer at `top`, and with `frame` in the frame pointer. It has no
// unwind table, as generated code has none.
#ifdef __x86_64__
static const unsigned char SWITCH[] = {
    0x55, 0x53, 0x48, 0x89, 0xe3, // push rbp; push rbx; mov rbx, rsp
    0x48, 0x89, 0xf4,             // mov rsp, rsi
    0x48, 0x89, 0xd5,             // mov rbp, rdx
    0xff, 0xd7,                   // call rdi
    0x48, 0x89, 0xdc,             // mov rsp, rbx
    0x5b, 0x5d, 0xc3};            // pop rbx; pop rbp; ret
#else
static const uint32_t SWITCH[] = {
    0xa9be7bfd, 0xf9000bf3, 0x910003f3, // stp x29, x30, [sp, -32]!; str x19, [sp, 16]; mov x19, sp
    0x9100003f, 0xaa0203fd, 0xd63f0000, // mov sp, x1; mov x29, x2; blr x0
    0x9100027f, 0xf9400bf3, 0xa8c27bfd, // mov sp, x19; ldr x19, [sp, 16]; ldp x29, x30, [sp], 32
    0xd65f03c0};                        // ret
#endif
typedef void stack_switch(void (*callback)(void), char *top, void *frame);

static char *map_pages(void *address, size_t size) {
    char *pages = mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static stack_switch *generate_code(void *address, const void *instructions, size_t size) {
    size_t page = (size_t)getpagesize();
    char *code = memcpy(map_pages(address, page), instructions, size);
    CHECK(mprotect(code, page, PROT_READ | PROT_EXEC) == 0);
    __builtin___clear_cache(code, code + page);
    return (stack_switch *)code;
}

NOINLINE static void allocate_in_fiber(void) {
    pool_all_slab_sizes();
    for (int i = 0; i < 20; i++) free(malloc_pooled(200 * KIB));
}

// The stack has 16 KiB between guards, and the frame pointer leads anywhere.
static void run_fibers(stack_switch *run, void *stale_code) {
    size_t size = 16 * KIB;
    for (int i = 0; i < 100; i++) free(malloc_pooled(1));
    char *guard = map_pages(NULL, 4 * size), *end = guard + 2 * size;
    CHECK(mprotect(guard, size, PROT_NONE) == 0 && mprotect(end, size, PROT_NONE) == 0);
    CHECK(munmap(end + size, size) == 0);
    void **top = (void **)end - 8;
    void *frames[] = {NULL, (void *)-8, end, end - 8, end + size, (char *)top + 1, guard, top};
    for (size_t i = 0; i < ARRAY_LENGTH(frames); i++) {
        for (size_t j = 0; j < ARRAY_LENGTH(frames); j++) {
            // A frame record that returns into stale code, and one that is its own caller.
            top[0] = frames[j], top[1] = j % 2 ? stale_code : (void *)allocate_in_fiber;
            run(allocate_in_fiber, (char *)top, frames[i]);
        }
    }
}

static void fibers_and_generated_code(void) { run_fibers(generate_code(NULL, SWITCH, sizeof SWITCH), (void *)8); }

// Generated code occupies the plug-in's addresses once it is closed.
static void use_and_close(void *plugin) {
    CHECK(plugin);
    void *(*allocate)(size_t) = (void *(*)(size_t))dlsym(plugin, "plugin_entry");
    CHECK(allocate(80 * MIB) && dlclose(plugin) == 0);
    size_t page = (size_t)getpagesize();
    stack_switch *code = generate_code((void *)((uintptr_t)allocate / page * page), SWITCH, sizeof SWITCH);
    run_fibers(code, (char *)allocate + 8);
    CHECK(munmap((void *)code, page) == 0);
}

// The arguments are plug-ins.
static void load_and_unload_plugins(void) {
    for (char **path = scenario_arguments; *path; path++) use_and_close(dlopen(*path, RTLD_NOW));
}

static void unload_early_plugin(void) { use_and_close(*(void **)dlsym(RTLD_DEFAULT, "early_plugin")); }

static void *churn(void *unused) {
    for (;;) free(malloc_pooled(20000)), free(malloc_pooled(500));
    return unused;
}

NOINLINE static void allocate_in_child(void) {
    allocate_large_block();
    for (int i = 0; i < 100000; i++) malloc_pooled(100);
}

// The other threads drive the interval up to 64 MiB, and this is 30 times as much.
NOINLINE static void allocate_after_forks(void) {
    for (int i = 0; i < 2000000; i++) free(malloc_pooled(1000));
}

static void forks_among_threads(void) {
    for (int i = 0; i < 2; i++) start_thread(churn, NULL);
    for (int i = 0; i < 3; i++) usleep(5000), run_in_child(allocate_in_child);
    allocate_after_forks();
}

static void allocate_in_handler(int signal) {
    (void)signal;
    allocate_large_block();
    NO_TAIL_CALL();
}

static void crashes(void) {
    signal(SIGUSR1, allocate_in_handler);
    raise(SIGUSR1);
    raise(SIGKILL);
}

NOINLINE static void one_sampled_block(void) { CHECK(is_pooled(malloc(64 * KIB)) && probe_served() == 0); }

// Swift sets bit 60 of the frame pointer before it saves that in an async function's frame record.
#ifdef __x86_64__
static const unsigned char ASYNC_CALL[] = {
    0x48, 0x0f, 0xba, 0xed, 0x3c, // bts rbp, 60
    0x55, 0x48, 0x89, 0xe5,       // push rbp; mov rbp, rsp
    0xff, 0xd7, 0x5d,             // call rdi; pop rbp
    0x48, 0x0f, 0xba, 0xf5, 0x3c, // btr rbp, 60
    0xc3};                        // ret
#else
static const uint32_t ASYNC_CALL[] = {
    0xb24403bd, 0xa9bf7bfd, 0x910003fd, // orr x29, x29, 1 << 60; stp x29, x30, [sp, -16]!; mov x29, sp
    0xd63f0000, 0xa8c17bfd,             // blr x0; ldp x29, x30, [sp], 16
    0x9243fbbd, 0xd65f03c0};            // and x29, x29, ~(1 << 60); ret
#endif

// The array of variable size makes this frame's rule depend on the frame pointer.
NOINLINE static void swift_async_frame(void) {
    volatile char buffer[1 + (scenario_arguments[0] != NULL)];
    buffer[0] = 1;
    generate_code(NULL, ASYNC_CALL, sizeof ASYNC_CALL)(allocate_large_block, NULL, NULL);
    buffer[0] = buffer[0];
}

static void write_perf_map(void) {
    stack_switch *code = generate_code(NULL, ASYNC_CALL, sizeof ASYNC_CALL);
    char name[32];
    snprintf(name, sizeof name, "perf-%d.map", getpid());
    FILE *map = fopen(name, "w");
    CHECK(map && fprintf(map, "malformed\n%zx %zx Player:Update (int)\n", (size_t)code, sizeof ASYNC_CALL) > 0);
    CHECK(fclose(map) == 0);
    code(allocate_large_block, NULL, NULL);
}

NOINLINE static void call_driver(void) {
    void *(**table)(size_t) = dlsym(dlopen(scenario_arguments[0], RTLD_NOW), "driver_table");
    CHECK(table && table[0](0));
}

// The arguments are a plug-in, "unlink" or "truncate", and the record directory. It unlinks the
// file at once, or else truncates it once the command has had the chance to copy it.
static void remove_plugin(void) {
    char *path = scenario_arguments[0], pattern[4096];
    void *plugin = dlopen(path, RTLD_NOW);
    int is_unlinked = strcmp(scenario_arguments[1], "unlink") == 0 && unlink(path) == 0;
    CHECK(plugin && ((void *(*)(size_t))dlsym(plugin, "plugin_entry"))(80 * MIB) && dlclose(plugin) == 0);
    snprintf(pattern, sizeof pattern, "%s/module-*", scenario_arguments[2]);
    glob_t copies;
    for (int i = 0; i < 1000 && glob(pattern, 0, NULL, &copies) != 0; i++) usleep(10000);
    CHECK(is_unlinked || truncate(path, 0) == 0);
}

static void blocks_are_zeroed(void) {
    for (int i = 0; i < 20000; i++) {
        char *block = malloc_pooled(1000);
        CHECK(is_filled(block, 0, 1000));
        free(memset(block, 1, 1000));
    }
}

SCENARIOS(SCENARIO(levels), SCENARIO(script), SCENARIO(regular), SCENARIO(frames_of_each_kind),
          SCENARIO(fibers_and_generated_code), SCENARIO(load_and_unload_plugins),
          SCENARIO(forks_among_threads), SCENARIO(unload_early_plugin), SCENARIO(crashes),
          SCENARIO(blocks_are_zeroed), SCENARIO(one_sampled_block), SCENARIO(swift_async_frame),
          SCENARIO(write_perf_map), SCENARIO(call_driver), SCENARIO(remove_plugin))
