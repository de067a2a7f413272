// seccomp filters on the process's own system calls, installed before its first allocation.
#include "linux/heap.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define UNLESS(value, skipped) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skipped)
#define ON(call, action) UNLESS(call, 1), RETURN(action)
#define ALLOW(call) ON(call, SECCOMP_RET_ALLOW)
#define ALLOW_IF(call, argument, value) UNLESS(call, 4), LOAD(args[argument]), ALLOW(value), LOAD(nr)

static void install_filter(struct sock_filter *filter, unsigned short length) {
    struct sock_fprog program = {length, filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void filter_syscall(unsigned call, unsigned action) {
    struct sock_filter filter[] = {LOAD(nr), ON(call, action), RETURN(SECCOMP_RET_ALLOW)};
    install_filter(filter, ARRAY_LENGTH(filter));
}

static void only_what_glibc_needs(void) {
    struct sock_filter filter[] = {
        LOAD(nr),
        ALLOW_IF(SYS_mmap, 3, MAP_PRIVATE | MAP_ANONYMOUS),
        ALLOW_IF(SYS_madvise, 2, MADV_DONTNEED),
        ALLOW(SYS_brk),
        ALLOW(SYS_mremap),
        ALLOW(SYS_munmap),
        ALLOW(SYS_getrandom),
        ALLOW(SYS_write),
        ALLOW(SYS_exit_group),
        RETURN(SECCOMP_RET_KILL_PROCESS),
    };
    install_filter(filter, ARRAY_LENGTH(filter));
    CHECK(exercise_heap(128 << 20) == 100);
}

static void print_pooled_percent(void) { printf("%d\n", exercise_heap(8 << 20)); }

// Arguments: the system call's name, and "from_the_start" if it also fails during start-up.
static void a_call_fails(void) {
    static const struct {
        const char *name;
        unsigned number;
    } calls[] = {{"mremap", SYS_mremap}, {"madvise", SYS_madvise}, {"munmap", SYS_munmap}};
    for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
        if (strcmp(scenario_arguments[0], calls[i].name) == 0)
            filter_syscall(calls[i].number, SECCOMP_RET_ERRNO | EPERM);
    if (strcmp(scenario_arguments[1], "from_the_start") == 0)
        CHECK(execl("/proc/self/exe", "sandbox", "print_pooled_percent", NULL) == 0);
    print_pooled_percent();
}

static void *free_and_check_errno(void *unused) {
    static _Thread_local void *blocks[5000];
    for (int round = 0; round < 50; round++) {
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) blocks[i] = malloc_pooled(round % 2 ? 16 : 1000);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
            errno = EDOM;
            free(blocks[i]);
            CHECK(errno == EDOM);
        }
    }
    return unused;
}

static void free_keeps_errno(void) {
    filter_syscall(SYS_madvise, SECCOMP_RET_ERRNO | EINVAL);
    pthread_t threads[4];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) threads[i] = start_thread(free_and_check_errno, NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++) join_thread(threads[i]);
}

SCENARIOS(SCENARIO(only_what_glibc_needs), SCENARIO(print_pooled_percent), SCENARIO(a_call_fails),
          SCENARIO(free_keeps_errno))
