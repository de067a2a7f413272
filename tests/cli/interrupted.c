// Sends SIGINT to its whole process group, as a terminal does, or to its parent alone. Prints how
// many times it then got the signal itself.
#include <signal.h>

#include "check.h"

static volatile sig_atomic_t count;

static void count_signal(int signal) { count++; }

int main(int argc, char **argv) {
    // As `interrupted lead COMMAND...`, it starts the command in a group of its own.
    if (strcmp(argv[1], "lead") == 0) {
        setpgid(0, 0);
        CHECK(getpgrp() == getpid());
        return execv(argv[2], argv + 2);
    }
    find_probes();
    free(malloc_pooled(1));
    // As `interrupted orphan`, it kills its parent and says if it outlives that.
    if (strcmp(argv[1], "orphan") == 0) {
        usleep(500000);
        puts("started");
        fflush(stdout);
        CHECK(kill(getppid(), SIGKILL) == 0);
        sleep(10);
        return puts("survived");
    }
    signal(SIGINT, count_signal);
    for (int i = 1; i < argc; i++) {
        count = 0;
        CHECK(kill(strcmp(argv[i], "group") == 0 ? -getpgrp() : getppid(), SIGINT) == 0);
        for (int waited = 0; waited < 50 || (!count && waited < 2000); waited++) usleep(10000);
        printf("%d\n", count);
    }
}
