// A tool's wrapper of a function that the library needs before it can forward anything.
#include "check.h"

int dladdr(const void *address, Dl_info *info) {
    int is_known = ((__typeof__(&dladdr))dlsym(RTLD_NEXT, "dladdr"))(address, info);
    if (is_known) info->dli_fname = strdup(info->dli_fname);
    return is_known;
}
