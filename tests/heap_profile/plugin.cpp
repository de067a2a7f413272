// NAME is the name of the function that allocates.
#include <new>

namespace assets {
__attribute__((noinline, visibility("hidden"))) void *NAME(unsigned long size) {
    char *block = new char[size];
    block[0] = 1;
    return block;
}
} // namespace assets

extern "C" void *plugin_entry(unsigned long size) { return static_cast<char *>(assets::NAME(size)) + 1; }
