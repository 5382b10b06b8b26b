// Replacing a folder on an overlay with an equal one that lies wholly in the upper layer, and so can be renamed.
//
// This runs in a confined helper with the caller's user, groups and capabilities. It goes by descriptor and follows no
// link. First every file is copied up where it is, which takes the time and the disk and changes nothing that shows.
// Then each folder, deepest first, has its entries moved to a twin that takes its place. So at most one folder is ever
// incomplete, briefly, and every file always has a name.
#include "core.h"
#if LINUX

#include <search.h>
#include <sys/un.h>
#include <sys/xattr.h>

#define DEEPEST_REBUILT 200
#define SWEEPS 8
#define LONGEST_WAIT 30

// An entry, by the names that lead to it from the folder that holds the tree.
struct trail {
    const struct trail *above;
    const char *name;
};

// For a file with several names: where the first one was found.
struct first_name {
    struct stat status;
    struct names path;
};

static bool (*is_wanted)(void);
static void *first_names;
static int top;

static int rename_at(int from, const char *name, int to, const char *new_name, unsigned flags) {
    return syscall(SYS_renameat2, from, name, to, new_name, flags, UNHEARD);
}

static bool is_open_to_us(int folder) { return !faccessat(folder, ".", W_OK | X_OK, 0); }

static int move_entry(const char *name, int from, int to) {
    struct stat status;
    if (!rename_at(from, name, to, name, NO_REPLACE) || errno == ENOENT)
        return 0; // It may have been removed meanwhile.
    if (errno != EACCES && errno != EPERM) return -1;
    // Only a writable folder can be given another parent.
    SCOPED int folder = open_folder(from, name);
    TRY(fstat(folder, &status));
    TRY(fchmod(folder, status.st_mode | S_IWUSR));
    int result = rename_at(from, name, to, name, NO_REPLACE), code = errno;
    fchmod(folder, status.st_mode);
    return result ? refuse(code) : 0;
}

// With `is_undoing`, an entry whose name has been taken stays where it is.
static int move_entries(int from, int to, bool is_undoing) {
    NAMES(names);
    TRY(list_names(from, &names));
    for (size_t index = 0; index < names.count; index++)
        if (move_entry(names.each[index], from, to) < 0 && !is_undoing) return -1;
    return 0;
}

static int make_alike(int twin, int folder, const struct stat *before) {
    static char names[1 << 16];
    struct stat status;
    TRY(fstat(twin, &status));
    if (status.st_uid != before->st_uid || status.st_gid != before->st_gid) {
        TRY(fchown(twin, before->st_uid, before->st_gid));
        TRY(fstat(twin, &status)); // Where there is one user, that call only pretends.
        if (status.st_uid != before->st_uid || status.st_gid != before->st_gid) return refuse(EPERM);
    }
    ssize_t size = flistxattr(twin, names, sizeof names);
    TRY(size);
    for (char *inherited = names; inherited < names + size; inherited += strlen(inherited) + 1)
        if (starts_with(inherited, "system.posix_acl")) TRY(fremovexattr(twin, inherited));
    TRY(size = flistxattr(folder, names, sizeof names));
    for (char *name = names; name < names + size; name += strlen(name) + 1) {
        if (starts_with(name, "security.")) continue; // Labels are the kernel's to give.
        ssize_t value = fgetxattr(folder, name, chunk, sizeof chunk);
        TRY(value < 0 ? -1 : fsetxattr(twin, name, chunk, value, 0));
    }
    TRY(fstat(folder, &status));
    return fchmod(twin, status.st_mode);
}

// `folder` becomes the twin that now has its name and entries. Or they are put back, and this fails.
static int replace(int parent, const char *name, int *folder, const struct stat *before) {
    char spare[NAME_MAX + 1];
    random_name(spare, sizeof spare, name, ".kidglove");
    TRY(mkdirat(parent, spare, 0700));
    SCOPED int twin = open_folder(parent, spare);
    bool is_alike = twin >= 0 && !make_alike(twin, *folder, before);
    // Another process may be adding entries.
    for (int sweep = 0; is_alike && sweep < SWEEPS && !move_entries(*folder, twin, false); sweep++) {
        if (!rename_at(parent, spare, parent, name, 0)) return dup3(twin, *folder, O_CLOEXEC);
        if (errno != ENOTEMPTY) break;
    }
    move_entries(twin, *folder, true);
    unlinkat(parent, spare, AT_REMOVEDIR);
    return -1;
}

static int by_identity(const void *one, const void *other) {
    const struct stat *first = one, *second = other;
    if (first->st_dev != second->st_dev) return first->st_dev < second->st_dev ? -1 : 1;
    return (first->st_ino > second->st_ino) - (first->st_ino < second->st_ino);
}

