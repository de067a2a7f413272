// Replaces every global operator new and delete. Include it in exactly one source file of the
// executable. The new-handler and std::bad_alloc work as before.
#ifndef TINYMEMMGR_NEW_DELETE_HPP
#define TINYMEMMGR_NEW_DELETE_HPP

#include "tinymemmgr.hpp"

// Libraries that were compiled for a later standard call the sized and aligned forms. These must be
// defined too, because the C++ runtime's would pass pool blocks to free.
#if !defined(__cpp_aligned_new) && !defined(_LIBCPP_VERSION)
namespace std {
enum class align_val_t : size_t {};
}
#endif

// The program's shared libraries must bind to these, regardless of -fvisibility.
#pragma GCC visibility push(default)

void *operator new(std::size_t size) {
    return tinymemmgr::detail::allocate(size, tinymemmgr::detail::default_alignment);
}
void *operator new(std::size_t size, const std::nothrow_t &) noexcept {
    return tinymemmgr::detail::try_allocate(size, tinymemmgr::detail::default_alignment);
}
void *operator new(std::size_t size, std::align_val_t alignment) {
    return tinymemmgr::detail::allocate(size, static_cast<std::size_t>(alignment));
}
void *operator new(std::size_t size, std::align_val_t alignment, const std::nothrow_t &) noexcept {
    return tinymemmgr::detail::try_allocate(size, static_cast<std::size_t>(alignment));
}

void operator delete(void *block) noexcept { tinymemmgr_free(block); }
void operator delete(void *block, std::size_t) noexcept { tinymemmgr_free(block); }
void operator delete(void *block, const std::nothrow_t &) noexcept { tinymemmgr_free(block); }
void operator delete(void *block, std::align_val_t) noexcept { tinymemmgr_free(block); }
void operator delete(void *block, std::size_t, std::align_val_t) noexcept {
    tinymemmgr_free(block);
}
void operator delete(void *block, std::align_val_t, const std::nothrow_t &) noexcept {
    tinymemmgr_free(block);
}

void *operator new[](std::size_t size) {
    return tinymemmgr::detail::allocate(size, tinymemmgr::detail::default_alignment);
}
void *operator new[](std::size_t size, const std::nothrow_t &) noexcept {
    return tinymemmgr::detail::try_allocate(size, tinymemmgr::detail::default_alignment);
}
void *operator new[](std::size_t size, std::align_val_t alignment) {
    return tinymemmgr::detail::allocate(size, static_cast<std::size_t>(alignment));
}
void *operator new[](std::size_t size, std::align_val_t alignment, const std::nothrow_t &) noexcept {
    return tinymemmgr::detail::try_allocate(size, static_cast<std::size_t>(alignment));
}

void operator delete[](void *block) noexcept { tinymemmgr_free(block); }
void operator delete[](void *block, std::size_t) noexcept { tinymemmgr_free(block); }
void operator delete[](void *block, const std::nothrow_t &) noexcept { tinymemmgr_free(block); }
void operator delete[](void *block, std::align_val_t) noexcept { tinymemmgr_free(block); }
void operator delete[](void *block, std::size_t, std::align_val_t) noexcept {
    tinymemmgr_free(block);
}
void operator delete[](void *block, std::align_val_t, const std::nothrow_t &) noexcept {
    tinymemmgr_free(block);
}

#pragma GCC visibility pop

#endif
