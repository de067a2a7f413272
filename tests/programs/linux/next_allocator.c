// With SPY, a library behind the pool that fails the test at any call that the program did not
// make. Without it, a program that tells the spy each of its calls.
#include "table.h"

struct program_call {
    // `size` is 0 unless the call allocates, and `block` is null unless it takes a block.
    size_t size;
    void *block;
    int is_checked, allocation_count, free_count;
};

#ifdef SPY
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

struct program_call current_call;

// An allocating call allows one allocation, which may be padded.
static void check_size(size_t size) {
    if (!current_call.is_checked) return;
    CHECK(current_call.size > 0 && size >= current_call.size);
    CHECK(++current_call.allocation_count == 1);
}

static void check_block(void *block) { CHECK(!current_call.is_checked || block == current_call.block); }

void *malloc(size_t size) { return check_size(size), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return check_size(count * size), __libc_calloc(count, size); }
void *memalign(size_t alignment, size_t size) { return check_size(size), __libc_memalign(alignment, size); }

void *realloc(void *block, size_t size) {
    return check_block(block), check_size(size), __libc_realloc(block, size);
}

void free(void *block) { check_block(block), current_call.free_count++, __libc_free(block); }

// The library may call these during its start-up only.
#define FORBID(result, name, parameters)                      \
    result name parameters {                                  \
        CHECK(!current_call.is_checked || !"called " #name);  \
        return (result){0};                                   \
    }

FORBID(int, malloc_trim, (size_t pad))
FORBID(int, mallopt, (int parameter, int value))
FORBID(struct mallinfo, mallinfo, (void))
FORBID(struct mallinfo2, mallinfo2, (void))
#else
static volatile struct program_call *current_call;
static size_t forwarded_count;

static void begin_call(void *block, size_t size) { *current_call = (struct program_call){size, block, 1}; }

// Calls realloc if `block` is not null, and otherwise malloc or calloc.
static char *allocate_block(void *block, size_t size) {
    begin_call(block, size);
    char *result = block ? realloc(block, size) : size % 3 ? malloc(size) : calloc(1, size);
    CHECK(result);
    forwarded_count += (size_t)current_call->allocation_count;
    for (size_t offset = 0; offset < size; offset += 4096) result[offset] = 1;
    return result;
}

// A forwarded block must reach the next allocator within this call.
static void free_block(void *block) {
    int is_forwarded = !is_pooled(block);
    begin_call(block, 0);
    free(block);
    CHECK(current_call->free_count == is_forwarded);
}

static void run_phase(size_t bytes, size_t size, int grows) {
    struct table table = create_table(bytes / size);
    for (size_t i = 0; i < table.count; i++) table.blocks[i] = allocate_block(NULL, size);
    for (size_t i = 0; grows && i < table.count; i++) table.blocks[i] = allocate_block(table.blocks[i], 2 * size);
    for (size_t i = 0; i < table.count; i++) free_block(table.blocks[i]);
}

int main(void) {
    find_probes();
    CHECK((current_call = dlsym(RTLD_DEFAULT, "current_call")));
    free(malloc_pooled(1));
    for (int round = 0; round < 2; round++) {
        run_phase(2 * MIB, 200 * KIB, 1);
        run_phase(40 * MIB, MIB, 0);
        run_phase(60 * MIB, 256, 0);
        run_phase(20 * MIB, 20 * MIB, 1);
    }
    for (double end = get_seconds() + 1.6; get_seconds() < end; usleep(10000))
        for (int i = 0; i < 100; i++) free_block(allocate_block(NULL, 100));
    CHECK(forwarded_count > 0);
    current_call->is_checked = 0;
}
#endif
