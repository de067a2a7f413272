// Plays 100 frames of about 2 ms and prints each one's time. On the pool, one takes 50 ms longer.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(void) {
    int (*owns)(const void *) = (int (*)(const void *))dlsym(RTLD_DEFAULT, "tinymemmgr_injected_owns");
    for (int frame = 0; frame < 100; frame++) {
        double start = now_ms();
        void *block = malloc(64);
        usleep(frame == 60 && owns && owns(block) ? 52000 : 2000);
        free(block);
        printf("frame %d: %.3f ms\n", frame, now_ms() - start);
    }
    return 0;
}
