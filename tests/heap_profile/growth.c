// Programs that grow in one kind of memory. Each runs FRAME_COUNT frames at 60 Hz, and catches up
// after a delay, so that it leaks the same bytes however loaded the machine is.
#include "table.h"

#include <fcntl.h>

enum { FRAME_COUNT = 12 * 60 };

static void run_frames(void (*run_frame)(size_t index), size_t frame_count) {
    double start = get_seconds();
    for (size_t index = 0; index < frame_count; usleep(8000)) {
        for (int i = 0; i < 100; i++) free(malloc_pooled(32));
        while (index < frame_count && (double)index < (get_seconds() - start) * 60) run_frame(index++);
    }
}

static char *map_written(size_t size, int flags, int file, size_t offset) {
    char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, file, (off_t)offset);
    CHECK(pages != MAP_FAILED);
    return memset(pages, 1, size);
}

// The arguments are the size and the count of the blocks of one frame.
__attribute__((noinline)) static void leak_blocks(size_t index) {
    (void)index;
    for (size_t i = 0; i < get_argument(1); i++) memset(malloc(get_argument(0)), 1, get_argument(0));
}

static void leak_unwritten_block(size_t index) { CHECK(index % 6 || malloc(40 * MIB)); }

static char *mapped[FRAME_COUNT];

static void leak_mapping(size_t index) { mapped[index] = map_written(64 * KIB, MAP_PRIVATE | MAP_ANON, -1, 0); }

static void leak_file_mapping(size_t index) {
    static int file;
    if (index == 0) file = open("level.pak", O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, FRAME_COUNT * 32 * KIB) == 0);
    map_written(32 * KIB, MAP_PRIVATE, file, index * 32 * KIB);
}

static void *fill_stack_and_wait(void *unused) {
    volatile char buffer[192 * KIB];
    for (size_t i = 0; i < sizeof buffer; i += KIB) buffer[i] = 1;
    pause();
    return unused;
}

static void leak_thread(size_t index) {
    if (index % 6 == 0) start_thread(fill_stack_and_wait, NULL);
}

// Keeps one block in every 4 KiB, of a size that no later frame can reuse the others for.
static void fragment(size_t index) {
    static char *blocks[MIB / 16];
    size_t size = 16 * (1 + index / 45), count = MIB / 16 / size * 2;
    for (size_t i = 0; i < count; i++) blocks[i] = memset(malloc(size), 1, size);
    static char *pending[MIB];
    static size_t pending_count;
    for (size_t i = 0; i < count; i++)
        if (i % (4 * KIB / size) != 0) pending[pending_count++] = blocks[i];
    while (index % 45 == 44 && pending_count > 0) free(pending[--pending_count]);
}

static void do_nothing(size_t index) { (void)index; }

static void blocks(void) { run_frames(leak_blocks, FRAME_COUNT); }
static void unwritten_blocks(void) { run_frames(leak_unwritten_block, FRAME_COUNT); }
static void files(void) { run_frames(leak_file_mapping, FRAME_COUNT); }
static void threads(void) { run_frames(leak_thread, FRAME_COUNT); }
static void fragments(void) { run_frames(fragment, FRAME_COUNT); }
// It outlasts every --duration of the tests.
static void endless(void) { run_frames(do_nothing, 100 * 60); }

// Its shutdown frees everything.
static void mappings(void) {
    run_frames(leak_mapping, FRAME_COUNT);
    for (size_t i = 0; i < FRAME_COUNT; i++) munmap(mapped[i], 64 * KIB);
    usleep(500000);
}

// As daemon(3), which macOS deprecates. The parent has used more CPU time than the child ever will.
static void detached_blocks(void) {
    while (clock() < CLOCKS_PER_SEC / 8) free(malloc_pooled(32));
    if (fork() != 0) _exit(0);
    CHECK(setsid() > 0);
    for (int file = 0; file < 3; file++) close(file);
    blocks();
}

SCENARIOS(SCENARIO(blocks), SCENARIO(unwritten_blocks), SCENARIO(mappings), SCENARIO(files),
          SCENARIO(threads), SCENARIO(fragments), SCENARIO(endless), SCENARIO(detached_blocks))
