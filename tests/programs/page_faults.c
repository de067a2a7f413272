// Workloads that reuse memory, and print their page faults.
#include "memory_probe.h"
#include "table.h"

__attribute__((constructor)) static void use_small_pages(void) { disable_huge_pages(); }

static void print_faults_since(size_t initial_count) {
    print_metric("fault_count", get_fault_count() - initial_count);
}

// Argument: the period in milliseconds. Counts the fourth burst of 32 MiB.
static void periodic_bursts(void) {
    struct table table = create_table(32 * MIB / 256);
    size_t initial_count = 0;
    for (int burst = 0; burst < 4; burst++) {
        if (burst > 0) run_light_frames(get_argument(0));
        initial_count = get_fault_count();
        allocate_blocks(table, 256);
        free_blocks(table);
    }
    print_faults_since(initial_count);
}

// The blocks and their pointers take 33,200 pages of 4 KiB.
static void three_builds(void) {
    struct table table = create_table(1000000);
    for (int pass = 0; pass < 3; pass++) {
        allocate_blocks(table, 120);
        free_blocks(table);
    }
    print_faults_since(0);
}

static void refill_after_impossible_requests(void) {
#ifdef __APPLE__
    // macOS overcommits any size that fits the address space.
    static volatile size_t impossible_sizes[] = {(size_t)1 << 60, (size_t)1 << 47};
#else
    static volatile size_t impossible_sizes[] = {(size_t)1 << 60, (size_t)1 << 46};
#endif
    struct table table = allocate_table(20 * MIB, 256);
    // Apple's allocator reports each failure on stderr.
    int saved_stderr = dup(STDERR_FILENO), failure_count = 0;
    free_blocks(table);
    close(STDERR_FILENO);
    for (int i = 0; i < 100; i++) failure_count += !malloc(impossible_sizes[i % 2]);
    CHECK(dup2(saved_stderr, STDERR_FILENO) == STDERR_FILENO && failure_count == 100);
    size_t initial_count = get_fault_count();
    allocate_blocks(table, 256);
    print_faults_since(initial_count);
}

// Each frame builds and frees 24 MiB of small blocks, and appends 100 bytes to a log of 65 MiB.
// Counts frames 5 to 14.
static void small_blocks_beside_a_growing_log(void) {
    struct table table = create_table(24 * MIB / 200);
    size_t log_size = 65 * MIB, initial_count = 0;
    char *log = memset(malloc(log_size), 1, log_size);
    for (int frame = 0; frame < 15; frame++, log_size += 100) {
        if (frame == 5) initial_count = get_fault_count();
        allocate_blocks(table, 200);
        free_blocks(table);
        CHECK((log = realloc(log, log_size + 100)));
        memset(log + log_size, 1, 100);
    }
    print_faults_since(initial_count);
}

SCENARIOS(SCENARIO(periodic_bursts), SCENARIO(three_builds),
          SCENARIO(refill_after_impossible_requests), SCENARIO(small_blocks_beside_a_growing_log))
