// Listing, describing, making, moving and removing files for the client, where an image may have no program that could.
//
// Each call runs in a helper whose descriptors 0 and 1 are the request's stream. It goes from folder to folder by
// descriptor. The path that is shown for an entry is only sent, and never opened.
#include "core.h"

#include <dirent.h>
#include <sys/random.h>

#if LINUX
#include <sys/xattr.h>
#define FOR_SEARCH O_PATH
#else
#define FOR_SEARCH O_RDONLY
#endif
#ifdef __APPLE__
#define st_atim st_atimespec
#define st_mtim st_mtimespec
#endif

#define LABEL "user.e2b."
#define OLD_LABEL "user.kidglove.label." // which stored snapshots may hold
#define LARGEST_ACCOUNT_FILE (1 << 22)
#define MOST_LABELS (1 << 16) // bytes

const struct field *heir;

static int by_name(const void *one, const void *other) { return strcmp(*(char *const *)one, *(char *const *)other); }

// In order, without "." and "..".
int list_names(int folder, struct names *names) {
    int own = open_folder(folder, ".");
    DIR *listing = own < 0 ? NULL : fdopendir(own);
    if (!listing) return -1;
    size_t capacity = 0;
    free_names(names);
    for (struct dirent *entry; errno = 0, (entry = readdir(listing));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (names->count == capacity) names->each = resized(names->each, capacity = 2 * capacity + 16, sizeof(char *));
        names->each[names->count++] = copy_of(entry->d_name);
    }
    int code = errno;
    closedir(listing);
    if (names->count) qsort(names->each, names->count, sizeof(char *), by_name);
    return code ? refuse(code) : 0;
}

void free_names(struct names *names) {
    while (names->count) free_pointer(&names->each[--names->count]);
    free_pointer(&names->each);
    names->each = NULL;
}

int open_folder(int parent, const char *name) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

// Cuts `path` in two: it opens the folder, and points at the last name.
int open_parent(int start, char *path, char **name) {
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/';) path[--end] = 0;
    char *slash = strrchr(path, '/');
    *name = slash ? slash + 1 : path;
    if (slash) *slash = 0;
    return openat(start, !slash ? "." : *path ? path : "/", FOR_SEARCH | O_DIRECTORY | O_CLOEXEC);
}

// For an entry beside another. It is one name, with no slash.
void random_name(char *name, size_t size, const char *stem, const char *ending) {
    uint32_t number;
    must(getentropy(&number, sizeof number), "getentropy");
    snprintf(name, size, "%.200s.%08x%s", stem, number, ending);
}

// Returns the length to go back to.
size_t extend_shown(struct buffer *shown, const char *name) {
    size_t before = length(shown);
    if (before && front(shown)[before - 1] != '/') append(shown, "/", 1);
    append(shown, name, strlen(name));
    return before;
}

#if LINUX
// Calls `visit` with each label's whole name. A file that cannot have labels has none.
static int each_label(int file, int (*visit)(int file, const char *name, void *), void *context) {
    static char names[1 << 16];
    ssize_t size = flistxattr(file, names, sizeof names);
    for (char *name = names; name < names + GREATER(size, 0); name += strlen(name) + 1)
        if (starts_with(name, LABEL) || starts_with(name, OLD_LABEL)) TRY(visit(file, name, context));
    return 0;
}

// As lines of NAME=VALUE.
static int show_label(int file, const char *name, void *lines) {
    ssize_t size = fgetxattr(file, name, chunk, MOST_LABELS);
    if (size < 0 || memchr(chunk, 0, size) || memchr(chunk, '\n', size) || strchr(name, '\n')) return 0;
    if (length(lines) + strlen(name) + size > MOST_LABELS) return 0;
    name += strlen(starts_with(name, LABEL) ? LABEL : OLD_LABEL);
    append(lines, name, strlen(name));
    append(lines, "=", 1);
    append(lines, chunk, size);
    append(lines, "\n", 1);
    return 0;
}

static int copy_label(int file, const char *name, void *copy) {
    ssize_t size = fgetxattr(file, name, chunk, sizeof chunk);
    return size < 0 ? -1 : fsetxattr(*(int *)copy, name, chunk, size, 0);
}

static int remove_label(int file, const char *name, UNUSED void *nothing) { return fremovexattr(file, name); }

