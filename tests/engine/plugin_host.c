// Closes a plug-in while a thread still has a cache in it, then ends that thread and forks.
#include "check.h"

#include <sys/wait.h>

static void *use_and_close(void *path) {
    void *plugin = dlopen(path, RTLD_NOW);
    CHECK(plugin);
    CHECK(((int (*)(void))dlsym(plugin, "plugin_uses_the_pool"))());
    CHECK(dlclose(plugin) == 0 && !dlerror());
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    for (int round = 0; round < 3; round++) {
        pthread_t thread;
        int status;
        CHECK(pthread_create(&thread, NULL, use_and_close, arguments[1]) == 0);
        pthread_join(thread, NULL);
        if (fork() == 0) _exit(0);
        CHECK(wait(&status) > 0 && status == 0);
    }
    return 0;
}
