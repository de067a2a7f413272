// Opens PLUGIN before any preloaded library has started.
#include <dlfcn.h>

void *early_plugin;

__attribute__((constructor)) static void open_plugin(void) { early_plugin = dlopen(PLUGIN, RTLD_NOW); }
