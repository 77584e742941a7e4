/* A file system that is slow, hangs or is full, for the paths that contain "faulty". Preload it.
 * The fault lasts while the file $FAULT exists. That file's name ends in "hang" or "full". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int has_fault(const char *kind) {
    const char *marker = getenv("FAULT");
    return marker && !strcmp(marker + strlen(marker) - 4, kind) && !access(marker, F_OK);
}

static void touch(const char *path) {
    while (strstr(path, "faulty") && has_fault("hang")) usleep(10000);
}

static int is_refused(int descriptor) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0) return 0;
    touch(path);
    return strstr(path, "faulty") && has_fault("full") && (errno = ENOSPC);
}

ssize_t write(int descriptor, const void *data, size_t size) {
    return is_refused(descriptor) ? -1 : REAL(write)(descriptor, data, size);
}

ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    return is_refused(descriptor) ? -1 : REAL(writev)(descriptor, parts, count);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return touch(path), REAL(open64)(path, flags, mode);
}

#define BY_PATH(name, Argument) \
    int name(const char *path, Argument argument) { return touch(path), REAL(name)(path, argument); }
struct stat64;
BY_PATH(stat64, struct stat64 *)
BY_PATH(lstat64, struct stat64 *)
BY_PATH(mkdir, mode_t)
