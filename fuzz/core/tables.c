// The supervisor's tables, and matching a path against them. The path is a sandbox's, and follows the first NUL pair.
#include "harness.h"

#include "judge.c"

#include <fnmatch.h>

// The C library's matcher is the reference, where a glob has nothing else that it would take for a wildcard.
static void check_glob(const char *glob, const char *name) {
    bool is_plain = *glob && !strpbrk(glob, "?[\\ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    if (is_plain && strlen(glob) < 24 && strlen(name) < 24)
        assert(glob_matches(glob, name, strlen(name)) == !fnmatch(glob, name, FNM_CASEFOLD));
}

TARGET {
    const char *gap = memmem(data, size, "\0\0", 2);
    if (!gap) return 0;
    OWNED char *path = as_text(gap + 2, data + size - gap - 2);
    if (read_tables((struct reader){(char *)data, (char *)gap}) < 0) return 0;
    int uses = uses_of(path);
    assert(is_live(path) || uses == SKIPS);
    assert(!(uses & ~(USES | SKIPS)));
    may_matter(path, ON_LOOK);
    for (size_t index = 0; index < tables[GLOBS].count; index += 2) check_glob(tables[GLOBS].fields[index].text, path);
    return 0;
}
