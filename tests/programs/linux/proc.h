// Readers of /proc/self.
#pragma once
#include "check.h"

#include <fcntl.h>

// Returns the integer that follows `field` in the first 8 KiB of `path`. It does not allocate.
static inline long read_proc_field(const char *path, const char *field) {
    char text[8192];
    int file = open(path, O_RDONLY);
    ssize_t length = read(file, text, sizeof text - 1);
    CHECK(length > 0 && close(file) == 0);
    text[length] = '\0';
    const char *match = strstr(text, field);
    CHECK(match);
    return atol(match + strlen(field));
}

static inline long read_status_field(const char *field) { return read_proc_field("/proc/self/status", field); }

static inline int count_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int line_count = 0;
    for (int byte; (byte = fgetc(maps)) != EOF;) line_count += byte == '\n';
    fclose(maps);
    return line_count;
}
