// Assertions and helpers for the test programs. Each program is a set of scenarios, and runs the
// one that argv[1] names.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __APPLE__
#include <malloc/malloc.h>
#define usable_size malloc_size
#else
#include <malloc.h>
#define usable_size malloc_usable_size
#endif

#define ARRAY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))

#define CHECK(condition)                                                        \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "%s:%d: check failed: %s\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                           \
        }                                                                       \
    } while (0)

// Makes the test report a skip. tests/targets.py has the same exit status.
static inline void skip_test(const char *reason) {
    puts(reason);
    fflush(stdout);
    _exit(77);
}

static int (*probe_owns)(const void *);
static uint64_t (*probe_served)(void);
static size_t (*probe_resident)(void);

static inline void find_probes(void) {
    probe_owns = (int (*)(const void *))dlsym(RTLD_DEFAULT, "tinymemmgr_injected_owns");
    probe_served = (uint64_t (*)(void))dlsym(RTLD_DEFAULT, "tinymemmgr_injected_served");
    probe_resident = (size_t (*)(void))dlsym(RTLD_DEFAULT, "tinymemmgr_injected_resident");
}

static inline int is_pooled(const void *block) { return probe_owns && probe_owns((void *)block); }

static volatile int has_threads;

// The pool forwards a request if it must grow while a preempted thread holds the arena's lock, so
// this retries for up to 1 s once a second thread has started.
static __attribute__((cold, noinline, unused)) void *retry_malloc(void *block, size_t size) {
    for (int attempt = 0; has_threads && attempt < 1000 && !is_pooled(block); attempt++)
        free(block), usleep(1000), block = malloc(size);
    CHECK(is_pooled(block));
    return block;
}

// Calls malloc, and fails the test unless the pool served the block.
static inline void *malloc_pooled(size_t size) {
    void *block = malloc(size);
    return is_pooled(block) ? block : retry_malloc(block, size);
}

static inline void *check_pooled_if_injected(void *block) {
    CHECK(probe_owns ? is_pooled(block) : block != NULL);
    return block;
}

// malloc_pooled for a scenario that also runs without the library.
static inline void *malloc_checked(size_t size) {
    return check_pooled_if_injected(probe_owns ? malloc_pooled(size) : malloc(size));
}

// glibc maps each block of 128 KiB or more separately, until one of at least its size, up to 32 MiB,
// has been freed. On Linux the pool forwards the same blocks.
static inline void raise_mmap_threshold(size_t size) { free(malloc(size)); }

// After this, every size up to 256 KiB is pooled on every system, at any alignment up to 16 KiB.
static inline void pool_all_slab_sizes(void) { raise_mmap_threshold(512 << 10); }

static inline int is_filled(const void *block, int byte, size_t size) {
    const unsigned char *bytes = (const unsigned char *)block;
    return size == 0 || (*bytes == (unsigned char)byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

// Releases every idle page, through the system's own function for that.
static inline void release_now(void) {
#ifdef __APPLE__
    malloc_zone_pressure_relief(NULL, 0);
#else
    malloc_trim(0);
#endif
}

static inline pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    has_threads = 1;
    CHECK(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

static inline void *join_thread(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

static inline void expect_success(pid_t child) {
    int status;
    CHECK(child > 0);
    while (waitpid(child, &status, 0) != child) CHECK(errno == EINTR);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

// Runs `work` in a forked child with a timeout of 30 s, and fails unless it exits with status 0.
static inline void run_in_child(void (*work)(void)) {
    pid_t child = fork();
    if (child == 0) {
        alarm(30);
        work();
        _exit(0);
    }
    expect_success(child);
}

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(function) {#function, function}

// The command-line arguments after the scenario's name.
static char **scenario_arguments __attribute__((unused));

// Defines main.
#define SCENARIOS(...)                                                 \
    int main(int count, char **arguments) {                            \
        static const struct scenario scenarios[] = {__VA_ARGS__};      \
        CHECK(count >= 2);                                             \
        find_probes();                                                 \
        scenario_arguments = arguments + 2;                            \
        for (size_t i = 0; i < ARRAY_LENGTH(scenarios); i++) {                \
            if (strcmp(arguments[1], scenarios[i].name) != 0) continue; \
            scenarios[i].run();                                        \
            return 0;                                                  \
        }                                                              \
        CHECK(!"unknown scenario");                                     \
    }
