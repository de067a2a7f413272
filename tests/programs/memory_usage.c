// Workloads that print their peak or resident memory.
#include "memory_probe.h"
#include "table.h"

#include <stdatomic.h>

// Arguments: the two block sizes. The last block of the first size stays live.
static void one_size_after_another(void) {
    raise_mmap_threshold(get_argument(0));
    struct table first = allocate_table(200 * MIB, get_argument(0));
    first.count--;
    destroy_table(first);
    allocate_table(200 * MIB, get_argument(1));
    print_peak();
}

// Argument: the size of the large blocks.
static void large_blocks_after_many_passes(void) {
    for (int pass = 0; pass < 12; pass++) destroy_table(allocate_table(200 * MIB, 256));
    sleep(3);
    allocate_table(200 * MIB, get_argument(0));
    print_peak();
}

static void buffers_become_objects(void) {
    raise_mmap_threshold(MIB);
    struct table buffers = allocate_table(200 * MIB, MIB);
    for (size_t i = 0; i + 1 < buffers.count; i++) {
        free(buffers.blocks[i]);
        for (size_t j = 0; j < MIB / 256; j++) memset(malloc_checked(256), 1, 256);
    }
    print_peak();
}

static void *use_large_blocks_forever(void *unused) {
    for (;;) free(memset(malloc(300 * KIB), 1, 64));
    return unused;
}

static void check_peak_of_large_then_small_blocks(void) {
    struct table first = allocate_table(100 * MIB, MIB);
    first.count--;
    destroy_table(first);
    allocate_table(100 * MIB, 256);
    CHECK(get_peak_bytes() < 150 * MIB);
}

// Some children are forked while the other thread allocates or frees a large block.
static void children_of_a_busy_parent(void) {
    raise_mmap_threshold(2 * MIB);
    start_thread(use_large_blocks_forever, NULL);
    size_t child_count = 0;
    for (; child_count < 4; child_count++) usleep(1000), run_in_child(check_peak_of_large_then_small_blocks);
    print_metric("child_count", child_count);
}

// Argument: the size of the block that is allocated after every 100th free.
static void unload_while_allocating(void) {
    struct table level = allocate_table(400 * MIB, 256);
    for (size_t i = 0; i < level.count; i++) {
        free(level.blocks[i]);
        if (i % 100 == 0) memset(malloc_checked(get_argument(0)), 1, get_argument(0));
    }
    munmap(level.blocks, level.count * sizeof(char *));
    print_metric("unreclaimable_bytes", get_unreclaimable_bytes());
}

static void do_nothing(void) {}

// 40 phases of 50 MiB, each with its own size and one survivor per 64 KiB.
static void phases_with_survivors(void) {
    size_t initial_bytes = get_virtual_bytes();
    for (size_t size = 80; size < 80 + 40 * 16; size += 16) {
        struct table table = allocate_table(50 * MIB, size);
        for (size_t i = 0; i < table.count; i += 64 * KIB / size) table.blocks[i] = NULL;
        destroy_table(table);
    }
    run_in_child(do_nothing);
    print_metric("added_virtual_bytes", get_virtual_bytes() - initial_bytes);
}

// Five levels of 60 MiB, each with its own size and a survivor in every fourth page.
static void levels_with_survivors(void) {
    for (size_t size = 128; size <= 256; size += 32) {
        struct table level = allocate_table(60 * MIB, size);
        for (size_t i = 0; i < level.count; i += 4 * (size_t)getpagesize() / size) level.blocks[i] = NULL;
        destroy_table(level);
    }
    print_peak();
}

static void *allocate_and_resize(size_t old_size, size_t new_size) {
    return check_pooled_if_injected(realloc(memset(malloc_checked(old_size), 1, old_size), new_size));
}

static void each_grown_once(void) {
    uint64_t random = 1;
    for (int i = 0; i < 400000; i++) {
        size_t size = 200 + next_random(&random) % 800;
        memset(allocate_and_resize(size, size + 24), 1, size + 24);
    }
    print_peak();
}

static void each_shrunk_once(void) {
    for (size_t i = 0; i < 100000; i++) allocate_and_resize(4096, 2300 + i % 200);
    print_peak();
}

// 500 buffers grow to 32 KiB in steps of 64 bytes.
static void buffers_grow_in_turn(void) {
    struct table table = create_table(500);
    size_t copied_bytes = 0;
    for (size_t size = 64; size <= 32 * KIB; size += 64) {
        for (size_t i = 0; i < table.count; i++) {
            uintptr_t old_address = (uintptr_t)table.blocks[i];
            CHECK(is_pooled(table.blocks[i] = realloc(table.blocks[i], size)));
            copied_bytes += (uintptr_t)table.blocks[i] == old_address ? 0 : size - 64;
        }
    }
    print_metric("copied_bytes_per_buffer", copied_bytes / table.count);
}

