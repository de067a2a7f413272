// The variadic `exec` functions, with more arguments than fit in registers and with fewer.
#include "check.h"

#define ARGUMENTS "a", "b", "c", "d", "e", "f", "g", "h", "i"
#define SHELL_ASSERTION(text) "sh", "-c", "test \"$WHO $*\" = '" text "'", "sh"

static void call_execl(void) { CHECK(execl("/bin/sh", SHELL_ASSERTION("old a b c d e f g h i"), ARGUMENTS, NULL) == 0); }

static void call_execlp(void) { CHECK(execlp("sh", SHELL_ASSERTION("old "), NULL) == 0); }

static void call_execle(void) {
    char *variables[] = {"WHO=new", NULL};
    CHECK(execle("/bin/sh", SHELL_ASSERTION("new a b c d e f g h i"), ARGUMENTS, NULL, variables) == 0);
}

static void every_argument_is_passed(void) {
    free(malloc_pooled(24));
    // Under an emulator the shell has a different architecture from the library.
    CHECK(unsetenv("LD_PRELOAD") == 0 && setenv("WHO", "old", 1) == 0);
    run_in_child(call_execl);
    run_in_child(call_execlp);
    run_in_child(call_execle);
}

static void a_failure_returns(void) {
    char *empty_environment[] = {NULL};
    CHECK(execl("/no/such/file", ARGUMENTS, NULL) == -1 && errno == ENOENT);
    CHECK(execlp("no such file", "a", NULL) == -1 && errno == ENOENT);
    CHECK(execle("/", "a", NULL, empty_environment) == -1 && errno == EACCES);
    free(malloc_pooled(24));
}

SCENARIOS(SCENARIO(every_argument_is_passed), SCENARIO(a_failure_returns))
