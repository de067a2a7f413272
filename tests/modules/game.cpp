// A game of four modules: itself, two libraries that it links, and a plug-in.
#include "check.h"

#include <initializer_list>
#include <signal.h>
#include <sys/wait.h>

#define MODULE game
#include "module.h"

#ifdef OWN_NEW
#include "own_new.h"
#endif

#ifdef __APPLE__
#define PLUGIN "@rpath/libplugin.dylib"
#else
#define PLUGIN "libplugin.so"
#endif

extern "C" const Module engine, audio;

static void *plugin_handle;

// By its name alone, so the game's own search path must apply.
static const Module &open_plugin() {
    plugin_handle = dlopen(PLUGIN, RTLD_LAZY);
    CHECK(plugin_handle);
    return *static_cast<const Module *>(dlsym(plugin_handle, "plugin"));
}

static const Method &find_method(const Module &module, const char *name) {
    for (size_t i = 0; i < module.method_count; i++)
        if (strcmp(module.methods[i].name, name) == 0) return module.methods[i];
    abort();
}

// Prints the methods by which the module gets a pool block.
static void print_pooled_methods(const char *name, const Module &module) {
    printf("%s", name);
    for (size_t i = 0; i < module.method_count; i++) {
        const Method &method = module.methods[i];
        void *large = method.allocate(320 << 10), *small = method.allocate(192);
        CHECK(large && !is_pooled(large) && small);
        if (strstr(method.name, "align")) CHECK((uintptr_t)small % 64 == 0);
        if (strstr(method.name, "calloc")) CHECK(is_filled(small, 0, 192));
        if (strstr(method.name, "dup")) CHECK(strcmp((char *)small, get_string(192)) == 0);
        if (is_pooled(small)) printf(" %s", method.name);
        memset(small, 0xff, 192);
        method.release(small);
        // `large` stays live, since freeing it would raise the pool's size limit on Linux.
    }
    puts("");
}

static void list_pooled_methods() {
    print_pooled_methods("game", game);
    print_pooled_methods("engine", engine);
    print_pooled_methods("audio", audio);
    print_pooled_methods("plugin", open_plugin());
}

static void load_and_unload_plugin() {
    for (int round = 0; round < 5; round++) {
        const Module &plugin = open_plugin();
        CHECK(is_pooled(*plugin.first_block));
        void *block = find_method(plugin, "new").allocate(40);
        CHECK(is_pooled(block) && dlclose(plugin_handle) == 0);
        operator delete(block);
    }
}

// With the engine alone pooled.
static void blocks_cross() {
    for (size_t i = 0; i < engine.method_count; i++) {
        void *pooled_block = engine.methods[i].allocate(64), *system_block = audio.methods[i].allocate(64);
        CHECK(is_pooled(pooled_block) && !is_pooled(system_block) && usable_size(pooled_block) >= 64);
        audio.methods[i].release(pooled_block);
        engine.methods[i].release(system_block);
        CHECK(engine.methods[i].allocate(64) == pooled_block);
    }
    void *block = memset(engine.resize(nullptr, 100), 7, 100);
    CHECK(engine.resize(block, 101) == block);
    block = engine.resize(block, 3000);
    CHECK(is_pooled(block) && is_filled(block, 7, 100));
    block = audio.resize(block, 6000);
    CHECK(!is_pooled(block) && is_filled(block, 7, 100));
    block = engine.resize(block, 50);
    CHECK(is_filled(block, 7, 50));
    free(block);
}

static void *churn(void *) {
    for (int i = 0; i < 200000; i++) {
        const Method &selected = engine.methods[i % 6];
        void *block = selected.allocate(64);
        CHECK(is_pooled(block));
        selected.release(block);
    }
    return nullptr;
}

// With the engine and the plug-in pooled.
static void plugin_loads_among_threads() {
    pthread_t threads[3];
    for (pthread_t &thread : threads) CHECK(pthread_create(&thread, nullptr, churn, nullptr) == 0);
    for (int round = 0; round < 10; round++) load_and_unload_plugin();
    for (pthread_t thread : threads) CHECK(pthread_join(thread, nullptr) == 0);
}

// Prints the rights of the engine's pages, on Linux.
static void engine_pages() {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps && is_pooled(find_method(engine, "new").allocate(8)));
    for (char line[4096]; fgets(line, sizeof line, maps);)
        if (strstr(line, "libengine")) printf("%.15s\n", strchr(line, ' '));
}

static int handler_calls;

// With the engine pooled.
static void failures() {
    for (const char *name : {"new", "new[]", "new_aligned", "new_nothrow"}) {
        const Method &failing = find_method(engine, name);
        CHECK(is_pooled(failing.allocate(64)));
        handler_calls = 0;
        std::set_new_handler([] {
            if (++handler_calls == 2) std::set_new_handler(nullptr);
        });
        try {
            CHECK(!failing.allocate((size_t)1 << 60) && strstr(name, "nothrow"));
        } catch (const std::bad_alloc &) {
            CHECK(!strstr(name, "nothrow"));
        }
        CHECK(handler_calls == 2);
    }
    errno = 0;
    CHECK(!find_method(engine, "malloc").allocate((size_t)1 << 60) && errno == ENOMEM);
}

static void allocate_many(const Module &module, const char *name, size_t size, int count, int live_count) {
    static void *blocks[60000];
    for (int i = 0; i < count; i++) blocks[i] = find_method(module, name).allocate(size);
    for (int i = live_count; i < count; i++) find_method(game, name).release(blocks[i]);
}

static void known_calls() {
    allocate_many(engine, "new", 48, 60000, 1000);
    allocate_many(engine, "strdup", 320, 30000, 0);
    allocate_many(engine, "malloc", 300000, 100, 0);
    allocate_many(audio, "malloc", 8192, 2000, 0);
    allocate_many(open_plugin(), "posix_memalign", 128, 16000, 16000);
    allocate_many(game, "calloc", 4000, 100, 0);
}

static void killed() {
    known_calls();
    raise(SIGKILL);
}

// The child's calls must not count as its parent's.
static void forks() {
    pid_t child = fork();
    if (child == 0) {
        allocate_many(engine, "new", 48, 7, 0);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    known_calls();
}

SCENARIOS(SCENARIO(list_pooled_methods), SCENARIO(load_and_unload_plugin), SCENARIO(blocks_cross),
          SCENARIO(failures), SCENARIO(known_calls), SCENARIO(killed), SCENARIO(forks),
          SCENARIO(plugin_loads_among_threads), SCENARIO(engine_pages))
