// A stub game: `game [PATTERN [ENDING]]`. It prints its arguments, one a line, and "ready".
//
// Allocation patterns, each 80 MiB over 0.4 s: steady, small, large, mapped, sparse.
// `busy` computes for 0.2 s of CPU time.
// `processor` prints the one that it runs on, and any other argument does nothing.
// Endings: crash (SIGKILL), segfault, forever, deaf (for ever, and ignoring SIGTERM).
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef __aarch64__
#define PROCESSOR "arm64"
#else
#define PROCESSOR "x86_64"
#endif

enum { STEPS = 80, MIB = 1 << 20, SMALL = 256 };

static void *volatile sink;

static void *allocate_filled(size_t size) { return sink = memset(malloc(size), 1, size); }

// Keeps one block in every page, and leaves the others to a size that is never asked for again.
static void allocate_sparse(int step) {
    static void *blocks[MIB / 16];
    size_t size = 16 * (1 + step % 64), count = MIB / size;
    for (size_t i = 0; i < count; i++) blocks[i] = allocate_filled(size);
    for (size_t i = 0; i < count; i++)
        if (i % (4096 / size) != 0) free(blocks[i]);
}

static int run_step(const char *pattern, int step) {
    if (!strcmp(pattern, "steady")) {
        for (int i = 0; i < MIB / SMALL; i++) free(allocate_filled(SMALL));
    } else if (!strcmp(pattern, "small")) {
        for (int i = 0; i < MIB / SMALL; i++) allocate_filled(SMALL);
    } else if (!strcmp(pattern, "large")) {
        allocate_filled(MIB);
    } else if (!strcmp(pattern, "mapped")) {
        memset(mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0), 1, MIB);
    } else if (!strcmp(pattern, "sparse")) {
        allocate_sparse(step);
    } else {
        return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    const char *pattern = argc > 1 ? argv[1] : "", *ending = argc > 2 ? argv[2] : "";
    if (!strcmp(ending, "deaf")) signal(SIGTERM, SIG_IGN);
    free(allocate_filled(24));
    for (int step = 0; step < STEPS && run_step(pattern, step); step++) usleep(5000);

    while (!strcmp(pattern, "busy") && clock() < CLOCKS_PER_SEC / 5) continue;
    if (!strcmp(pattern, "processor")) puts(PROCESSOR);
    for (int i = 1; i < argc; i++) puts(argv[i]);
    puts("ready");
    fflush(stdout);
    if (!strcmp(ending, "crash")) raise(SIGKILL);
    if (!strcmp(ending, "segfault")) raise(SIGSEGV);
    while (!strcmp(ending, "forever") || !strcmp(ending, "deaf")) pause();
    return 0;
}
