// Workloads that print the kernel work in their worst call or frame.
#include "syscall_probe.h"
#include "table.h"

enum { FRAME_US = 16667, FRAME_BLOCK_COUNT = 500 };

// Frees `level`, except one block in `survivor_interval` if that is not 0.
static void unload_level(struct table level, size_t survivor_interval) {
    for (size_t i = 0; survivor_interval && i < level.count; i += survivor_interval) level.blocks[i] = NULL;
    destroy_table(level);
}

static size_t max_call_cost, max_frame_cost, frame_cost, total_syscall_count;

static void record_call(struct kernel_work start) {
    struct kernel_work work = get_kernel_work_since(start);
    if (get_cost(work) > max_call_cost) max_call_cost = get_cost(work);
    frame_cost += get_cost(work);
    total_syscall_count += work.syscall_count;
}

// Allocates and frees 500 blocks of up to 512 bytes, and records each call.
static void run_measured_frame(void) {
    static uint64_t random = 1;
    void *blocks[FRAME_BLOCK_COUNT];
    double start_seconds = get_seconds();
    frame_cost = 0;
    for (int i = 0; i < FRAME_BLOCK_COUNT; i++) {
        struct kernel_work start = read_kernel_work();
        blocks[i] = malloc(16 + next_random(&random) % 497);
        record_call(start);
        CHECK(is_pooled(memset(blocks[i], 1, 16)));
    }
    for (int i = 0; i < FRAME_BLOCK_COUNT; i++) {
        struct kernel_work start = read_kernel_work();
        free(blocks[i]);
        record_call(start);
    }
    // The limit applies per interval of wall time, and a frame that is preempted spans several.
    frame_cost /= 1 + (size_t)((get_seconds() - start_seconds) / 0.012);
    if (frame_cost > max_frame_cost) max_frame_cost = frame_cost;
}

// Arguments: the level's MiB, its block size, its survivor interval, the pause after the unload in
// milliseconds, and the resident MiB at which the frames end. There are at most 300 frames.
static void frames_after_an_unload(void) {
    raise_mmap_threshold(get_argument(1));
    struct table level = allocate_table(get_argument(0) * MIB, get_argument(1));
    unload_level(level, get_argument(2));
    usleep((useconds_t)get_argument(3) * 1000);
    size_t frame_count = 0;
    do {
        run_measured_frame();
        usleep(FRAME_US);
    } while (++frame_count < 300 && get_resident_bytes() > get_argument(4) * MIB);
    print_metric("frame_count", frame_count);
    print_metric("max_call_cost", max_call_cost);
    print_metric("max_frame_cost", max_frame_cost);
}

static volatile int has_warmed_up, has_unloaded;

static void run_audio_callback(void) {
    struct kernel_work start = read_kernel_work();
    free(check_pooled_if_injected(malloc(512)));
    record_call(start);
    usleep(5000);
}

static void *run_audio_thread(void *unused) {
    for (int i = 0; i < 100; i++) free(malloc_pooled(512));
    has_warmed_up = 1;
    while (!has_unloaded) usleep(1000);
    // By now the main thread is blocked in pthread_join.
    usleep(50000);
    for (double end = get_seconds() + 2; get_seconds() < end;) run_audio_callback();
    return unused;
}

// The main thread unloads 256 MiB, of which 1 block in 100 survives, and then waits.
static void audio_callbacks_after_an_unload(void) {
    struct table level = allocate_table(256 * MIB, 200);
    pthread_t thread = start_thread(run_audio_thread, NULL);
    while (!has_warmed_up) usleep(1000);
    unload_level(level, 100);
    has_unloaded = 1;
    join_thread(thread);
    print_metric("syscall_count", total_syscall_count);
}

// Arguments: the MiB that each frame allocates and frees, and the block size. Counts frames 5 to 9.
static void refill_in_each_frame(void) {
    disable_huge_pages();
    raise_mmap_threshold(get_argument(1));
    struct table table = create_table(get_argument(0) * MIB / get_argument(1));
    size_t initial_fault_count = 0;
    struct kernel_work start = {0};
    for (int frame = 0; frame < 10; frame++) {
        if (frame == 5) initial_fault_count = get_fault_count(), start = read_kernel_work();
        allocate_blocks(table, get_argument(1));
        free_blocks(table);
    }
    struct kernel_work work = get_kernel_work_since(start);
    print_metric("fault_count", get_fault_count() - initial_fault_count);
    print_metric("cost", get_cost(work));
}

// Shows that the probe sees the pool's system calls.
static void release_on_request(void) {
    destroy_table(allocate_table(16 * MIB, 200));
    struct kernel_work start = read_kernel_work();
    release_now();
    struct kernel_work work = get_kernel_work_since(start);
    print_metric("syscall_count", work.syscall_count);
    print_metric("released_bytes", work.bytes);
}

#ifdef __linux__
static void grow_the_heap(void) {
    allocate_table(256 * MIB, 200);
    print_metric("write_lock_count", write_lock_count);
    print_metric("populate_count", populate_count);
}
#endif

SCENARIOS(SCENARIO(frames_after_an_unload), SCENARIO(audio_callbacks_after_an_unload),
#ifdef __linux__
          SCENARIO(grow_the_heap),
#endif
          SCENARIO(refill_in_each_frame), SCENARIO(release_on_request))
