// Copying a file to an overlay's upper layer, where the kernel's own way falls short. It parts a file from its other
// names, and it refuses one whose owner or group has no number in this user namespace.
//
// This runs in a confined helper with the caller's rights, so it can do nothing that a command could not.
#include "core.h"
#if LINUX

#include <dirent.h>

#define UNMAPPED 65534 // what such an owner or group reads as

struct names linked_tops;
int names_table = -1;

struct known_name {
    uint64_t inode;
    char *path;
};

bool is_awkward(const struct stat *status) {
    return !S_ISDIR(status->st_mode) &&
           (status->st_nlink > 1 || status->st_gid == UNMAPPED || status->st_uid == UNMAPPED);
}

static int by_inode(const void *one, const void *other) {
    uint64_t first = ((const struct known_name *)one)->inode, second = ((const struct known_name *)other)->inode;
    return (first > second) - (first < second);
}

static void list_files(const char *top, dev_t device, struct buffer *found) {
    struct stat status;
    DIR *listing = lstat(*top ? top : "/", &status) || status.st_dev != device ? NULL : opendir(*top ? top : "/");
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        char *path;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        must(asprintf(&path, "%s/%s", top, entry->d_name), "allocating");
        if (entry->d_type == DT_DIR) list_files(path, device, found), free(path);
        else append(found, &(struct known_name){entry->d_ino, path}, sizeof(struct known_name));
    }
    if (listing) closedir(listing);
}

// Pairs of an inode and a path, for the files that have several. A file of a lower layer cannot move without coming
// through here, so one search serves for as long as the sandbox runs.
static void fill_table(uint64_t just_parted) {
    BUFFER(found);
    BUFFER(table);
    struct stat status;
    for (size_t index = 0; index < linked_tops.count; index++)
        if (!stat(linked_tops.each[index], &status))
            list_files(linked_tops.each[index] + !strcmp(linked_tops.each[index], "/"), status.st_dev, &found);
    struct known_name *all = (struct known_name *)front(&found);
    size_t count = length(&found) / sizeof *all;
    if (count) qsort(all, count, sizeof *all, by_inode);
    for (size_t at = 0; at < count; at++) {
        bool has_twin =
            (at && all[at - 1].inode == all[at].inode) || (at + 1 < count && all[at + 1].inode == all[at].inode);
        if (has_twin || all[at].inode == just_parted)
            append(&table, &all[at].inode, sizeof all->inode), append(&table, all[at].path, strlen(all[at].path) + 1);
    }
    append(&table, &(char[sizeof all->inode + 1]){0}, sizeof all->inode + 1);
    write_all(names_table, front(&table), length(&table));
}

// With a `source`, the name becomes another of that file's. Without, it gets a copy. The folder keeps its times.
static int replace(int folder, const char *name, int source_folder, const char *source) {
    struct stat before;
    char draft[NAME_MAX + 1];
    TRY(fstat(folder, &before));
    random_name(draft, sizeof draft, "", ".kidglove");
    int result = source ? syscall(SYS_linkat, source_folder, source, folder, draft, 0, UNHEARD)
                        : copy_tree(folder, name, folder, draft, 0);
    if (!result) result = syscall(SYS_renameat2, folder, draft, folder, name, 0, UNHEARD);
    int code = errno;
    if (result) unlinkat(folder, draft, 0);
    syscall(SYS_utimensat, folder, ".", (struct timespec[]){before.st_atim, before.st_mtim}, 0, 0, UNHEARD);
    return result ? refuse(code) : 0;
}

static void join_names(int folder, const char *name, const struct stat *old) {
    BUFFER(table);
    if (!lseek(names_table, 0, SEEK_END)) fill_table(old->st_ino);
    if (lseek(names_table, 0, SEEK_SET) || read_all(names_table, &table, MAX_BUFFER) < 0) return;
    char *end = front(&table) + length(&table);
    for (char *at = front(&table), *next; at + sizeof(uint64_t) < end; at = next) {
        char *path = at + sizeof(uint64_t), *other;
        struct stat status;
        next = path + strnlen(path, end - path) + 1;
        if (memcmp(at, &(uint64_t){old->st_ino}, sizeof(uint64_t)) || lstat(path, &status) ||
            !is_same_file(&status, old))
            continue;
        SCOPED int holder = open_parent(AT_FDCWD, path, &other);
        replace(holder, other, folder, name);
    }
}

// Where this fails, the caller's own call fails too, and says why.
int copy_up(int folder, const char *name, const struct stat *old) {
    struct stat new;
    struct timespec times[] = {old->st_atim, old->st_mtim};
    int result = syscall(SYS_utimensat, folder, name, times, AT_SYMLINK_NOFOLLOW, 0, UNHEARD);
    bool is_anothers = result && errno == EPERM && old->st_uid == UNMAPPED && !faccessat(folder, name, W_OK, 0);
    if (result && (errno == EOVERFLOW || is_anothers)) result = replace(folder, name, -1, NULL);
    bool is_parted = !result && !fstatat(folder, name, &new, AT_SYMLINK_NOFOLLOW) && new.st_nlink < old->st_nlink;
    if (is_parted && names_table >= 0) join_names(folder, name, old);
    return result;
}

#endif
