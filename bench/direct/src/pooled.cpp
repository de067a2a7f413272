// Gives C names to the base class's operators. Link-time optimisation inlines them into the patterns,
// as a C++ compiler would into its callers.
#include <tinymemmgr.hpp>

extern "C" void *pooled_new(std::size_t size) { return tinymemmgr::pooled::operator new(size); }

extern "C" void pooled_delete(void *block) { tinymemmgr::pooled::operator delete(block); }