static void buffer_grows_to_the_largest_class(void) {
    pool_all_slab_sizes();
    char *block = NULL;
    size_t block_size = 0, shrink_count = 0;
    for (size_t size = 64; size <= 256 * KIB; size += 64) {
        block = check_pooled_if_injected(realloc(block, size));
        shrink_count += usable_size(block) < block_size;
        block_size = usable_size(block);
    }
    print_metric("shrink_count", shrink_count);
}

// 195 MiB of blocks of one page each.
static void page_aligned_blocks(void) {
    size_t page_size = (size_t)getpagesize();
    for (size_t i = 0; i < 200000 * KIB / page_size; i++) {
        void *block = i % 2 ? valloc(page_size) : aligned_alloc(page_size, page_size);
        memset(check_pooled_if_injected(block), 1, page_size);
    }
    print_peak();
}

static void untouched_blocks(void) {
    pool_all_slab_sizes();
    for (int i = 0; i < 2000; i++) check_pooled_if_injected(i % 2 ? malloc(200000) : calloc(1, 200000));
    print_peak();
}

static void lightly_used_buffers(void) {
    for (int i = 0; i < 16000; i++) memset(malloc_checked(16 * KIB), 1, 100);
    print_peak();
}

// Argument: the size of each entity's buffer, of which only 100 bytes are written.
static void entities_with_idle_buffers(void) {
    pool_all_slab_sizes();
    for (int entity = 0; entity < 2000; entity++) {
        for (int i = 0; i < 16; i++) memset(malloc_checked(1000), 1, 1000);
        memset(malloc_checked(get_argument(0)), 1, 100);
    }
    print_peak();
}

// Argument: the size of the buffer, of which only 100 bytes are written.
static void sparse_callocs(void) {
    destroy_table(allocate_table(KIB, 16));
    for (int round = 0; round < 10; round++) free(memset(calloc(1, get_argument(0)), 1, 100));
    print_peak();
}

// Prints the most that 100 blocks added to the pool directly after a release.
static void frequent_trims(void) {
    allocate_table(50 * MIB, 256);
    struct table table = create_table(3 * MIB / 256);
    size_t max_bytes = 0, trimmed_bytes = probe_resident();
    for (int round = 0; round < 100; round++) {
        struct table prefix = {table.blocks, round ? 100 : table.count};
        allocate_blocks(prefix, 256);
        if (round > 1 && probe_resident() > max_bytes) max_bytes = probe_resident();
        free_blocks(prefix);
        release_now();
        trimmed_bytes = probe_resident();
    }
    print_metric("added_bytes", max_bytes - trimmed_bytes);
}

static atomic_size_t parked_count;
static pthread_mutex_t exit_lock = PTHREAD_MUTEX_INITIALIZER;

// Blocks for as long as the main thread holds exit_lock.
static void *park_thread(void) {
    parked_count++;
    CHECK(pthread_mutex_lock(&exit_lock) == 0 && pthread_mutex_unlock(&exit_lock) == 0);
    return NULL;
}

static void wait_until_parked(size_t thread_count) {
    while (parked_count < thread_count) usleep(1000);
}

static void *use_a_few_blocks_and_park(void *round_count) {
    for (size_t round = 0; round < (size_t)round_count; round++) {
        void *blocks[16];
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = memset(malloc_checked(32u << i % 4), 1, 32);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
    }
    return park_thread();
}

// Arguments: the thread count, and the rounds of 16 blocks in each thread.
static void many_threads_exit(void) {
    size_t thread_count = get_argument(0);
    pthread_t *threads = (pthread_t *)create_table(thread_count).blocks;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 * KIB);
    has_threads = 1;
    pthread_mutex_lock(&exit_lock);
    for (size_t i = 0; i < thread_count; i++)
        CHECK(pthread_create(&threads[i], &attributes, use_a_few_blocks_and_park, (void *)get_argument(1)) == 0);
    wait_until_parked(thread_count);
    pthread_mutex_unlock(&exit_lock);
    for (size_t i = 0; i < thread_count; i++) join_thread(threads[i]);
    release_now();
    print_metric("pool_bytes", probe_resident());
}

enum { WORKER_COUNT = 4, REPLACED_BLOCK_COUNT = 20000 };
static struct table shared_level;

static size_t get_size_for_index(size_t index) { return 48 + index / WORKER_COUNT % 16 * 16; }

// Parks with a cache full of blocks that are scattered over the whole level.
static void *replace_blocks_and_park(void *worker_index) {
    size_t *indices = (size_t *)create_table(REPLACED_BLOCK_COUNT).blocks;
    uint64_t random = (size_t)worker_index;
    size_t stride = shared_level.count / WORKER_COUNT / REPLACED_BLOCK_COUNT;
    for (int frame = 0; frame < 20; frame++) {
        for (size_t i = 0; i < REPLACED_BLOCK_COUNT; i++) {
            indices[i] = (i * stride + next_random(&random) % stride) * WORKER_COUNT + (size_t)worker_index;
            free(shared_level.blocks[indices[i]]);
            shared_level.blocks[indices[i]] = NULL;
        }
        if (frame == 19) break;
        for (size_t i = 0; i < REPLACED_BLOCK_COUNT; i++)
            shared_level.blocks[indices[i]] = malloc_pooled(get_size_for_index(indices[i]));
    }
    return park_thread();
}

