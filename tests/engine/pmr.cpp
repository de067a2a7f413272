#include "check.h"

#include <tinymemmgr_pmr.hpp>
#include <vector>

// Made before the resource, and so destroyed after it would have been.
static struct Late {
    std::pmr::vector<int> *numbers;
    ~Late() { delete numbers; }
} late;

int main() {
    std::pmr::memory_resource *resource = tinymemmgr::memory_resource();
    CHECK(*resource == *tinymemmgr::memory_resource() && *resource != *std::pmr::new_delete_resource());
    late.numbers = new std::pmr::vector<int>(3, resource);
    CHECK(tinymemmgr_owns(late.numbers->data()) && tinymemmgr_usable_size(late.numbers->data()) == 12);

    void *block = resource->allocate(10, 512);
    CHECK(tinymemmgr_owns(block) && reinterpret_cast<uintptr_t>(block) % 512 == 0);
    resource->deallocate(block, 10, 512);
    CHECK(resource->allocate(10, 512) == block);
    try {
        volatile size_t impossible_size = SIZE_MAX;
        CHECK(resource->allocate(impossible_size) && !"reached");
    } catch (const std::bad_alloc &) {
    }
}
