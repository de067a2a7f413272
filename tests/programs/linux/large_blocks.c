// Workloads with blocks above 256 KiB, which on macOS are the system allocator's.
#include "memory_probe.h"
#include "table.h"

#include <semaphore.h>

static void *allocate_buffer(const char *function, size_t size) {
    if (strcmp(function, "calloc") == 0) return calloc(1, size);
    if (strcmp(function, "aligned_alloc") == 0) return aligned_alloc(64, size);
    return strcmp(function, "realloc") == 0 ? realloc(malloc(size * 3 / 4), size) : malloc(size);
}

// Runs 30 rounds of 12 buffers of 0.5 to 1 MiB. Returns the mean faults of the last 20 rounds.
static void *use_large_buffers(void *function) {
    uint64_t random = 1;
    size_t initial_count = 0;
    for (int round = 0; round < 30; round++) {
        void *buffers[12];
        if (round == 10) initial_count = get_fault_count();
        for (size_t i = 0; i < ARRAY_LENGTH(buffers); i++) {
            size_t size = 512 * KIB + next_random(&random) % (8 * KIB) * 64;
            buffers[i] = memset(allocate_buffer(function, size), 1, size);
        }
        for (size_t i = 0; i < ARRAY_LENGTH(buffers); i++) free(buffers[round % 2 ? i : ARRAY_LENGTH(buffers) - 1 - i]);
    }
    return (void *)((get_fault_count() - initial_count) / 20);
}

// Argument: the allocating function. Runs on the main thread, and then on a second one.
static void recurring_buffers(void) {
    disable_huge_pages();
    free(malloc_checked(1));
    size_t fault_count = (size_t)use_large_buffers(scenario_arguments[0]);
    fault_count += (size_t)join_thread(start_thread(use_large_buffers, scenario_arguments[0]));
    print_metric("faults_per_round", fault_count);
}

static void buffers_and_a_mapping_in_each_frame(void) {
    disable_huge_pages();
    free(malloc_checked(1));
    raise_mmap_threshold(2 * MIB);
    size_t initial_count = get_fault_count();
    for (int frame = 0; frame < 100; frame++) destroy_table(allocate_table(8 * MIB, MIB)), free(calloc(40, MIB));
    print_metric("faults_per_frame", (get_fault_count() - initial_count) / 100);
}

// Argument: the number of light frames.
static void buffers_and_then_light_frames(void) {
    use_large_buffers("malloc");
    for (size_t frame = 0; frame < get_argument(0); frame++) run_light_frame();
    print_metric("resident_bytes", get_resident_bytes());
}

// Argument: the number of frees for each temporary buffer, or 0 for no temporary buffers.
static void unload_with_temporary_buffers(void) {
    use_large_buffers("malloc");
    struct table level = allocate_table(200 * MIB, 600 * KIB);
    for (size_t i = 0; i < level.count; i++) {
        if (get_argument(0) && i % get_argument(0) == 0) destroy_table(allocate_table(600 * KIB, 600 * KIB));
        free(level.blocks[i]);
    }
    print_metric("unreclaimable_bytes", get_unreclaimable_bytes());
}

// Unloads a level that was allocated before a temporary buffer. Argument: "aligned" for aligned
// blocks, "gap" for one block of 190 MiB, "shrunk" or "emptied" for a realloc to 2,000 or 0 bytes.
static void unload_below_a_temporary_buffer(void) {
    const char *kind = scenario_arguments[0];
    int is_aligned = strcmp(kind, "aligned") == 0, is_in_a_gap = strcmp(kind, "gap") == 0;
    destroy_table(allocate_table(KIB, 16));
    raise_mmap_threshold(4 * MIB);
    struct table level = is_aligned ? create_table(1000) : allocate_table(200 * MIB, MIB);
    for (size_t i = 0; is_aligned && i < level.count; i++)
        level.blocks[i] = memset(aligned_alloc(128 * KIB, 128 * KIB), 1, 128 * KIB);
    void *temporary = malloc(MIB);
    if (is_in_a_gap) destroy_table(level), level = allocate_table(190 * MIB, 190 * MIB);
    free(temporary);
    size_t new_size = strcmp(kind, "shrunk") == 0 ? 2000 : 0;
    for (size_t i = 0; !is_aligned && !is_in_a_gap && i < level.count; i++)
        level.blocks[i] = realloc(level.blocks[i], new_size);
    free_blocks(level);
    print_metric("unreclaimable_bytes", get_unreclaimable_bytes());
}

static sem_t job_is_done;

static void *run_job_and_park(void *round_count) {
    for (size_t round = 0; round < (size_t)round_count; round++) destroy_table(allocate_table(40 * MIB, MIB));
    sem_post(&job_is_done);
    pause();
    return NULL;
}

// Six threads run one after another. Argument: how often each allocates and frees 40 MiB.
static void workers_run_in_sequence(void) {
    free(malloc_checked(1));
    raise_mmap_threshold(2 * MIB);
    sem_init(&job_is_done, 0, 0);
    for (int i = 0; i < 6; i++) {
        start_thread(run_job_and_park, (void *)get_argument(0));
        sem_wait(&job_is_done);
    }
    print_peak();
}

static void print_faults_and_peak(size_t initial_count) {
    print_metric("fault_count", get_fault_count() - initial_count);
    print_peak();
}

// Frees 128 textures of 1 MiB below one that stays. Counts 200,000 small blocks and then the reload.
static void reload_textures(void) {
    disable_huge_pages();
    raise_mmap_threshold(8 * MIB);
    struct table textures = allocate_table(129 * MIB, MIB);
    textures.count--;
    free_blocks(textures);
    size_t initial_count = get_fault_count();
    allocate_table(200000 * 128, 128);
    allocate_blocks(textures, MIB);
    print_faults_and_peak(initial_count);
}

