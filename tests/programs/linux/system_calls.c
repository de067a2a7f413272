// Counts the library's system calls and injects faults into them. Calls FAIL_FROM to FAIL_TO fail,
// counted from 1; ALLOCATE allocates inside each call; IGNORE_HINTS clears the address of each mmap.
#include "linux/heap.h"
#include "linux/syscall_wrapper.h"

#include <sys/auxv.h>
#include <sys/mman.h>

static long call_count, release_count;

static long get_setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

static enum syscall_action on_syscall(long number, long *arguments) {
    if (get_setting("ALLOCATE")) free(realloc(calloc(1, 16 << call_count % 8), 5000));
    if (++call_count >= get_setting("FAIL_FROM") && call_count <= get_setting("FAIL_TO")) return FAIL_WITH_ENOMEM;
    if (number == SYS_mmap && get_setting("IGNORE_HINTS")) arguments[0] = 0;
    if (number == SYS_madvise && arguments[2] == MADV_DONTNEED) {
        release_count++;
        CHECK(((unsigned long)arguments[0] | (unsigned long)arguments[1]) % getauxval(AT_PAGESZ) == 0);
    }
    return FORWARD_SYSCALL;
}

int main(void) {
    find_probes();
    int pooled_percent = exercise_heap(2 << 20);
    printf("%d %ld %ld %lu\n", pooled_percent, call_count, release_count, getauxval(AT_PAGESZ));
}
