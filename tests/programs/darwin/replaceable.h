// zig's linker does not tell dyld that a program's strong definition overrides libc++'s weak one.
// A weak definition does take part in dyld's lookup, and the executable's comes first.
__attribute__((weak)) void *operator new(__SIZE_TYPE__);
__attribute__((weak)) void operator delete(void *) noexcept;
