// The standard C++ operators, of which the library replaces none.
#include <map>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "check.h"

static volatile size_t impossible_size = SIZE_MAX / 4;

struct alignas(256) Aligned {
    char bytes[300];
};

static void every_form_of_new_is_pooled() {
    auto one = std::make_unique<int>();
    auto many = std::make_unique<std::string[]>(10);
    auto aligned = std::make_unique<Aligned>();
    std::unique_ptr<int> nothrow(new (std::nothrow) int);
    CHECK(is_pooled(one.get()) && is_pooled(aligned.get()) && is_pooled(nothrow.get()));
    CHECK(reinterpret_cast<uintptr_t>(aligned.get()) % alignof(Aligned) == 0);
    void *array = operator new[](100);
    CHECK(is_pooled(array));
    operator delete[](array);
}

static int handler_calls;

static void uninstall_on_third_call() {
    operator delete(malloc_pooled(10));
    if (++handler_calls == 3) std::set_new_handler(nullptr);
}

static void the_new_handler_runs_and_then_bad_alloc_is_thrown() {
    std::set_new_handler(uninstall_on_third_call);
    try {
        operator delete(operator new(impossible_size));
        CHECK(!"reached");
    } catch (const std::bad_alloc &) {
        CHECK(handler_calls == 3);
    }
    CHECK(!operator new(impossible_size, std::nothrow));
}

static void throw_from_depth(int depth) {
    std::vector<std::string> owned(3, std::string(100, 'x'));
    CHECK(is_pooled(owned.data()));
    if (depth == 0) throw std::runtime_error(owned[0]);
    if (depth > 0) throw_from_depth(depth - 1);
}

static void exceptions_cross_frames_and_threads() {
    for (int i = 0; i < 20; i++) {
        std::exception_ptr caught;
        std::thread([&] {
            try {
                throw_from_depth(10);
            } catch (...) {
                caught = std::current_exception();
            }
        }).join();
        try {
            std::rethrow_exception(caught);
        } catch (const std::runtime_error &error) {
            CHECK(error.what() == std::string(100, 'x'));
        }
    }
}

// Allocates in both its constructor and its destructor.
struct Table {
    std::map<int, std::string> rows;
    Table() { insert_rows(0); }
    ~Table() {
        insert_rows(1000);
        CHECK(rows.size() == 2000 && is_pooled(rows[1500].data()));
    }
    void insert_rows(int first) {
        for (int i = first; i < first + 1000; i++) rows[i] = std::string(50, 'y');
    }
};

static void static_and_thread_local_destructors_allocate() {
    static Table at_exit;
    std::thread([] { thread_local Table at_thread_end; }).join();
}

SCENARIOS(SCENARIO(every_form_of_new_is_pooled),
          SCENARIO(the_new_handler_runs_and_then_bad_alloc_is_thrown),
          SCENARIO(exceptions_cross_frames_and_threads),
          SCENARIO(static_and_thread_local_destructors_allocate))
