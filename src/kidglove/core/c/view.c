// The view of files in a sandbox that has no mounts: a table of the host's paths, which the supervisor enforces.
//
// The innermost entry that holds a path counts, and a path in none is absent. Each entry stands for a mount: nothing is
// moved or linked from one to another, and neither it nor a folder that leads to it can be removed. An alias shows
// another entry in its place, as the private folder does in /tmp. Landlock repeats the table, as far as it can say it.
#include "supervisor.h"
#if LINUX

// See core/plan.py.
enum access { CLOSED, NAME_ONLY, READABLE, PUBLIC, OPENABLE, WRITABLE, OWN, ALIAS, TEMPORARY };

static struct entry {
    char *path, *target;
    size_t size;
    enum access access;
} *entries;
static size_t entry_count;
static struct names turning_names; // those at which a path may pass into an alias, or out of one

bool has_view, resolves_every_path, filters_listings;

#define EACH_ENTRY(name) for (const struct entry *name = entries; name < entries + entry_count; name++)

static bool is_within(const char *path, const char *top, size_t size) {
    return !strncmp(path, top, size) && (!path[size] || path[size] == '/');
}

static void note_turning_name(const char *path) {
    turning_names.each = resized(turning_names.each, turning_names.count + 1, sizeof(char *));
    char *name = turning_names.each[turning_names.count++] = copy_of(path);
    *strchrnul(name, '/') = 0;
}

OPERATION(view) {
    has_view = true;
    resolves_every_path = arg[0].number;
    note_monitors(getppid(), FD(1));
    entries = resized(entries, count / 3, sizeof *entries);
    entry_count = 0;
    for (size_t at = 2; at < count; at += 3)
        entries[entry_count++] =
            (struct entry){copy_of(arg[at].text), copy_of(arg[at + 2].text), arg[at].size, FD(at + 1)};
    EACH_ENTRY(alias) {
        if (alias->access >= ALIAS) note_turning_name(strrchr(alias->path, '/') + 1);
        EACH_ENTRY(inner)
        if (alias->access == TEMPORARY && inner != alias && is_within(inner->path, alias->path, alias->size))
            note_turning_name(inner->path + alias->size + 1);
    }
    return 0;
}

static const struct entry *entry_of(const char *path) {
    const struct entry *best = NULL;
    EACH_ENTRY(each)
    if ((!best || each->size > best->size) && is_within(path, each->path, each->size)) best = each;
    return best;
}

// Whether it is an entry, or a folder on the way to one. With `is_shown`, a closed one does not count.
static bool leads_to_entry(const char *path, bool is_shown) {
    size_t size = strcmp(path, "/") ? strlen(path) : 0;
    EACH_ENTRY(each)
    if (each->size >= size && is_within(each->path, path, size) && !(is_shown && each->access == CLOSED)) return true;
    return false;
}

static bool is_shown(const struct entry *entry) { return entry && entry->access != CLOSED && entry->access < ALIAS; }

// By its text alone: false only if the kernel's own answer about the path is the right one, links aside.
bool needs_resolving(const char *path) {
    if (!has_view) return false;
    if (strstr(path, "..")) return true;
    if (*path == '/') return !is_shown(entry_of(path));
    for (size_t index = 0; index < turning_names.count; index++)
        if (strstr(path, turning_names.each[index])) return true;
    return false;
}

bool is_behind_alias(const char *path) {
    const struct entry *entry = entry_of(path);
    return entry && entry->access >= ALIAS && !(path[entry->size] && leads_to_entry(path, true));
}

// For a path that init itself is given. It lasts until the next call.
const char *without_alias(const char *path) {
    static char real[PATH_MAX];
    if (!is_behind_alias(path)) return path;
    snprintf(real, sizeof real, "%s%s", entry_of(path)->target, path + entry_of(path)->size);
    return real;
}

// How a command knows a path of a private temporary folder. False if it is in none.
bool with_alias(const char *path, char shown[PATH_MAX]) {
    EACH_ENTRY(each)
    if (each->access == TEMPORARY && is_within(path, each->target, strlen(each->target)))
        return snprintf(shown, PATH_MAX, "%s%s", each->path, path + strlen(each->target)) < PATH_MAX;
    return false;
}

static int move_to(struct place *place, const char *path) {
    release(&place->handle);
    place->handle = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    TRY(describe_place(place));
    snprintf(place->path, sizeof place->path, "%s", path);
    was_diverted = true;
    return 0;
}

bool is_top_of_alias(const char *path) {
    EACH_ENTRY(each)
    if (each->access == TEMPORARY && !strcmp(path, each->target)) return true;
    return false;
}

// From the top of a private temporary folder, `..` leads above the name that a command knows it by.
int leave_alias(struct place *place) {
    char shown[PATH_MAX];
    with_alias(place->path, shown);
    char *slash = strrchr(shown, '/');
    slash[slash == shown] = 0;
    return move_to(place, shown);
}

// For each name on a path's way. A workspace may lie in the host's /tmp, so its way leads out of the private one again.
int pass_alias(struct place *place) {
    static bool was_first_alias; // the name before this one
    bool undoes_it = was_first_alias && was_diverted;
    char shown[PATH_MAX];
    was_first_alias = false;
    EACH_ENTRY(each) {
        if (each->access < ALIAS || strcmp(place->path, each->path)) continue;
        was_first_alias = !was_diverted;
        return move_to(place, each->target);
    }
    if (!with_alias(place->path, shown) || is_behind_alias(shown)) return 0;
    TRY(move_to(place, shown));
    was_diverted = !undoes_it;
    return 0;
}

