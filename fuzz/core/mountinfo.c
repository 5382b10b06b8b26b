// The table of mounts, in which a command may have chosen the paths.
#include "harness.h"

#include "rebuild.c"

// A path that is escaped as the kernel does it comes back as it was.
static void check_path(const char *path) {
    BUFFER(line);
    OWNED struct mount *mounts = NULL;
    append(&line, "7 1 0:5 / /", 11);
    for (const char *at = path; *at; at++) {
        char escape[5];
        if (strchr(" \t\n\\", *at)) append(&line, escape, snprintf(escape, sizeof escape, "\\%03o", *at));
        else append(&line, at, 1);
    }
    append(&line, " rw - tmpfs none rw\n", 20);
    assert(parse_mounts(front(&line), &mounts) == 1 && mounts->id == 7 && !*mounts->root);
    assert(!strcmp(mounts->point + !!*path, path));
}

TARGET {
    OWNED char *text = as_text(data, size);
    OWNED struct mount *mounts = NULL;
    check_path(text);
    size_t count = parse_mounts(text, &mounts);
    for (size_t index = 0; index < count; index++) {
        free(location(mounts, count, mounts[index].parent, mounts[index].point, ""));
        OWNED char *own = location(mounts, count, mounts[index].id, mounts[index].point, "name");
        assert(own);
    }
    return 0;
}
