// glibc's tuning and reporting functions.
#include "memory_probe.h"
#include "table.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

// Calls mallopt with each pair of arguments, from `first_index` on.
static void apply_options(int first_index) {
    disable_huge_pages();
    for (int i = first_index; scenario_arguments[i]; i += 2)
        CHECK(mallopt((int)get_argument(i), (int)get_argument(i + 1)) == 1);
}

// Arguments: the buffer's size, and then mallopt's. A small block follows the first buffer, which
// keeps glibc from trimming it. Counts frames 5 to 19.
static void scratch_buffer_in_each_frame(void) {
    apply_options(1);
    size_t initial_count = 0;
    for (int frame = 0; frame < 20; frame++) {
        if (frame == 5) initial_count = get_fault_count();
        char *buffer = memset(malloc(get_argument(0)), 1, get_argument(0));
        if (frame == 0) malloc_checked(20000);
        free(buffer);
    }
    print_metric("fault_count", get_fault_count() - initial_count);
}

// The arguments are mallopt's. Counts the second wave of 24 MiB, which follows 2 s of light frames.
static void two_waves(void) {
    apply_options(0);
    struct table table = allocate_table(24 * MIB, 200);
    free_blocks(table);
    run_light_frames(2000);
    size_t initial_count = get_fault_count();
    allocate_blocks(table, 200);
    print_metric("fault_count", get_fault_count() - initial_count);
}

// The arguments are mallopt's.
static void unload_and_trim(void) {
    apply_options(0);
    destroy_table(allocate_table(80 * MIB, 200));
    print_metric("unreclaimable_bytes", get_unreclaimable_bytes());
    release_now();
    print_metric("trimmed_bytes", get_resident_bytes());
}

static void print_mallopt_results(void) {
    static const int options[][2] = {
        {M_MMAP_THRESHOLD, 1 << 20}, {M_MMAP_THRESHOLD, 1 << 30}, {M_MXFAST, 64}, {M_MXFAST, 1000},
        {M_TRIM_THRESHOLD, -1},      {M_ARENA_MAX, 1},            {M_MMAP_MAX, 0}, {12345, 1},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(options); i++) printf("%d\n", mallopt(options[i][0], options[i][1]));
    free(malloc_checked(1));
}

// Calls the function that `name` gives, and writes its report to stdout.
static void print_report(const char *name) {
    if (strcmp(name, "mallinfo") == 0) {
        struct mallinfo info = mallinfo();
        printf("%d %d\n", info.arena + info.hblkhd, info.uordblks + info.hblkhd);
    } else if (strcmp(name, "mallinfo2") == 0) {
        struct mallinfo2 info = mallinfo2();
        printf("%zu %zu\n", info.arena + info.hblkhd, info.uordblks + info.hblkhd);
    } else if (strcmp(name, "malloc_stats") == 0) {
        int saved_stderr = dup(STDERR_FILENO);
        dup2(STDOUT_FILENO, STDERR_FILENO);
        malloc_stats();
        dup2(saved_stderr, STDERR_FILENO);
        close(saved_stderr);
    } else if (strcmp(name, "malloc_info") == 0) {
        CHECK(malloc_info(0, stdout) == 0);
    }
    fflush(stdout);
}

// Argument: the function. Reports 98 MiB of live blocks: 48 small, 10 large, and 40 in one mapping.
// Another 30 MiB have been freed.
static void report_the_heap(void) {
    raise_mmap_threshold(MIB);
    struct table freed = allocate_table(30 * MIB, 512);
    allocate_table(48 * MIB, 512);
    allocate_table(10 * MIB, MIB);
    CHECK(malloc(40 * MIB));
    free_blocks(freed);
    print_report(scenario_arguments[0]);
}

// Argument: the function, or "none". Counts the refills and faults of frames 100 to 199.
static void report_in_each_frame(void) {
    struct table table = create_table(5000);
    int saved_stdout = dup(STDOUT_FILENO);
    size_t initial_served_count = 0, initial_fault_count = 0;
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    for (int frame = 0; frame < 200; frame++) {
        if (frame == 100) initial_served_count = probe_served(), initial_fault_count = get_fault_count();
        for (size_t i = 0; i < table.count; i++) table.blocks[i] = memset(malloc_pooled(16 + i % 32 * 16), 1, 16);
        free_blocks(table);
        print_report(scenario_arguments[0]);
    }
    size_t served_count = probe_served() - initial_served_count;
    dup2(saved_stdout, STDOUT_FILENO);
    print_metric("fault_count", get_fault_count() - initial_fault_count);
    print_metric("refilled_block_count", served_count);
}

SCENARIOS(SCENARIO(scratch_buffer_in_each_frame), SCENARIO(two_waves), SCENARIO(unload_and_trim),
          SCENARIO(print_mallopt_results), SCENARIO(report_the_heap), SCENARIO(report_in_each_frame))