// The pairs are whole names and their values.
int replace_labels(int file, const struct record *pairs) {
    TRY(each_label(file, remove_label, NULL));
    for (const struct field *pair = pairs->fields; pair < pairs->fields + pairs->count; pair += 2)
        TRY(fsetxattr(file, pair[0].text, pair[1].text, pair[1].size, 0));
    return 0;
}
#else
#define each_label(file, visit, context) ((void)(file), 0)
int replace_labels(UNUSED int file, const struct record *pairs) { return pairs->count ? refuse(ENOTSUP) : 0; }
#endif

static void add_digits(struct buffer *entry, long long number) {
    char text[24];
    append(entry, text, snprintf(text, sizeof text, "%lld", number) + 1);
}

// The name that a file in the form of /etc/passwd gives an id, or else its digits.
void add_account_name(struct buffer *entry, const char *table, unsigned id) {
    char wanted[16];
    size_t digits = snprintf(wanted, sizeof wanted, "%u", id);
    for (const char *line = table; *line; line += strcspn(line, "\n"), line += !!*line) {
        size_t size = strcspn(line, ":\n");
        const char *third = line[size] == ':' ? line + size + 1 + strcspn(line + size + 1, ":\n") : "";
        if (*third != ':' || strcspn(third + 1, ":\r\n") != digits || !starts_with(third + 1, wanted)) continue;
        append(entry, line, LESSER(size, 256));
        append(entry, "", 1);
        return;
    }
    add_digits(entry, id);
}

static const char *account_file(int which) {
    static struct buffer tables[2];
    if (!tables[which].data) {
        SCOPED int file = open_regular(AT_FDCWD, which ? "/etc/group" : "/etc/passwd", O_RDONLY);
        if (file >= 0) read_all(file, &tables[which], LARGEST_ACCOUNT_FILE);
        append(&tables[which], "", 0);
    }
    return front(&tables[which]);
}

// Where a link leads in the end, or nothing.
static void add_destination(struct buffer *entry, UNUSED int folder, UNUSED const char *name) {
#if LINUX
    char handle[32], path[PATH_MAX];
    SCOPED int file = openat(folder, name, O_PATH | O_CLOEXEC);
    snprintf(handle, sizeof handle, "/proc/self/fd/%d", file);
    ssize_t size = file < 0 ? 0 : readlink(handle, path, sizeof path);
    if (size > 0 && *path == '/') append(entry, path, size);
#else
    (void)entry;
#endif
}

// Eleven fields, each ended by a NUL: change, path, mode, the mode that a link leads to, size, time, owner, group,
// link, labels, and the path that a link leads to. A change is reported even if its file has gone.
int describe(int folder, const char *name, const struct buffer *shown, const char *change) {
    BUFFER(entry);
    struct stat status = {0}, behind = {0};
    char link[PATH_MAX] = "";
    bool exists = !fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW);
    if (!exists && !*change) return -1;
    if (S_ISLNK(status.st_mode) && readlinkat(folder, name, link, sizeof link - 1) >= 0)
        fstatat(folder, name, &behind, 0);
    append(&entry, change, strlen(change) + 1);
    append(&entry, front(shown), length(shown));
    append(&entry, "", 1);
    add_digits(&entry, status.st_mode);
    add_digits(&entry, behind.st_mode);
    add_digits(&entry, status.st_size);
    add_digits(&entry, GREATER(LESSER(status.st_mtim.tv_sec, 9000000000), 0) * 1000000000LL + status.st_mtim.tv_nsec);
    for (int which = 0; which < 2; which++)
        exists ? add_account_name(&entry, account_file(which), which ? status.st_gid : status.st_uid)
               : append(&entry, "", 1);
    append(&entry, link, strlen(link) + 1);
    if (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) {
        SCOPED int file = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
        TRY(each_label(file, show_label, &entry));
    }
    append(&entry, "", 1);
    if (behind.st_mode) add_destination(&entry, folder, name);
    append(&entry, "", 1);
    return reply(STDOUT, front(&entry), length(&entry));
}

static int describe_path(const char *path) {
    BUFFER(shown);
    extend_shown(&shown, path);
    return describe(AT_FDCWD, path, &shown, "");
}

int call_stat(struct request *request) { return describe_path(request->arg[PATH].text); }

