// Usage: launcher [METHOD PROGRAM [ARGUMENT...]]
// Prints whether the pool serves it and its DYLD_INSERT_LIBRARIES, then starts PROGRAM by METHOD.
#include <spawn.h>
#include <sys/wait.h>

#include "check.h"

extern char **environ;

static int wait_for_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static int start_child(const char *method, char **command) {
    pid_t child;
    if (strcmp(method, "system") == 0) return system(command[0]);
    if (strcmp(method, "popen") == 0) return pclose(popen(command[0], "w"));
    if (strcmp(method, "execve") == 0) return execve(command[0], command, environ);
    if (strcmp(method, "execvp") == 0) return execvp(command[0], command);
    if (strcmp(method, "fork") == 0) {
        if ((child = fork()) == 0) _exit(execv(command[0], command));
    } else if (strcmp(method, "posix_spawnp") == 0) {
        CHECK(posix_spawnp(&child, command[0], NULL, NULL, command, environ) == 0);
    } else {
        if (strcmp(method, "chdir") == 0) CHECK(chdir("/") == 0);
        if (strcmp(method, "unlink") == 0) CHECK(unlink(getenv("DYLD_INSERT_LIBRARIES")) == 0);
        CHECK(posix_spawn(&child, command[0], NULL, NULL, command, environ) == 0);
    }
    return wait_for_child(child);
}

int main(int count, char **arguments) {
    find_probes();
    const char *list = getenv("DYLD_INSERT_LIBRARIES");
    printf("%s %s\n", is_pooled(malloc(1)) ? "pooled" : "plain", list ? list : "unset");
    fflush(stdout);
    return count > 2 && start_child(arguments[1], arguments + 2) != 0;
}
