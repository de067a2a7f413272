// Interactions between the dynamic loader and the library.
#include "load.h"

#include <limits.h>
#include <link.h>
#include <semaphore.h>

static void use_plugin(int flags) {
    void *plugin = dlopen(getenv("PLUGIN"), flags | RTLD_DEEPBIND);
    CHECK(plugin);
    void *(*use_blocks)(void *(*)(size_t)) = dlsym(plugin, "use_blocks");
    free(use_blocks(malloc_pooled));
    CHECK(dlclose(plugin) == 0);
}

static void a_deep_bound_plugin(void) { use_plugin(RTLD_NOW); }

static void a_lazily_deep_bound_plugin(void) { use_plugin(RTLD_LAZY); }

static void free_from_the_handle_of_libc(void) {
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    void *(*libc_malloc)(size_t) = dlsym(libc, "malloc");
    void (*libc_free)(void *) = dlsym(libc, "free");
    libc_free(malloc_pooled(100));
    libc_free(libc_malloc(100));
    free(libc_malloc(100));
}

static void an_error_of_the_loader_is_kept(void) {
    CHECK(!dlopen("/no/such/library.so", RTLD_NOW));
    free(valloc(1));
    release_now();
    CHECK(run_burst_of_each_size() == 0 && dlerror());
}

// As the Java runtime does, which must work with any glibc.
static void mallinfo2_by_name(void) {
    struct wide_mallinfo {
        size_t before[7], used, after[2];
    } (*get_mallinfo2)(void) = dlsym(RTLD_DEFAULT, "mallinfo2");
    size_t before = get_mallinfo2().used;
    for (int i = 0; i < 1000; i++) malloc_pooled(1024);
    CHECK(memalign(32768, 50000) && get_mallinfo2().used - before >= 1000 * 1024 + 50000);
}

static sem_t lock_is_held, may_unlock;

static int wait_in_callback(struct dl_phdr_info *info, size_t size, void *unused) {
    sem_post(&lock_is_held);
    sem_wait(&may_unlock);
    return 1;
}

static void *hold_the_loaders_lock(void *unused) {
    dl_iterate_phdr(wait_in_callback, NULL);
    return unused;
}

static void first_calls_do_not_wait_for_the_loader(void) {
    CHECK(sem_init(&lock_is_held, 0, 0) == 0 && sem_init(&may_unlock, 0, 0) == 0);
    pthread_t thread = start_thread(hold_the_loaders_lock, NULL);
    sem_wait(&lock_is_held);
    alarm(10);
    free(realloc(memalign(4096, 100000), 200000));
    free(pvalloc(1));
    free(malloc_pooled(1));
    release_now();
    sem_post(&may_unlock);
    join_thread(thread);
}

static void *allocate_each_size(void *unused) {
    for (size_t size = 1; size <= 8192; size *= 2) free(malloc_pooled(size));
    release_now();
    return unused;
}

static void a_thread_with_the_smallest_stack(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    CHECK(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_create(&thread, &attributes, allocate_each_size, NULL) == 0);
    join_thread(thread);
}

// Some programs read a pthread key before they create it, while its value is still 0.
static void the_first_key_is_left_to_the_program(void) {
    static pthread_key_t key;
    free(malloc_pooled(1));
    CHECK(!pthread_getspecific(key));
    CHECK(pthread_key_create(&key, NULL) == 0 && key == 0);
}

// Runs without the library injected.
static void opened_late(void) {
    start_load();
    void *system_block = malloc(100), *library = dlopen(getenv("LIBRARY"), RTLD_NOW);
    CHECK(library);
    void *(*library_malloc)(size_t) = dlsym(library, "malloc");
    void (*library_free)(void *) = dlsym(library, "free");
    int (*owns)(const void *) = dlsym(library, "tinymemmgr_injected_owns");
    void *block = library_malloc(100);
    CHECK(owns(block) && !owns(malloc(100)));
    library_free(block);
    library_free(system_block);
    CHECK(dlclose(library) == 0);
    run_in_child(release_now);
    stop_load();
}

static void *allocate_from_glibc(void *unused) {
    void *__libc_malloc(size_t);
    (void)unused;
    return __libc_malloc(100);
}

// The thread that initializes glibc's allocator gets the main arena, which lies below the program
// break. Two threads that initialized it concurrently would corrupt it.
static void glibc_is_set_up_before_a_second_thread_starts(void) {
    pthread_t thread;
    void *block;
    free(malloc_pooled(1));
    char *old_break = sbrk(0);
    CHECK(pthread_create(&thread, NULL, allocate_from_glibc, NULL) == 0);
    CHECK(pthread_join(thread, &block) == 0 && block && !is_pooled(block));
    CHECK((char *)block < old_break || (char *)block > (char *)sbrk(0));
}

SCENARIOS(SCENARIO(glibc_is_set_up_before_a_second_thread_starts),
          SCENARIO(a_deep_bound_plugin), SCENARIO(a_lazily_deep_bound_plugin),
          SCENARIO(free_from_the_handle_of_libc), SCENARIO(an_error_of_the_loader_is_kept),
          SCENARIO(mallinfo2_by_name), SCENARIO(first_calls_do_not_wait_for_the_loader),
          SCENARIO(a_thread_with_the_smallest_stack),
          SCENARIO(the_first_key_is_left_to_the_program), SCENARIO(opened_late))
