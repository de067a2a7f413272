// Many threads that come and go, blocks that pass between them, shifting sizes and forks.
// Every block's contents are checked, and memory must stay flat.
//
// Usage: soak SECONDS [STEPS_PER_PHASE]
// It runs for longer if it needs that to compare the peak after the warm-up with a later one.
#include "load.h"
#include "memory_probe.h"

#include <time.h>

enum { THREAD_COUNT = 16, SHARED_SLOT_COUNT = 1 << 16, LOCAL_SLOT_COUNT = 256, REPORT_COUNT = 12 };
// The warm-up ends once each mix of sizes has come round twice.
enum { MIX_COUNT = 7, WARM_UP_PHASE_COUNT = 2 * MIX_COUNT, MIN_PHASE_COUNT = 4 * MIX_COUNT };

struct block {
    uint32_t size, fill;
    unsigned char bytes[];
};

static struct block *_Atomic shared_slots[SHARED_SLOT_COUNT];
static atomic_ullong step_count, forwarded_count, thread_count;
static uint64_t steps_per_phase = 2000000;

// The maximum size cycles from 64 bytes to 4 KiB, so that slabs must change class. It is 400,000
// bytes for one block in 1,000, and 4 MiB for one in 50,000.
static uint32_t get_random_size(uint64_t *random, uint64_t phase) {
    uint32_t draw = next_random(random) % 50000;
    uint32_t max_size = draw == 0 ? 4u << 20 : draw <= 50 ? 400000 : 64u << phase % MIX_COUNT;
    return (uint32_t)sizeof(struct block) + next_random(random) % max_size;
}

static struct block *initialize_block(struct block *block, uint32_t size, uint64_t *random) {
    CHECK(block && (uintptr_t)block % 16 == 0 && usable_size(block) >= size);
    *block = (struct block){size, next_random(random) & 0xff};
    memset(block->bytes, (int)block->fill, size - sizeof *block);
    return block;
}

static void verify_block(const struct block *block, size_t size) {
    CHECK(is_filled(block->bytes, (int)block->fill, size - sizeof *block));
}

static void destroy_block(struct block *block) {
    if (block) verify_block(block, block->size);
    free(block);
}

static struct block *replace_block(struct block *old, uint32_t size, uint64_t *random) {
    uint32_t choice = next_random(random) % 16;
    void *new_block = NULL;
    if (choice == 0 && old) {
        size_t kept = size < old->size ? size : old->size;
        CHECK((new_block = realloc(old, size)));
        verify_block(new_block, kept);
        return initialize_block(new_block, size, random);
    }
    destroy_block(old);
    if (choice == 1) CHECK((new_block = calloc(1, size)) && is_filled(new_block, 0, size));
    else if (choice == 2) CHECK(posix_memalign(&new_block, 64, size) == 0 && (uintptr_t)new_block % 64 == 0);
    else new_block = malloc(size);
    if (size <= 4096 && !is_pooled(new_block)) forwarded_count++;
    return initialize_block(new_block, size, random);
}

static void *run_worker(void *unused) {
    uint64_t random = ++thread_count, phase = step_count / steps_per_phase;
    struct block *local_slots[LOCAL_SLOT_COUNT] = {0};
    uint32_t lifetime = next_random(&random) % 20000;
    for (uint32_t step = 0; step < lifetime; step++) {
        struct block **slot = &local_slots[next_random(&random) % LOCAL_SLOT_COUNT];
        *slot = replace_block(*slot, get_random_size(&random, phase), &random);
        if (step % 2) *slot = atomic_exchange(&shared_slots[next_random(&random) % SHARED_SLOT_COUNT], *slot);
    }
    for (int i = 0; i < LOCAL_SLOT_COUNT; i++) destroy_block(local_slots[i]);
    step_count += lifetime;
    return unused;
}

static void use_heap_in_child(void) {
    for (int i = 0; i < SHARED_SLOT_COUNT; i += 64) destroy_block(shared_slots[i]);
    CHECK(run_burst_of_each_size() == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2 || count == 3);
    if (count == 3) steps_per_phase = (uint64_t)atol(arguments[2]);
    find_probes();
    time_t start = time(NULL), seconds = atol(arguments[1]);
    long fork_count = 0;
    size_t early_peak = 0;
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++) threads[i] = start_thread(run_worker, NULL);
    puts("seconds  allocations  forwarded  threads   forks  pool KiB        peak KiB");
    for (int report = 1; report <= REPORT_COUNT; report++) {
        uint64_t min_step_count = MIN_PHASE_COUNT * steps_per_phase * (uint64_t)report / REPORT_COUNT;
        for (; time(NULL) - start < seconds * report / REPORT_COUNT || step_count < min_step_count; fork_count++) {
            for (int i = 0; i < THREAD_COUNT; i++) {
                join_thread(threads[i]);
                threads[i] = start_thread(run_worker, NULL);
            }
            run_in_child(use_heap_in_child);
        }
        printf("%7ld %12llu %10llu %8llu %7ld %9zu %15zu\n", (long)(time(NULL) - start), step_count + 0,
               forwarded_count + 0, thread_count + 0, fork_count, probe_resident() >> 10, get_peak_bytes() >> 10);
        fflush(stdout);
        if (!early_peak && step_count >= WARM_UP_PHASE_COUNT * steps_per_phase) early_peak = get_peak_bytes();
    }
    for (int i = 0; i < THREAD_COUNT; i++) join_thread(threads[i]);
    // With short phases, the peak depends more on chance.
    CHECK(get_peak_bytes() < early_peak + early_peak / (count == 3 ? 5 : 10));
    CHECK(forwarded_count < step_count / 100);
    for (int i = 0; i < SHARED_SLOT_COUNT; i++) destroy_block(shared_slots[i]);
    release_now();
    printf("pool KiB with nothing live: %zu\n", probe_resident() >> 10);
    CHECK(probe_resident() < 8 << 20);
}