static int list_tree(int folder, struct buffer *shown, int64_t depth) {
    NAMES(names);
    TRY(list_names(folder, &names));
    for (size_t index = 0; index < names.count; index++) {
        size_t before = extend_shown(shown, names.each[index]);
        int result = describe(folder, names.each[index], shown, "");
        SCOPED int inner = result < 0 || depth <= 1 ? -1 : open_folder(folder, names.each[index]);
        if (depth > 1 && result >= 0) result = inner < 0 ? -1 : list_tree(inner, shown, depth - 1);
        if (result < 0 && errno != ENOENT && errno != EACCES && errno != EPERM && errno != ENOTDIR && errno != ELOOP)
            return -1;
        shown->end = shown->start + before;
    }
    return 0;
}

int call_list(struct request *request) {
    BUFFER(shown);
    SCOPED int folder = open(request->arg[PATH].text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TRY(folder);
    extend_shown(&shown, request->arg[PATH].text);
    return list_tree(folder, &shown, LESSER(request->arg[AMOUNT].number, DEEPEST));
}

static int as_heir_again(int result) {
    int code = errno;
    must(seteuid(heir[0].number), "changing user");
    return result < 0 ? refuse(code) : result;
}

// After a refusal: root makes what the user can see is missing, and gives it away. It returns a descriptor.
int create_for_heir(const char *path, bool is_folder) {
    if (!heir || errno != EACCES) return -1;
    if (!lstat(path, &(struct stat){0}) || errno != ENOENT) return refuse(EACCES);
    TRY(seteuid(0));
    int made = !is_folder          ? open_regular(AT_FDCWD, path, O_WRONLY | O_CREAT | O_EXCL)
               : mkdir(path, 0777) ? -1
                                   : open_folder(AT_FDCWD, path);
    if (made >= 0 && fchown(made, heir[0].number, heir[1].number)) release(&made);
    return as_heir_again(made);
}

static int make_folder(const char *path) {
    if (!mkdir(path, 0777)) return 0;
    SCOPED int made = create_for_heir(path, true);
    return LESSER(made, 0);
}

int make_folders_above(char *path) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/')) && slash[strspn(slash, "/")];) {
        *slash = 0;
        int result = access(path, F_OK) ? make_folder(path) : 0;
        *slash = '/';
        if (result < 0 && errno != EEXIST) return -1;
    }
    return 0;
}

int call_make_folder(struct request *request) {
    char *path = request->arg[PATH].text;
    struct stat status;
    if (!lstat(path, &status) && (stat(path, &status) || !S_ISDIR(status.st_mode))) return refuse(ENOTDIR);
    TRY(make_folders_above(path));
    TRY(make_folder(path));
    return describe_path(path);
}

int call_make_link(struct request *request) {
    TRY(make_folders_above(request->arg[PATH].text));
    return symlink(request->arg[DESTINATION].text, request->arg[PATH].text);
}

int call_change_mode(struct request *request) { return chmod(request->arg[PATH].text, request->arg[AMOUNT].number); }

// Calls `visit` for all that is beneath an entry, deepest first, and then for the entry. What has gone is passed over.
static int walk(int parent, const char *name, int depth, int (*visit)(int, const char *, bool, struct field *),
                struct field *arg) {
    struct stat status;
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW)) return errno == ENOENT ? 0 : -1;
    if (S_ISDIR(status.st_mode)) {
        NAMES(names);
        SCOPED int folder = depth < DEEPEST ? open_folder(parent, name) : refuse(ELOOP);
        TRY(folder);
        TRY(list_names(folder, &names));
        for (size_t index = 0; index < names.count; index++)
            TRY(walk(folder, names.each[index], depth + 1, visit, arg));
    }
    return visit(parent, name, S_ISDIR(status.st_mode), arg) && errno != ENOENT ? -1 : 0;
}

static int remove_entry(int parent, const char *name, bool is_folder, UNUSED struct field *arg) {
    struct stat status;
    int flags = is_folder ? AT_REMOVEDIR : 0;
    if (!unlinkat(parent, name, flags)) return 0;
    if (!heir || errno != EACCES) return -1;
    // What root has made for the user, root removes.
    TRY(fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW));
    TRY(status.st_uid == heir[0].number ? seteuid(0) : refuse(EACCES));
    return as_heir_again(unlinkat(parent, name, flags));
}