// Copying up parts a file from its other names. 1 if this name has been joined to the first one again.
static int link_again(const struct first_name *first, int folder, const char *name, const struct stat *status) {
    struct stat copy;
    char spare[NAME_MAX + 1];
    SCOPED int holder = dup(top);
    for (size_t left = first->path.count - 1; left; left--) {
        SCOPED int above = holder;
        holder = openat(above, first->path.each[left], O_PATH | O_DIRECTORY | O_NOFOLLOW);
    }
    if (fstatat(holder, first->path.each[0], &copy, AT_SYMLINK_NOFOLLOW) || is_same_file(&copy, status)) return 0;
    if (copy.st_mode != status->st_mode || copy.st_size != status->st_size ||
        memcmp(&copy.st_mtim, &status->st_mtim, sizeof copy.st_mtim))
        return 0;
    random_name(spare, sizeof spare, "", ".kidglove");
    if (syscall(SYS_linkat, holder, first->path.each[0], folder, spare, 0, UNHEARD)) return 0;
    if (!rename_at(folder, spare, folder, name, 0)) return 1;
    unlinkat(folder, spare, 0);
    return -1;
}

static int copy_entry(int folder, const struct trail *trail, const struct stat *status) {
    struct first_name **known = status->st_nlink > 1 ? tfind(status, &first_names, by_identity) : NULL;
    int linked = known ? link_again(*known, folder, trail->name, status) : 0;
    if (linked) return linked;
    if (status->st_nlink > 1 && !known) {
        struct first_name *first = zeroed(sizeof *first);
        first->status = *status;
        for (const struct trail *each = trail; each; each = each->above) {
            first->path.each = resized(first->path.each, first->path.count + 1, sizeof(char *));
            first->path.each[first->path.count++] = copy_of(each->name);
        }
        if (!tsearch(first, &first_names, by_identity)) return -1;
    }
    // If it is another user's, moving it will copy it, if that can be done.
    int result = copy_up(folder, trail->name, status);
    return result && errno != EPERM && errno != EACCES ? -1 : 0;
}

static int walk(int parent, const struct trail *trail, int depth, bool is_replacing);

static int walk_entries(int folder, const struct trail *trail, int depth, bool is_replacing) {
    NAMES(names);
    TRY(list_names(folder, &names));
    for (size_t index = 0; index < names.count; index++) {
        struct trail next = {trail, names.each[index]};
        struct stat status;
        if (fstatat(folder, next.name, &status, AT_SYMLINK_NOFOLLOW)) TRY(errno == ENOENT ? 0 : -1);
        else if (S_ISDIR(status.st_mode)) TRY(walk(folder, &next, depth + 1, is_replacing));
        else if (!is_replacing) TRY(is_wanted() ? copy_entry(folder, &next, &status) : -1);
    }
    return 0;
}

static int walk(int parent, const struct trail *trail, int depth, bool is_replacing) {
    struct stat before, after;
    SCOPED int folder = depth < DEEPEST_REBUILT ? open_folder(parent, trail->name) : -1;
    TRY(fstat(folder, &before));
    bool is_closed = !is_open_to_us(folder);
    if (is_closed) TRY(fchmod(folder, before.st_mode | S_IRWXU));
    int result = walk_entries(folder, trail, depth, is_replacing);
    if (!result && is_replacing) result = is_wanted() ? replace(parent, trail->name, &folder, &before) : -1;
    if (is_closed) fchmod(folder, before.st_mode);
    if (!fstat(folder, &after) && memcmp(&after.st_mtim, &before.st_mtim, sizeof after.st_mtim))
        futimens(folder, (struct timespec[]){before.st_atim, before.st_mtim});
    return result;
}

// Ask the kernel, by a rename onto a folder that is not empty. It checks rights and layers before that.
static bool is_stuck(int parent, const char *name) {
    struct stat status;
    char obstacle[NAME_MAX + 1];
    random_name(obstacle, sizeof obstacle, "", ".kidglove");
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISDIR(status.st_mode) ||
        mkdirat(parent, obstacle, 0700))
        return false;
    SCOPED int inside = open_folder(parent, obstacle);
    bool is_filled = !symlinkat(".", inside, obstacle),
         has_moved = is_filled && !rename_at(parent, name, parent, obstacle, 0);
    bool is_refused = is_filled && !has_moved && errno == EXDEV;
    if (has_moved) { // Something had emptied the obstacle.
        rename_at(parent, obstacle, parent, name, NO_REPLACE);
        return false;
    }
    unlinkat(inside, obstacle, 0);
    unlinkat(parent, obstacle, AT_REMOVEDIR);
    return is_refused;
}

static bool has_room(int parent, const char *name, unsigned flags) {
    NAMES(names);
    struct stat status;
    if (!is_open_to_us(parent)) return false;
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW)) return errno == ENOENT && !(flags & EXCHANGE);
    if (flags) return flags == EXCHANGE;
    SCOPED int folder = open_folder(parent, name);
    return !list_names(folder, &names) && !names.count;
}

// Inits that share a sandbox share its abstract sockets, whose names are freed when their process ends. A command can
// take the name too. So the deadline counts from the call, and a queue of calls waits only once.
static int take_turn(double deadline) {
    struct sockaddr_un name = {AF_UNIX, "\0kidglove-rebuilding"};
    int turn = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (turn >= 0 && bind(turn, (struct sockaddr *)&name,
                             offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name.sun_path + 1))) {
        if (errno != EADDRINUSE || now() > deadline || !is_wanted()) release(&turn);
        nap(0.005);
    }
    return turn;
}

