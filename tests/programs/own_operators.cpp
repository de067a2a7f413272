// Replaces one pair of operators with versions that add a header. Prints how many calls of the
// other forms reach them, and how many of the blocks were the pool's.
#include <new>

#include "check.h"

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wsized-deallocation"
#endif

void operator delete(void *, size_t) noexcept;
void operator delete[](void *, size_t) noexcept;

enum { HEADER_SIZE = 16, MARK = 0x5a };
static int new_count, delete_count, pooled_count;

__attribute__((noinline)) void *operator new(size_t size) {
    new_count++;
    return static_cast<char *>(memset(malloc(HEADER_SIZE + size), MARK, HEADER_SIZE)) + HEADER_SIZE;
}

__attribute__((noinline)) void operator delete(void *object) noexcept {
    void *block = static_cast<char *>(object) - HEADER_SIZE;
    CHECK(is_filled(block, MARK, HEADER_SIZE));
    delete_count++;
    pooled_count += is_pooled(block);
    free(block);
}

int main() {
    find_probes();
    new_count = delete_count = pooled_count = 0;
    operator delete(operator new(10));
    operator delete(operator new(10), 10);
    operator delete[](operator new[](10));
    operator delete[](operator new[](10), 10);
    operator delete(operator new(10, std::nothrow), std::nothrow);
    printf("%d %d %d\n", new_count, delete_count, pooled_count);
}
