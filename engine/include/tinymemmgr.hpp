// The pool for C++11 and later: a standard allocator, and a base class with pooled new and delete.
// With exceptions disabled, an allocation failure aborts instead of throwing.
#ifndef TINYMEMMGR_HPP
#define TINYMEMMGR_HPP

#include <cstddef>
#include <cstdlib>
#include <limits>
#include <new>
#include <type_traits>

#include "tinymemmgr.h"

namespace tinymemmgr {
namespace detail {

// __STDCPP_DEFAULT_NEW_ALIGNMENT__ on every supported platform.
constexpr std::size_t default_alignment = 16;

template <class Exception>
[[noreturn]] void throw_or_abort() {
#ifdef __cpp_exceptions
    throw Exception();
#else
    std::abort();
#endif
}

// Retries the allocation after each call of the new-handler. Returns null if there is no handler.
__attribute__((cold, noinline))
inline void *retry_with_new_handler(std::size_t size, std::size_t alignment) {
    while (std::new_handler handler = std::get_new_handler()) {
        handler();
        if (void *block = tinymemmgr_alloc(size, alignment)) return block;
    }
    return nullptr;
}

inline void *retry_or_throw(std::size_t size, std::size_t alignment) {
    if (void *block = retry_with_new_handler(size, alignment)) return block;
    throw_or_abort<std::bad_alloc>();
}

// Behaves as `operator new` does.
inline void *allocate(std::size_t size, std::size_t alignment) {
    return tinymemmgr_alloc_or(size, alignment, retry_or_throw);
}

// Behaves as `operator new(std::nothrow)` does.
inline void *try_allocate(std::size_t size, std::size_t alignment) noexcept {
    if (void *block = tinymemmgr_alloc(size, alignment)) return block;
#ifdef __cpp_exceptions
    try {
        return retry_with_new_handler(size, alignment);
    } catch (...) {
        return nullptr;
    }
#else
    return retry_with_new_handler(size, alignment);
#endif
}

// A type's alignment divides its size, so the lowest set bit of `size` is a sufficient alignment
// and adds no padding. Above default_alignment, compilers pass std::align_val_t instead.
constexpr std::size_t get_object_alignment(std::size_t size) noexcept {
    return (size | default_alignment) & ~((size | default_alignment) - 1);
}

}  // namespace detail

// For standard containers and std::allocate_shared. It asks for no more alignment than T needs.
template <class T>
struct allocator {
    using value_type = T;
    using is_always_equal = std::true_type;
    using propagate_on_container_move_assignment = std::true_type;

    constexpr allocator() noexcept = default;
    template <class Other>
    constexpr allocator(const allocator<Other> &) noexcept {}

    T *allocate(std::size_t count) {
        if (count > std::numeric_limits<std::size_t>::max() / sizeof(T))
            detail::throw_or_abort<std::bad_array_new_length>();
        return static_cast<T *>(detail::allocate(count * sizeof(T), alignof(T)));
    }

    void deallocate(T *block, std::size_t) noexcept { tinymemmgr_free(block); }
};

template <class T, class Other>
constexpr bool operator==(const allocator<T> &, const allocator<Other> &) noexcept {
    return true;
}

template <class T, class Other>
constexpr bool operator!=(const allocator<T> &, const allocator<Other> &) noexcept {
    return false;
}

// Derive from this to pool `new` and `delete` for a type and its subclasses. It adds no bytes.
struct pooled {
    static void *operator new(std::size_t size) {
        return detail::allocate(size, detail::get_object_alignment(size));
    }
    static void *operator new(std::size_t size, const std::nothrow_t &) noexcept {
        return detail::try_allocate(size, detail::get_object_alignment(size));
    }
    // An array may start with a length cookie, so its size does not imply its alignment.
    static void *operator new[](std::size_t size) {
        return detail::allocate(size, detail::default_alignment);
    }
    static void *operator new[](std::size_t size, const std::nothrow_t &) noexcept {
        return detail::try_allocate(size, detail::default_alignment);
    }
    static void operator delete(void *block) noexcept { tinymemmgr_free(block); }
    static void operator delete(void *block, const std::nothrow_t &) noexcept {
        tinymemmgr_free(block);
    }
    static void operator delete[](void *block) noexcept { tinymemmgr_free(block); }
    static void operator delete[](void *block, const std::nothrow_t &) noexcept {
        tinymemmgr_free(block);
    }

#ifdef __cpp_aligned_new
    static void *operator new(std::size_t size, std::align_val_t alignment) {
        return detail::allocate(size, static_cast<std::size_t>(alignment));
    }
    static void *operator new(std::size_t size, std::align_val_t alignment,
                              const std::nothrow_t &) noexcept {
        return detail::try_allocate(size, static_cast<std::size_t>(alignment));
    }
    static void *operator new[](std::size_t size, std::align_val_t alignment) {
        return operator new(size, alignment);
    }
    static void *operator new[](std::size_t size, std::align_val_t alignment,
                                const std::nothrow_t &) noexcept {
        return operator new(size, alignment, std::nothrow);
    }
    static void operator delete(void *block, std::align_val_t) noexcept { tinymemmgr_free(block); }
    static void operator delete(void *block, std::align_val_t, const std::nothrow_t &) noexcept {
        tinymemmgr_free(block);
    }
    static void operator delete[](void *block, std::align_val_t) noexcept {
        tinymemmgr_free(block);
    }
    static void operator delete[](void *block, std::align_val_t, const std::nothrow_t &) noexcept {
        tinymemmgr_free(block);
    }
#endif

    // A class's operators hide the global placement forms.
    static void *operator new(std::size_t, void *address) noexcept { return address; }
    static void *operator new[](std::size_t, void *address) noexcept { return address; }
    static void operator delete(void *, void *) noexcept {}
    static void operator delete[](void *, void *) noexcept {}
};

}  // namespace tinymemmgr

#endif
