// Linked into the sanitized core only, so that a report from any of its processes reaches the file REPORTS.
//
// The core has no environment and no standard error, closes every descriptor, and leaves the host's files behind. A
// shared mapping outlasts all that. An init that a runtime starts cannot open the file, so the shim speaks for it.
#include "core.h"

#include <sys/mman.h>

#define ROOM (1 << 20)

// sanitizers.py reads this.
static struct {
    uint64_t starts, used;
    char text[ROOM];
} *reports;

// With 2, the core cannot take a handler away. A small quarantine keeps init within the tests' memory limits.
const char *__asan_default_options(void) {
    return "detect_leaks=0:quarantine_size_mb=1:handle_segv=2:handle_sigbus=2:handle_sigfpe=2:handle_sigill=2";
}

const char *__ubsan_default_options(void) { return "print_stacktrace=1"; }

__attribute__((constructor)) static void map_reports(void) {
    SCOPED int file = open(REPORTS, O_RDWR | O_CLOEXEC);
    void *mapped = file < 0 ? MAP_FAILED : mmap(NULL, sizeof *reports, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) return;
    reports = mapped;
    __atomic_fetch_add(&reports->starts, 1, __ATOMIC_RELAXED);
}

// Both sanitizers call this with all that they print.
__attribute__((no_sanitize("address", "undefined"))) void __sanitizer_on_print(const char *text) {
    for (; reports && *text; text++) {
        uint64_t at = __atomic_fetch_add(&reports->used, 1, __ATOMIC_RELAXED);
        if (at < ROOM) reports->text[at] = *text;
    }
}

static bool has_said(const struct buffer *buffer, const char *words) {
    return memmem(front(buffer), length(buffer), words, strlen(words));
}

// The linker sends the shim's calls of `fill` here.
ssize_t __real_fill(struct buffer *, int fd, size_t most);
ssize_t __wrap_fill(struct buffer *buffer, int fd, size_t most) {
    static bool is_relaying;
    ssize_t size = __real_fill(buffer, fd, most);
    if (buffer != &complaints || size <= 0) return size;
    if (is_relaying) __sanitizer_on_print(front(buffer) + length(buffer) - size);
    else if ((is_relaying = has_said(buffer, "Sanitizer") || has_said(buffer, "runtime error:")))
        __sanitizer_on_print(front(buffer));
    return size;
}
