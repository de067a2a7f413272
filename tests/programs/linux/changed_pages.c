// A block is freed with a change to its pages that glibc would undo by unmapping it.
// Argument: its size.
#include "linux/proc.h"
#include "table.h"

static size_t size;
static char *block;

static void allocate_block(void) {
    for (int i = 0; i < 100; i++) free(malloc_checked(64));
    CHECK((block = valloc(size = get_argument(0))));
}

static void check_contents(void) { CHECK(is_filled(block, 1, size)); }

static void free_and_reuse_block(void) {
    free(block);
    block = memset(malloc(size), 1, size);
    run_in_child(check_contents);
}

static void excluded_from_fork(void) {
    allocate_block();
    CHECK(madvise(block, size, MADV_DONTFORK) == 0);
    free_and_reuse_block();
}

static void wiped_in_children(void) {
    allocate_block();
    CHECK(madvise(block, size, MADV_WIPEONFORK) == 0);
    free_and_reuse_block();
}

static void guarded_by_a_mapping(void) {
    allocate_block();
    CHECK(mmap(block, 4096, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == block);
    free_and_reuse_block();
}

static void share_with_a_file(int is_moved_there) {
    int file = memfd_create("ring", 0), protection = PROT_READ | PROT_WRITE;
    char byte = 1;
    allocate_block();
    CHECK(ftruncate(file, size) == 0);
    void *view = is_moved_there ? mmap(NULL, size, protection, MAP_SHARED, file, 0)
                                : mmap64(block, size, protection, MAP_FIXED | MAP_SHARED, file, 0);
    if (is_moved_there) view = mremap(view, size, size, MREMAP_FIXED | MREMAP_MAYMOVE, block);
    CHECK(view == block);
    free_and_reuse_block();
    CHECK(read(file, &byte, 1) == 1 && byte == 0);
}

static void shared_with_a_file(void) { share_with_a_file(0); }
static void covered_by_a_moved_mapping(void) { share_with_a_file(1); }

static void lock_and_free(int is_on_fault) {
    allocate_block();
    CHECK((is_on_fault ? mlock2(block, 4096, MLOCK_ONFAULT) : mlock(block, 4096)) == 0);
    CHECK(read_status_field("VmLck:") > 0);
    free_and_reuse_block();
    CHECK(read_status_field("VmLck:") == 0);
}

static void locked(void) { lock_and_free(0); }
static void locked_on_fault(void) { lock_and_free(1); }

SCENARIOS(SCENARIO(excluded_from_fork), SCENARIO(wiped_in_children), SCENARIO(guarded_by_a_mapping),
          SCENARIO(shared_with_a_file), SCENARIO(covered_by_a_moved_mapping), SCENARIO(locked),
          SCENARIO(locked_on_fault))