// The kernel writes blanks and backslashes in octal. "/" becomes empty, so that a further name can follow any path.
static char *unescaped(char *field) {
    char *to = field;
    for (char *at = field; *at; at++) {
        bool is_escape = *at == '\\' && strspn(at + 1, "01234567") >= 3;
        *to++ = is_escape ? (at[1] & 3) << 6 | (at[2] & 7) << 3 | (at[3] & 7) : *at;
        at += 3 * is_escape;
    }
    to[to == field + 1 && *field == '/' ? -1 : 0] = 0;
    return field;
}

// From the text of a mountinfo file, which is cut up where it lies.
size_t parse_mounts(char *text, struct mount **mounts) {
    size_t count = 0;
    for (char *line; (line = strsep(&text, "\n"));) {
        char *field[5];
        for (size_t index = 0; index < COUNT(field); index++) field[index] = strsep(&line, " ");
        if (!field[4]) continue;
        *mounts = resized(*mounts, count + 1, sizeof **mounts);
        (*mounts)[count++] = (struct mount){strtoull(field[0], NULL, 10), strtoull(field[1], NULL, 10), field[2],
                                            unescaped(field[3]), unescaped(field[4])};
    }
    return count;
}

// An entry by its filesystem and its path from that filesystem's own root, which is the same through every mount of it.
// It is only compared, and never opened. NULL if the mount is not listed.
static char *location(const struct mount *mounts, size_t count, uint64_t id, const char *path, const char *name) {
    char *text;
    for (const struct mount *each = mounts; each < mounts + count; each++) {
        if (each->id != id || !starts_with(path, each->point)) continue;
        must(asprintf(&text, "%s:%s%s/%s%s", each->device, each->root, path + strlen(each->point), name,
                      *name ? "/" : ""),
             "allocating");
        return text;
    }
    return NULL;
}

static int read_mounts(pid_t pid, struct buffer *text, struct mount **mounts) {
    SCOPED int file = open_proc(pid, "mountinfo", O_RDONLY);
    TRY(read_all(file, text, MAX_BUFFER));
    return length(text) ? (int)parse_mounts(front(text), mounts) : -1;
}

// An init that joined a sandbox has mounts of its own. Replacing a folder would detach the first init's from it.
static bool holds_mount_point(pid_t pid, char *const locations[2]) {
    BUFFER(text);
    OWNED struct mount *mounts = NULL;
    int count = read_mounts(pid, &text, &mounts);
    for (int index = 0; index < count; index++) {
        OWNED char *point = location(mounts, count, mounts[index].parent, mounts[index].point, "");
        if (point && (starts_with(point, locations[0]) || starts_with(point, locations[1]))) return true;
    }
    return count < 0;
}

// Fails unless both are in one mount.
static int locate(const int parents[2], char *const names[2], char *locations[2]) {
    BUFFER(text);
    OWNED struct mount *mounts = NULL;
    struct kernel_statx status[2];
    int count = read_mounts(getpid(), &text, &mounts);
    TRY(count);
    for (int side = 0; side < 2; side++) {
        char link[32], path[PATH_MAX] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", parents[side]);
        TRY(readlink(link, path, sizeof path - 1));
        TRY(syscall(SYS_statx, parents[side], "", AT_EMPTY_PATH, WITH_MOUNT_ID, &status[side]));
        locations[side] = location(mounts, count, status[side].mount, strcmp(path, "/") ? path : "", names[side]);
        if (!locations[side] || !*names[side] || !strcmp(names[side], ".") || !strcmp(names[side], "..")) return -1;
    }
    return status[0].mount == status[1].mount ? 0 : -1;
}

// Rebuild what stands in the way of this rename, unless it would fail anyway.
void rebuild(const int parents[2], char *const names[2], unsigned flags, double heard, bool (*caller_waits)(void)) {
    char *locations[2];
    is_wanted = caller_waits;
    SCOPED int turn = take_turn(heard + LONGEST_WAIT);
    if (turn < 0 || locate(parents, names, locations) < 0) return;
    if (starts_with(locations[0], locations[1]) || starts_with(locations[1], locations[0])) return;
    if (!has_room(parents[1], names[1], flags)) return;
    bool stuck[] = {is_stuck(parents[0], names[0]), flags & EXCHANGE && is_stuck(parents[1], names[1])};
    if (!(stuck[0] || stuck[1]) || holds_mount_point(getpid(), locations) || holds_mount_point(1, locations)) return;
    for (int side = 0; side < 2; side++) {
        struct trail trail = {NULL, names[side]};
        top = parents[side];
        first_names = NULL;
        if (stuck[side] && (walk(top, &trail, 0, false) < 0 || walk(top, &trail, 0, true) < 0)) return;
    }
}

static bool always(void) { return true; }

// For a VM's file server, which makes the rename itself.
OPERATION(rebuild) {
    rebuild((int[]){FD(0), FD(2)}, (char *[]){arg[1].text, arg[3].text}, FD(4), now(), always);
    return 0;
}

#endif
