// Workloads that print their use of transparent huge pages.
#include "memory_probe.h"
#include "table.h"

static void print_huge_bytes(void) {
    print_metric("huge_bytes", (size_t)read_proc_field("/proc/self/smaps_rollup", "AnonHugePages:") << 10);
}

// Argument: the heap's size in MiB.
static void dense_heap(void) {
    allocate_table(get_argument(0) * MIB, 256);
    print_huge_bytes();
}

// Whether the mapping that holds `block` has MADV_NOHUGEPAGE.
static int refuses_huge_pages(const void *block) {
    FILE *smaps = fopen("/proc/self/smaps", "r");
    int holds_block = 0;
    char line[512];
    for (uintptr_t start, end; fgets(line, sizeof line, smaps);) {
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) holds_block = (uintptr_t)block - start < end - start;
        if (holds_block && strncmp(line, "VmFlags:", 8) == 0) break;
    }
    CHECK(holds_block && fclose(smaps) == 0);
    return strstr(line, " nh") != NULL;
}

// 64 MiB of blocks, with one page in 16 written. The mapping's flag shows what would happen on a
// system where huge pages are on by default.
static void sparse_heap(void) {
    struct table table = create_table(1024);
    for (size_t i = 0; i < table.count; i++) *(table.blocks[i] = malloc_pooled(64 * KIB)) = 1;
    print_huge_bytes();
    print_metric("refuses_huge_pages", refuses_huge_pages(table.blocks[0]) && refuses_huge_pages(table.blocks[1023]));
}

enum { HUGE_PAGE_SIZE = 2 << 20, KPF_THP = 22 };

static uint64_t read_entry(int file, uint64_t index) {
    uint64_t entry;
    CHECK(pread(file, &entry, sizeof entry, (off_t)(index * sizeof entry)) == sizeof entry);
    return entry;
}

// The bytes that RSS omits from the huge pages in [start, end), while part of each is still mapped.
static size_t count_hidden_bytes(uintptr_t start, uintptr_t end) {
    int pagemap = open("/proc/self/pagemap", O_RDONLY), page_flags = open("/proc/kpageflags", O_RDONLY);
    size_t page_size = (size_t)getpagesize(), hidden_bytes = 0;
    if (page_flags < 0) skip_test("this user may not read /proc/kpageflags");
    for (uintptr_t range = start & -(uintptr_t)HUGE_PAGE_SIZE; range < end; range += HUGE_PAGE_SIZE) {
        size_t mapped_bytes = 0;
        for (uintptr_t page = range; page < range + HUGE_PAGE_SIZE; page += page_size) {
            // Bit 63 is set for a present page, and bits 0 to 54 hold its frame number.
            uint64_t entry = read_entry(pagemap, page / page_size), frame = entry & ((1ul << 55) - 1);
            if (entry >> 63 && !frame) skip_test("this user may not read page frame numbers");
            if (entry >> 63 && read_entry(page_flags, frame) >> KPF_THP & 1) mapped_bytes += page_size;
        }
        if (mapped_bytes) hidden_bytes += HUGE_PAGE_SIZE - mapped_bytes;
    }
    return hidden_bytes;
}

// Fills 56 MiB, frees all but 1 block in 2,000, and runs light frames until RSS has fallen.
static void unload_with_survivors(void) {
    struct table level = allocate_table(56 * MIB, 200);
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (size_t i = 0; i < level.count; i += 2000) {
        uintptr_t address = (uintptr_t)level.blocks[i];
        start = address < start ? address : start, end = address > end ? address : end;
        level.blocks[i] = NULL;
    }
    destroy_table(level);
    for (int frame = 0; get_resident_bytes() > 6 * MIB; frame++) {
        CHECK(frame < 400);
        run_light_frame();
    }
    print_metric("hidden_bytes", count_hidden_bytes(start, end + 1));
}

SCENARIOS(SCENARIO(dense_heap), SCENARIO(sparse_heap), SCENARIO(unload_with_survivors))
