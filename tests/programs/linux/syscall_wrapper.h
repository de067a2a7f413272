// Interposes `syscall`, through which the library enters the kernel.
#pragma once
#include "check.h"

#include <stdarg.h>
#include <sys/syscall.h>

enum syscall_action { FORWARD_SYSCALL, FAIL_WITH_ENOMEM, RETURN_ZERO };

// The program defines this. It may change `arguments`.
static enum syscall_action on_syscall(long number, long *arguments);

long syscall(long number, ...) {
    static long (*next_syscall)(long, ...);
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (size_t i = 0; i < ARRAY_LENGTH(arguments); i++) arguments[i] = va_arg(list, long);
    va_end(list);
    if (!next_syscall) next_syscall = dlsym(RTLD_NEXT, "syscall");
    enum syscall_action action = on_syscall(number, arguments);
    if (action == FAIL_WITH_ENOMEM) return errno = ENOMEM, -1;
    if (action == RETURN_ZERO) return 0;
    return next_syscall(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}
