// The program's clock_gettime holds a mutex while it allocates, as libfaketime's does.
#include "load.h"

#include <sys/syscall.h>
#include <time.h>

// An error-checking mutex fails where a normal one would deadlock.
static pthread_mutex_t clock_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static volatile int call_count;

int clock_gettime(clockid_t clock, struct timespec *time) {
    CHECK(pthread_mutex_lock(&clock_lock) == 0);
    call_count++;
    run_burst_of_each_size();
    CHECK(pthread_mutex_unlock(&clock_lock) == 0);
    return (int)syscall(SYS_clock_gettime, clock, time);
}

int main(void) {
    struct timespec time;
    find_probes();
    for (int i = 0; i < 100; i++) {
        CHECK(clock_gettime(CLOCK_MONOTONIC, &time) == 0);
        CHECK(run_burst_of_each_size() == 0);
    }
    CHECK(call_count == 100);
}
