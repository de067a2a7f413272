// The C++ headers. The global operators are replaced only if REPLACE_OPERATORS is defined.
#include "check.h"

#include <list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <tinymemmgr.hpp>
#ifdef REPLACE_OPERATORS
#include <tinymemmgr_new_delete.hpp>
constexpr bool IS_REPLACED = true;
#else
constexpr bool IS_REPLACED = false;
#endif

static volatile size_t impossible_size = SIZE_MAX / 2 + 1;

static uint64_t count_held_blocks() {
    tinymemmgr_release_now();
    return tinymemmgr_statistics().held_blocks;
}

template <class Exception, class Work>
static bool throws(Work work) {
    try {
        work();
    } catch (const Exception &) {
        return true;
    }
    return false;
}

template <class T>
static bool is_pooled_and_aligned(T *object) {
    return tinymemmgr_owns(object) && reinterpret_cast<uintptr_t>(object) % alignof(T) == 0;
}

struct Position : tinymemmgr::pooled {
    float x, y, z;
};
struct Matrix : Position {
    alignas(16) float cells[4];
};
struct alignas(128) Line : Position {};
struct Throwing : Position {
    Throwing() { throw 1; }
};
struct Counted : Position {
    ~Counted() { x = 0; }
};

// It allocates before the library's initializer has run.
static const std::vector<int, tinymemmgr::allocator<int>> early(3, 7);

static void containers_use_the_pool() {
    CHECK(tinymemmgr_usable_size(early.data()) == 12 && is_pooled_and_aligned(early.data()));
    uint64_t before = count_held_blocks();
    {
        std::list<int, tinymemmgr::allocator<int>> nodes(100);
        auto shared = std::allocate_shared<int>(tinymemmgr::allocator<int>(), 1);
        std::vector<Line, tinymemmgr::allocator<Line>> lines(3);
        CHECK(is_pooled_and_aligned(lines.data()) && count_held_blocks() == before + 102);
        lines.resize(100000);
        CHECK(!tinymemmgr_owns(lines.data()) && nodes.get_allocator() == lines.get_allocator());
    }
    CHECK(count_held_blocks() == before);
    CHECK(throws<std::bad_array_new_length>([] { tinymemmgr::allocator<int>().allocate(impossible_size); }));
}

template <class T>
static void check_every_form() {
    T *objects[] = {new T, new T, new (std::nothrow) T};
    T *arrays[] = {new T[3], new T[3], new (std::nothrow) T[3]};
    for (T *object : objects) CHECK(is_pooled_and_aligned(object));
    for (T *array : arrays) CHECK(is_pooled_and_aligned(array));
    for (T *object : objects) delete object;
    for (T *array : arrays) delete[] array;
}

static void the_base_class_pools_its_subclasses() {
    uint64_t before = count_held_blocks();
    check_every_form<Position>();
    check_every_form<Matrix>();
    check_every_form<Line>();
    delete[] new Counted[3];
    CHECK(throws<int>([] { new Throwing; }) && throws<int>([] { new (std::nothrow) Throwing[2]; }));
    CHECK(count_held_blocks() == before);

    Position *position = new Position;
    CHECK(tinymemmgr_usable_size(position) == 12 && new (position) Position == position);
}

static void the_global_operators_are_replaced_on_request() {
    struct alignas(256) Wide {};
    uint64_t before = count_held_blocks();
    {
        // Both allocate inside the C++ runtime.
        std::string text;
        text.append(100, 'x');
        std::runtime_error error(text);
        CHECK(tinymemmgr_owns(text.data()) == IS_REPLACED);
        CHECK(count_held_blocks() == before + 2 * IS_REPLACED);
    }
    if (IS_REPLACED) {
        check_every_form<char>();
        check_every_form<Wide>();
    }
    CHECK(count_held_blocks() == before);
}

static int handler_calls;

static void uninstall_on_third_call() {
    if (++handler_calls % 3 == 0) std::set_new_handler(nullptr);
}

template <class Source>
static void check_failures() {
    CHECK(throws<std::bad_alloc>([] { CHECK(Source::operator new(impossible_size)); }));
    handler_calls = 0;
    std::set_new_handler(uninstall_on_third_call);
    CHECK(throws<std::bad_alloc>([] { CHECK(Source::operator new(impossible_size)); }));
    std::set_new_handler(uninstall_on_third_call);
    CHECK(!Source::operator new(impossible_size, std::nothrow) && handler_calls == 6);

    struct Custom : std::bad_alloc {};
    std::set_new_handler([] { throw Custom(); });
    CHECK(throws<Custom>([] { CHECK(Source::operator new(impossible_size)); }));
    CHECK(!Source::operator new(impossible_size, std::nothrow));
    std::set_new_handler(nullptr);
}

struct Global {
    static void *operator new(size_t size) { return ::operator new(size); }
    static void *operator new(size_t size, const std::nothrow_t &) noexcept {
        return ::operator new(size, std::nothrow);
    }
};

static void failure_calls_the_handler_then_throws() {
    check_failures<Position>();
    if (IS_REPLACED) check_failures<Global>();
}

SCENARIOS(SCENARIO(containers_use_the_pool), SCENARIO(the_base_class_pools_its_subclasses),
          SCENARIO(the_global_operators_are_replaced_on_request),
          SCENARIO(failure_calls_the_handler_then_throws))
