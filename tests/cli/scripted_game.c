// `scripted_game SCRIPT [ARGUMENT...]` is a pooled program that does what `sh -c SCRIPT` does.
// On macOS the pool cannot be injected into the shell itself.
//
// The script has the preload list in $PRELOAD and this process's parent in $COMMAND_PID.
// `(launch PROGRAM...)` starts a program with that list. This process ends as the shell does.
#include <signal.h>
#include <sys/wait.h>

#include "check.h"

#ifdef __APPLE__
#define PRELOAD_VARIABLE "DYLD_INSERT_LIBRARIES"
#else
#define PRELOAD_VARIABLE "LD_PRELOAD"
#endif

int main(int argc, char **argv) {
    const char *preload = getenv(PRELOAD_VARIABLE);
    setenv("PRELOAD", preload ? preload : "", 1);
#ifdef __APPLE__
    // Without SIP, dyld would kill an arm64e shell for a rival library.
    unsetenv(PRELOAD_VARIABLE);
#endif
    size_t capacity = strlen(argv[1]) + 256;
    char *script = malloc(capacity), **arguments = calloc(argc + 2, sizeof *arguments);
    snprintf(script, capacity,
             "COMMAND_PID=%d; launch() { [ -z \"$PRELOAD\" ] || export " PRELOAD_VARIABLE
             "=\"$PRELOAD\"; exec \"$@\"; }; %s",
             (int)getppid(), argv[1]);
    arguments[0] = "sh", arguments[1] = "-c", arguments[2] = script;
    memcpy(arguments + 3, argv + 2, (argc - 2) * sizeof *arguments);

    int status;
    pid_t child = fork();
    if (child == 0) _exit(execv("/bin/sh", arguments));
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) raise(WTERMSIG(status));
    return WEXITSTATUS(status);
}