// Argument: the number of frames that the main thread runs after the unload.
static void workers_park_with_scattered_blocks(void) {
    shared_level = create_table(2000000);
    for (size_t i = 0; i < shared_level.count; i++)
        shared_level.blocks[i] = memset(malloc_pooled(get_size_for_index(i)), 1, 48);
    pthread_mutex_lock(&exit_lock);
    for (size_t i = 0; i < WORKER_COUNT; i++) start_thread(replace_blocks_and_park, (void *)i);
    wait_until_parked(WORKER_COUNT);
    destroy_table(shared_level);
    for (size_t frame = 0; frame < get_argument(0); frame++) run_light_frame();
    release_now();
    print_metric("pool_bytes", probe_resident());
}

// Arguments: the level's MiB and its block size. No call follows the last free.
static void unload_and_sleep(void) {
    raise_mmap_threshold(get_argument(1));
    destroy_table(allocate_table(get_argument(0) * MIB, get_argument(1)));
    print_metric("unreclaimable_bytes", get_unreclaimable_bytes());
}

// Argument: the block size. Three levels of 400 MiB from calloc, with one byte of each block written.
static void sparse_calloc_levels(void) {
    size_t size = get_argument(0);
    raise_mmap_threshold(size);
    struct table level = create_table(400 * MIB / size);
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < level.count; i++) {
            char *block = level.blocks[i] = check_pooled_if_injected(calloc(1, size));
            CHECK(block[size / 2] == 0);
            block[size / 2] = 1;
        }
        free_blocks(level);
    }
    print_metric("written_bytes", level.count * (size_t)getpagesize());
    print_peak();
}

// As in a geometry library: each step replaces 24 arrays, whose sizes grow from 32 to 256 KiB. Under
// 4 MiB are live, beside 16 MiB of other data.
static void few_medium_blocks(void) {
    struct table arrays = create_table(24);
    uint64_t random = 1;
    pool_all_slab_sizes();
    allocate_table(16 * MIB, 1000);
    for (size_t step = 0; step < 120; step++) {
        for (size_t i = 0; i < arrays.count; i++) {
            size_t max_size = 48 * KIB + step * 208 * KIB / 120, size = max_size - next_random(&random) % (max_size / 3);
            if (i % 2) size = size / 2 + 16 * KIB;
            free(arrays.blocks[i]);
            arrays.blocks[i] = memset(malloc_checked(size), 1, size);
        }
    }
    print_peak();
}

enum { SERVER_THREAD_COUNT = 100, REQUEST_COUNT = 200 };

// Each request holds 8 blocks of up to 32 KiB, and is followed by a wait.
static void *serve_requests(void *seed) {
    uint64_t random = (uintptr_t)seed;
    for (int request = 0; request < REQUEST_COUNT; request++) {
        void *blocks[8];
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
            size_t size = 1 + next_random(&random) % (32 * KIB);
            blocks[i] = memset(malloc_checked(size), 1, size);
        }
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) free(blocks[i]);
        usleep(2000);
    }
    return park_thread();
}

static void mostly_idle_threads(void) {
    pthread_mutex_lock(&exit_lock);
    for (size_t i = 0; i < SERVER_THREAD_COUNT; i++) start_thread(serve_requests, (void *)i);
    wait_until_parked(SERVER_THREAD_COUNT);
    print_peak();
}

// After a reservation that is never touched, 100 MiB of small blocks alternate with one block as large.
static void repeated_phases(void) {
    free(malloc(1024 * MIB));
    for (int round = 0; round < 4; round++) {
        destroy_table(allocate_table(100 * MIB, 1000));
        destroy_table(allocate_table(100 * MIB, 100 * MIB));
    }
    print_peak();
}

SCENARIOS(SCENARIO(repeated_phases),
          SCENARIO(one_size_after_another), SCENARIO(large_blocks_after_many_passes),
          SCENARIO(buffers_become_objects), SCENARIO(children_of_a_busy_parent),
          SCENARIO(unload_while_allocating), SCENARIO(phases_with_survivors),
          SCENARIO(levels_with_survivors), SCENARIO(each_grown_once), SCENARIO(each_shrunk_once),
          SCENARIO(buffers_grow_in_turn), SCENARIO(buffer_grows_to_the_largest_class),
          SCENARIO(page_aligned_blocks), SCENARIO(untouched_blocks),
          SCENARIO(lightly_used_buffers), SCENARIO(entities_with_idle_buffers),
          SCENARIO(sparse_callocs), SCENARIO(frequent_trims), SCENARIO(many_threads_exit),
          SCENARIO(workers_park_with_scattered_blocks), SCENARIO(unload_and_sleep),
          SCENARIO(sparse_calloc_levels), SCENARIO(few_medium_blocks),
          SCENARIO(mostly_idle_threads))