// User 0 owns the password file, and needs no capability to read it.
static bool is_public(const struct place *place, const struct entry *entry) {
    char path[sizeof place->path];
    struct stat status;
    if (place->handle >= 0 && !S_ISLNK(place->status.mode) && !(place->status.mode & S_IROTH)) return false;
    strcpy(path, place->path);
    for (char *slash; strcmp(entry->path, "/usr") && (slash = strrchr(path, '/')) >= path + entry->size;) {
        *slash = 0;
        if (stat(path, &status) || !(status.st_mode & S_IXOTH)) return false;
    }
    return true;
}

// The host's processes are absent, and so are its terminals.
static int access_in_kernels(const struct place *place, const struct entry *entry) {
    const char *rest = place->path + entry->size;
    bool is_numbered = *rest && rest[1] >= '0' && rest[1] <= '9';
    if (!strcmp(entry->path, "/proc") && is_numbered)
        return depth_of(atoi(rest + 1)) < 1 ? -1 : strstr(rest, "/net/") ? PUBLIC : OPENABLE;
    if (!strcmp(entry->path, "/dev/pts") && is_numbered)
        return place->handle >= 0 && is_own_terminal(atoi(rest + 1)) ? WRITABLE : -1;
    return entry->access;
}

static bool is_change(const struct place *place, const struct question *question) {
    if (question->kind == WRITE) return place->handle < 0 || question->flags & (O_ACCMODE | O_TRUNC);
    return question->kind >= MAKE && question->kind <= CHANGE;
}

// What lies in no entry: a folder that leads to one can be passed through, and lists only the names that do.
static int permit_outside(const struct place *place, const struct question *question, int error) {
    char folder[sizeof place->path];
    bool leads = leads_to_entry(place->path, true);
    if (!is_change(place, question)) {
        filters_listings |= leads && (question->kind == READ || question->kind == LIST);
        return leads && S_ISDIR(place->status.mode) ? 0 : refuse(error);
    }
    if (leads && question->kind >= MAKE && question->kind <= MAKE_LINK) return refuse(EEXIST);
    *strrchr(strcpy(folder, place->path), '/') = 0;
    return refuse(error == ENOENT && leads_to_entry(folder, true) ? EROFS : error);
}

// Whether the call may be made on that place. The errors are those that mounts would give.
int permit(const struct place *place, const struct question *question) {
    enum kind kind = question->kind;
    mode_t mode = place->status.mode;
    if (!has_view || place->is_substitute) return 0;
    bool is_nameless = *place->path != '/' || (starts_with(place->path, "/memfd:") && !place->status.links);
    if (is_nameless) return *place->path && place->parent < 0 ? 0 : refuse(ENAMETOOLONG); // such as a pipe
    const struct entry *entry = entry_of(place->path);
    bool is_top = entry && !place->path[entry->size], only_looks = kind == LOOK || kind >= UNJUDGED;
    if (entry && entry->access == CLOSED) return is_top && only_looks ? 0 : permit_outside(place, question, EACCES);
    int access = is_shown(entry) ? access_in_kernels(place, entry) : -1;
    if (access < 0 || (access == NAME_ONLY && !S_ISLNK(mode))) return permit_outside(place, question, ENOENT);
    bool is_kernels = !strcmp(place->path, "/proc") || !strcmp(place->path, "/dev/pts");
    filters_listings |= is_kernels && (kind == READ || kind == LIST);
    if (only_looks) return 0;
    if (kind == CONNECT) return is_top || access == OWN || is_live(place->path) ? 0 : refuse(EACCES);
    if (kind >= MAKE && kind <= MAKE_LINK && place->handle >= 0) return refuse(EEXIST);
    bool is_device = (S_ISCHR(mode) || S_ISBLK(mode)) && kind <= WRITE;
    if (is_device && access != OPENABLE && !starts_with(place->path, "/dev/pts/")) return refuse(EACCES);
    if (!is_change(place, question)) return access != PUBLIC || is_public(place, entry) ? 0 : refuse(EACCES);
    if (access < OPENABLE || (access == OPENABLE && kind != WRITE)) return refuse(EROFS);
    bool is_by_name = kind >= MAKE && kind <= RENAME;
    return is_by_name && (kind >= REMOVE || is_top) && leads_to_entry(place->path, false) ? refuse(EBUSY) : 0;
}

int permit_move(const struct place *source, const struct place *target, enum kind kind) {
    if (!has_view || (kind == LINK && source->handle < 0)) return 0;
    if (kind == LINK && target->handle >= 0 && !permit(target, &(struct question){.kind = LOOK})) return refuse(EEXIST);
    if (kind == LINK && S_ISDIR(source->status.mode)) return refuse(target->ends_in_slash ? ENOENT : EPERM);
    TRY(permit(target, &(struct question){.kind = LOOK}) < 0 ? permit(target, &(struct question){.kind = MAKE}) : 0);
    if (source->is_substitute || entry_of(source->path) != entry_of(target->path)) return refuse(EXDEV);
    TRY(permit(source, &(struct question){.kind = kind}));
    return permit(target, &(struct question){.kind = RENAME});
}

bool is_listed(const char *folder, const char *name) {
    char path[PATH_MAX + NAME_MAX + 2];
    const struct entry *entry = entry_of(folder);
    if (is_dots(name)) return true;
    if (!strcmp(folder, "/proc")) return !atoi(name) || depth_of(atoi(name)) > 0;
    if (!strcmp(folder, "/dev/pts")) return *name > '9' || is_own_terminal(atoi(name));
    snprintf(path, sizeof path, "%s/%s", strcmp(folder, "/") ? folder : "", name);
    return (is_shown(entry) && entry->access != NAME_ONLY) || leads_to_entry(path, true);
}

#else

const char *without_alias(const char *path) { return path; }

#endif
