// The kernel's view of this process's memory, on Linux and on macOS. No function here allocates,
// except print_metric.
#pragma once
#include "check.h"

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/mman.h>

static inline task_vm_info_data_t read_vm_info(void) {
    task_vm_info_data_t info = {0};
    mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
    CHECK(task_info(mach_task_self(), TASK_VM_INFO, (task_info_t)&info, &count) == KERN_SUCCESS);
    return info;
}

static inline task_events_info_data_t read_events_info(void) {
    task_events_info_data_t info = {0};
    mach_msg_type_number_t count = TASK_EVENTS_INFO_COUNT;
    CHECK(task_info(mach_task_self(), TASK_EVENTS_INFO, (task_info_t)&info, &count) == KERN_SUCCESS);
    return info;
}

static inline size_t get_resident_bytes(void) { return read_vm_info().phys_footprint; }

// phys_footprint already excludes reusable pages.
static inline size_t get_unreclaimable_bytes(void) { return get_resident_bytes(); }

static inline size_t get_peak_bytes(void) { return (size_t)read_vm_info().ledger_phys_footprint_peak; }

static inline size_t get_virtual_bytes(void) { return read_vm_info().virtual_size; }

static inline size_t get_fault_count(void) { return (size_t)read_events_info().faults; }

static inline void disable_huge_pages(void) {}

__attribute__((constructor)) static void require_reusable_pages(void) {
    size_t size = 1 << 20;
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    CHECK(pages != MAP_FAILED);
    memset(pages, 1, size);
    size_t dirty_bytes = get_resident_bytes();
    madvise(pages, size, MADV_FREE_REUSABLE);
    if (get_resident_bytes() + size / 2 > dirty_bytes)
        skip_test("compiled but not run: MADV_FREE_REUSABLE does not lower phys_footprint, as under Darling");
    CHECK(munmap(pages, size) == 0);
}
#else
#include "linux/proc.h"

#include <sys/prctl.h>
#include <sys/resource.h>

// Anonymous memory, including pages that the kernel may reclaim after MADV_FREE.
static inline size_t get_resident_bytes(void) { return (size_t)read_status_field("RssAnon:") << 10; }

static inline size_t get_unreclaimable_bytes(void) {
    const char *path = "/proc/self/smaps_rollup";
    return (size_t)(read_proc_field(path, "Anonymous:") - read_proc_field(path, "LazyFree:")) << 10;
}

static inline size_t get_peak_bytes(void) { return (size_t)read_status_field("VmHWM:") << 10; }

static inline size_t get_virtual_bytes(void) { return (size_t)read_status_field("VmSize:") << 10; }

static inline size_t get_fault_count(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return (size_t)usage.ru_minflt;
}

// A huge page counts as one fault, and so would hide 511 others.
static inline void disable_huge_pages(void) { CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0); }
#endif

// Prints a line for Target.measure. The first call adds whether the pool serves malloc.
static inline void print_metric(const char *name, size_t value) {
    static int line_count;
    if (line_count++ == 0) printf("is_pooled %d\n", is_pooled(malloc_checked(1)));
    printf("%s %zu\n", name, value);
    fflush(stdout);
}

static inline void print_peak(void) { print_metric("peak_bytes", get_peak_bytes()); }