// Each frame fills nine buffers of 8,100 KiB and keeps a packet of 1,200 bytes. Counts frames 4 to 9.
static void video_frames(void) {
    struct table buffers = create_table(9);
    size_t initial_count = 0;
    disable_huge_pages();
    for (int frame = 0; frame < 10; frame++) {
        if (frame == 4) initial_count = get_fault_count();
        allocate_blocks(buffers, 8100 * KIB);
        memset(malloc_checked(1200), 1, 1200);
        free_blocks(buffers);
    }
    print_faults_and_peak(initial_count);
}

// Six rounds of 64 MiB of small blocks and then 64 buffers of 1 MiB, each freed before the next.
static void alternating_phases(void) {
    struct table objects = create_table(64 * MIB / 256), buffers = create_table(64);
    disable_huge_pages();
    raise_mmap_threshold(MIB);
    for (int round = 0; round < 6; round++) {
        allocate_blocks(objects, 256);
        // This block keeps glibc from trimming its heap.
        if (round == 0) malloc_checked(256);
        free_blocks(objects);
        allocate_blocks(buffers, MIB);
        free_blocks(buffers);
    }
    print_faults_and_peak(0);
}

// Buffers grow in turn. Arguments: their count, the step in bytes or 0 for a factor of 1.5, the size
// of a block that is freed first, and their maximum size.
static void growing_buffers(void) {
    struct table buffers = create_table(get_argument(0));
    disable_huge_pages();
    free(malloc_checked(1));
    raise_mmap_threshold(get_argument(2));
    size_t copied_bytes = 0;
    for (size_t old_size = 0, size = 4 * KIB; size <= get_argument(3);
         old_size = size, size += get_argument(1) ? get_argument(1) : size / 2) {
        for (size_t i = 0; i < buffers.count; i++) {
            uintptr_t old_address = (uintptr_t)buffers.blocks[i];
            int was_pooled = is_pooled(buffers.blocks[i]);
            char *block = buffers.blocks[i] = realloc(buffers.blocks[i], size);
            CHECK(block && (old_size == 0 || (block[0] == 1 && block[old_size - 1] == 1)));
            memset(block + old_size, 1, size - old_size);
            if (was_pooled && (uintptr_t)block != old_address) copied_bytes += old_size;
        }
    }
    print_faults_and_peak(0);
    print_metric("copied_bytes_per_buffer", copied_bytes / buffers.count);
}

// 100 blocks of 4 MiB, with one page of each written.
static void untouched_blocks(void) {
    raise_mmap_threshold(4 * MIB);
    for (int i = 0; i < 100; i++) *(char *)check_pooled_if_injected(i % 2 ? malloc(4 * MIB) : calloc(4, MIB)) = 1;
    print_metric("pool_bytes", probe_resident());
    print_peak();
}

// Seeded calls of every kind on 16 blocks of 1 KiB to 4 MiB, with every byte verified.
static void random_calls(void) {
    struct {
        char *start;
        size_t size;
    } blocks[16] = {0};
    uint64_t random = 1;
    size_t pooled_count = 0;
    raise_mmap_threshold(8 * MIB);
    for (int step = 0; step < 1000; step++) {
        size_t index = next_random(&random) % ARRAY_LENGTH(blocks), old_size = blocks[index].size;
        size_t size = KIB + next_random(&random) % (4 * MIB >> next_random(&random) % 6);
        size_t alignment = (size_t)16 << next_random(&random) % 11;
        uint32_t choice = next_random(&random) % 4;
        char *block = blocks[index].start;
        CHECK(is_filled(block, (int)index + 1, old_size));
        if (choice > 0) free(block);
        if (choice == 0) CHECK(is_filled(block = realloc(block, size), (int)index + 1, size < old_size ? size : old_size));
        if (choice == 1) CHECK(is_filled(block = calloc(1, size), 0, size));
        if (choice == 2) CHECK((uintptr_t)(block = memalign(alignment, size)) % alignment == 0);
        if (choice == 3) block = malloc(size);
        if (step % 200 == 0) release_now();
        CHECK(block && usable_size(block) >= size);
        pooled_count += (size_t)is_pooled(block);
        blocks[index].size = usable_size(block);
        blocks[index].start = memset(block, (int)index + 1, blocks[index].size);
    }
    print_metric("pooled_count", pooled_count);
}

// Uses only malloc, calloc, realloc and free, on sizes around every limit.
static void four_functions(void) {
    static const size_t sizes[] = {100, 200 * KIB, MIB, MIB, 40 * MIB, 8 * MIB, 100};
    char *resized = NULL;
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        free(memset(malloc(sizes[i]), 1, sizes[i]));
        free(calloc(1, sizes[i]));
        CHECK((resized = realloc(resized, sizes[i])) && (i == 0 || is_filled(resized, 7, 100)));
        memset(resized, 7, 100);
    }
    free(resized);
    free(malloc_pooled(1));
}

SCENARIOS(SCENARIO(recurring_buffers), SCENARIO(buffers_and_a_mapping_in_each_frame),
          SCENARIO(buffers_and_then_light_frames), SCENARIO(unload_with_temporary_buffers),
          SCENARIO(unload_below_a_temporary_buffer), SCENARIO(workers_run_in_sequence),
          SCENARIO(reload_textures), SCENARIO(video_frames), SCENARIO(alternating_phases),
          SCENARIO(growing_buffers), SCENARIO(untouched_blocks), SCENARIO(random_calls),
          SCENARIO(four_functions))
