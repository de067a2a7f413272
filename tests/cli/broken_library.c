// Libraries that go wrong, each in the way that a macro names.
#include <signal.h>
#include <sys/stat.h>

#include "check.h"

#if defined(CRASHES)
__attribute__((constructor)) static void crash(void) { raise(SIGSEGV); }
#elif defined(HANGS)
// Shortens the command's timeout to a second, and hangs until that expires.
__attribute__((constructor)) static void hang(void) {
    if (alarm(1) == 0) alarm(0);
    pause();
}
#elif defined(STARTS_SLOWLY)
// Times out at its first load in a directory, like a library that Rosetta has yet to translate.
__attribute__((constructor)) static void time_out_once(void) {
    if (mkdir("started", 0700) == 0) raise(SIGALRM);
}
int tinymemmgr_injected_owns(const void *block) { return 0; }
#elif defined(SERVES_NOTHING)
int tinymemmgr_injected_owns(const void *block) { return 0; }
#elif defined(BREAKS_FORK)
__attribute__((constructor)) static void register_fork_handler(void) { pthread_atfork(NULL, NULL, abort); }
#endif
