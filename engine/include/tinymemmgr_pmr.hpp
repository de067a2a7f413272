// The pool as a std::pmr::memory_resource. Needs C++17, and on macOS a deployment target of 14.
#ifndef TINYMEMMGR_PMR_HPP
#define TINYMEMMGR_PMR_HPP

#include <memory_resource>

#include "tinymemmgr.hpp"

namespace tinymemmgr {

// Returns the singleton resource. It is never destroyed, so static destructors may use it.
inline std::pmr::memory_resource *memory_resource() noexcept {
    class resource final : public std::pmr::memory_resource {
        void *do_allocate(std::size_t size, std::size_t alignment) override {
            return detail::allocate(size, alignment);
        }
        void do_deallocate(void *block, std::size_t, std::size_t) override {
            tinymemmgr_free(block);
        }
        bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override {
            return this == &other;
        }
    };
    alignas(resource) static unsigned char storage[sizeof(resource)];
    static resource *const instance = ::new (storage) resource;
    return instance;
}

}  // namespace tinymemmgr

#endif
