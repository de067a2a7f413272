// Counts the allocator's system calls, and the resident memory that they release or populate.
#pragma once
#include "memory_probe.h"

struct kernel_work {
    size_t syscall_count, bytes;
};

#ifdef __APPLE__
// The counters belong to the task, so other threads must be blocked between two readings, and the
// caller must make no BSD system call of its own. Released bytes are the sum of the falls in
// phys_footprint.
static inline struct kernel_work read_kernel_work(void) {
    static size_t previous_footprint, released_bytes;
    size_t footprint = get_resident_bytes();
    if (footprint < previous_footprint) released_bytes += previous_footprint - footprint;
    previous_footprint = footprint;
    return (struct kernel_work){(size_t)read_events_info().syscalls_unix, released_bytes};
}
#else
#include "linux/syscall_wrapper.h"

#include <sys/mman.h>

// Volatile, because the compiler assumes that malloc and free do not call back.
static _Thread_local volatile struct kernel_work thread_work;
// The calls that take the address space's lock for writing, and those that fault pages in.
static _Thread_local volatile size_t write_lock_count, populate_count;

// glibc's mincore does not go through `syscall`.
static size_t count_resident_bytes(char *start, size_t length) {
    unsigned char flags[1024];
    size_t page_size = (size_t)getpagesize(), step = sizeof flags * page_size, bytes = 0;
    for (size_t offset = 0; offset < length; offset += step) {
        size_t part = length - offset < step ? length - offset : step;
        if (mincore(start + offset, part, flags) != 0) continue;
        for (size_t i = 0; i < part / page_size; i++) bytes += (flags[i] & 1) * page_size;
    }
    return bytes;
}

static enum syscall_action on_syscall(long number, long *arguments) {
    long advice = number == SYS_madvise ? arguments[2] : -1;
    int is_remap = number == SYS_mmap && arguments[3] & MAP_FIXED;
    thread_work.syscall_count++;
    if (advice == MADV_DONTNEED || advice == MADV_FREE || number == SYS_munmap || is_remap)
        thread_work.bytes += count_resident_bytes((char *)arguments[0], (size_t)arguments[1]);
    if (advice == MADV_POPULATE_WRITE || (number == SYS_mmap && arguments[3] & MAP_POPULATE))
        populate_count++, thread_work.bytes += (size_t)arguments[1];
    write_lock_count += number == SYS_mmap || number == SYS_mremap || number == SYS_munmap ||
                        number == SYS_mprotect || advice == MADV_HUGEPAGE || advice == MADV_NOHUGEPAGE;
    return FORWARD_SYSCALL;
}

// The calling thread's totals.
static inline struct kernel_work read_kernel_work(void) { return thread_work; }
#endif

static inline struct kernel_work get_kernel_work_since(struct kernel_work start) {
    struct kernel_work now = read_kernel_work();
    return (struct kernel_work){now.syscall_count - start.syscall_count, now.bytes - start.bytes};
}

// In units of one released page of 4 KiB. A system call takes about as long as four of those.
static inline size_t get_cost(struct kernel_work work) { return work.bytes / 4096 + 4 * work.syscall_count; }