static int give_entry(int parent, const char *name, UNUSED bool is_folder, struct field *arg) {
    return fchownat(parent, name, arg[0].number, arg[1].number, AT_SYMLINK_NOFOLLOW);
}

int call_remove(struct request *request) { return walk(AT_FDCWD, request->arg[PATH].text, 0, remove_entry, NULL); }

// Make the folder if need be. If an owner is given, all that is in it becomes theirs.
int call_make_home(struct request *request) {
    char *path = request->arg[PATH].text;
    struct stat status;
    TRY(make_folders_above(path));
    if (stat(path, &status) || !S_ISDIR(status.st_mode)) TRY(mkdir(path, 0777));
    return request->list.count ? walk(AT_FDCWD, path, 0, give_entry, request->list.fields) : 0;
}

int copy_tree(int parent, const char *name, int new_parent, const char *new_name, int depth) {
    struct stat status;
    TRY(fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW));
    if (S_ISLNK(status.st_mode)) {
        ssize_t size = readlinkat(parent, name, chunk, sizeof chunk - 1);
        TRY(size);
        chunk[size] = 0;
        return symlinkat(chunk, new_parent, new_name);
    }
    bool is_folder = S_ISDIR(status.st_mode);
    if (is_folder) TRY(depth < DEEPEST ? mkdirat(new_parent, new_name, 0700) : refuse(ELOOP));
    SCOPED int old = is_folder ? open_folder(parent, name) : open_regular(parent, name, O_RDONLY | O_NOFOLLOW);
    TRY(old);
    SCOPED int new =
        is_folder ? open_folder(new_parent, new_name) : open_regular(new_parent, new_name, O_WRONLY | O_CREAT | O_EXCL);
    TRY(new);
    NAMES(names);
    if (is_folder) TRY(list_names(old, &names));
    for (size_t index = 0; index < names.count; index++)
        TRY(copy_tree(old, names.each[index], new, names.each[index], depth + 1));
    for (ssize_t size; !is_folder && (size = read(old, chunk, sizeof chunk));)
        TRY(size < 0 ? -1 : write_all(new, chunk, size));
    TRY(each_label(old, copy_label, &new));
    TRY(fchmod(new, status.st_mode & 01777));
    return futimens(new, (struct timespec[]){status.st_atim, status.st_mtim});
}

// Whether `folder` is that one, or lies beneath it.
static bool is_within(int folder, const struct stat *top) {
    struct stat here, below = {0};
    SCOPED int at = openat(folder, ".", FOR_SEARCH | O_CLOEXEC);
    while (at >= 0 && !fstat(at, &here) && !is_same_file(&here, &below)) {
        SCOPED int left = at;
        at = openat(left, "..", FOR_SEARCH | O_CLOEXEC);
        if (is_same_file(&here, top)) return true;
        below = here;
    }
    return false;
}

// /tmp and the home are different file systems. The source goes only once its copy is in place.
static int move_across(char *source, char *destination, const struct stat *status) {
    char *name, *new_name, draft[NAME_MAX + 1];
    SCOPED int parent = open_parent(AT_FDCWD, source, &name),
               new_parent = open_parent(AT_FDCWD, destination, &new_name);
    TRY(LESSER(parent, new_parent));
    if (is_within(new_parent, status)) return refuse(EINVAL);
    if (faccessat(parent, ".", W_OK, 0)) return refuse(EACCES);
    random_name(draft, sizeof draft, ".moving", "");
    if (copy_tree(parent, name, new_parent, draft, 0) || renameat(new_parent, draft, new_parent, new_name)) {
        int code = errno;
        walk(new_parent, draft, 0, remove_entry, NULL);
        return refuse(code);
    }
    return walk(parent, name, 0, remove_entry, NULL);
}

int call_move(struct request *request) {
    char *source = request->arg[PATH].text, *destination = request->arg[DESTINATION].text;
    OWNED char *to_cut = copy_of(destination);
    struct stat status;
    TRY(lstat(source, &status));
    TRY(make_folders_above(destination));
    if (rename(source, destination)) TRY(errno == EXDEV ? move_across(source, to_cut, &status) : -1);
    return describe_path(destination);
}
