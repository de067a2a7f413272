// `dropping_launcher METHOD PROGRAM [ARGUMENT]` starts the program with no environment.
// The method `inherit` keeps the environment.
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

int main(int argc, char **argv) {
    char *empty_environment[] = {NULL};
    int status = 1;
    if (argc < 3) return 2;
    const char *method = argv[1], *program = argv[2];
    free(malloc(24));
    if (!strcmp(method, "execle")) return execle(program, program, NULL, empty_environment);
    if (!strcmp(method, "inherit")) return execv(program, argv + 2);
    environ = empty_environment;
    if (!strcmp(method, "execl")) return execl(program, program, NULL);
    if (!strcmp(method, "execlp")) return execlp(program, program, NULL);
    if (!strcmp(method, "posix_spawn")) {
        posix_spawn(NULL, program, NULL, NULL, argv + 2, empty_environment);
    } else if (!strcmp(method, "execve") || fork() == 0) {
        return execve(program, argv + 2, empty_environment);
    }
    wait(&status);
    return status != 0;
}
