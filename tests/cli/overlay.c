// A stub of Steam's overlay: another inserted library, which says that it was loaded.
#include <unistd.h>

__attribute__((constructor)) static void print_loaded(void) {
    if (write(STDOUT_FILENO, "overlay\n", 8) != 8) _exit(1);
}
