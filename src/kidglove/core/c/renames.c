// Letting commands rename a folder that comes from an overlay's lower layer, which the kernel refuses with EXDEV, and
// change the files there that it copies badly.
//
// Every rename waits for init, and where there may be such files, so does every call that changes one. If need be, a
// helper first rebuilds the folder in the upper layer, or copies the file there. Then the call goes on, whatever
// happened, and the kernel alone decides it. This is no boundary: a command that slips past gets the kernel's answer.
#include "core.h"
#if LINUX

#include <sys/uio.h>

#define LONGEST_RUN 32 // calls answered before the main loop has its turn

struct call {
    uint64_t id;
    uint32_t thread, flags;
    int32_t number;
    uint32_t architecture;
    uint64_t instruction, arguments[6]; // So far it is a struct seccomp_notif.
    double heard;
};

static int listener = -1;
static dev_t devices[32];
static size_t device_count;
static struct buffer queue; // of calls. The helper, which is `exempt`, serves the first.

// Once confined. It does nothing if the kernel is too old, or something around the sandbox listens already.
OPERATION(renames) {
    struct stat status;
    linked_tops.each = zeroed(count * sizeof(char *));
    for (size_t index = 1; index < count && device_count < COUNT(devices); index += 2) {
        if (stat(arg[index].text, &status) || !S_ISDIR(status.st_mode)) continue;
        devices[device_count++] = status.st_dev;
        if (arg[index + 1].number) linked_tops.each[linked_tops.count++] = copy_of(arg[index].text);
    }
    if (linked_tops.count) names_table = syscall(SYS_memfd_create, "names", 1 /* close on exec */);
    listener = listen_to_calls(&arg[0], true);
    return 0;
}

static struct call *first_call(void) { return (struct call *)front(&queue); }

static bool is_first_waiting(void) { return !syscall(SYS_ioctl, listener, IS_VALID, &first_call()->id); }

// The kernel carries the call out as if it had never been held.
static void resume(const struct call *call) {
    syscall(SYS_ioctl, listener, SEND, &(struct response){call->id, 0, 0, CONTINUE});
}

static bool is_among(int number, const int *numbers) {
    while (*numbers && *numbers != number) numbers++;
    return *numbers;
}

#ifndef SYS_rename // aarch64 has only the forms with a folder
#define SYS_rename SYS_renameat
#define SYS_link SYS_linkat
#endif

static bool is_rename(const struct call *call) {
    return is_among(call->number, (int[]){SYS_rename, SYS_renameat, SYS_renameat2, 0});
}

static unsigned flags_of(const struct call *call) { return call->number == SYS_renameat2 ? call->arguments[4] : 0; }

// The folder of the source (0) or of the target (1), and the name in it. The caller can change its path afterwards, so
// nothing may be permitted on the strength of it.
static int open_side(const struct call *call, int side, char path[PATH_MAX], char **name) {
    bool has_folders = is_among(call->number, (int[]){SYS_renameat, SYS_renameat2, SYS_openat, SYS_linkat, SYS_fchmodat,
                                                      NR_FCHMODAT2, SYS_fchownat, SYS_utimensat, 0});
    int folder = has_folders ? (int)call->arguments[2 * side] : AT_FDCWD;
    struct iovec theirs = {(void *)call->arguments[has_folders ? 2 * side + 1 : side], PATH_MAX};
    ssize_t size = process_vm_readv(call->thread, &(struct iovec){path, PATH_MAX}, 1, &theirs, 1, 0);
    if (size <= 0 || !*path || !memchr(path, 0, size)) return refuse(EFAULT);
    char link[32] = "cwd";
    if (folder != AT_FDCWD) snprintf(link, sizeof link, "fd/%d", folder);
    bool is_own_proc = starts_with(path, "/proc/self/");
    SCOPED int start = *path == '/' && !is_own_proc ? -1 : open_proc(call->thread, is_own_proc ? "." : link, O_PATH);
    return open_parent(start, is_own_proc ? path + strlen("/proc/self/") : path, name);
}

// A handle on the entry. It may be missing, or the caller is another user's and cannot be read.
static int open_entry(const struct call *call, int side, struct stat *status) {
    char path[PATH_MAX], *name;
    bool follows = !is_rename(call) && !is_among(call->number, (int[]){SYS_link, SYS_linkat, 0});
    SCOPED int parent = open_side(call, side, path, &name);
    int handle = parent < 0 ? -1 : openat(parent, name, O_PATH | O_CLOEXEC | (follows ? 0 : O_NOFOLLOW));
    if (handle >= 0 && fstat(handle, status)) release(&handle);
    return handle;
}

static bool needs_help(const struct call *call) {
    for (int side = 0; side < (flags_of(call) & EXCHANGE ? 2 : 1); side++) {
        struct stat status;
        SCOPED int handle = open_entry(call, side, &status);
        if (handle < 0) return false;
        if (names_table >= 0 && is_awkward(&status) && is_on(handle, OVERLAYFS)) return true;
        for (size_t index = 0; index < device_count && S_ISDIR(status.st_mode) && is_rename(call); index++)
            if (status.st_dev == devices[index]) return true;
    }
    return false;
}

static void copy_awkward(const struct call *call, int side) {
    char link[32], path[PATH_MAX] = "", *name;
    struct stat status;
    SCOPED int handle = open_entry(call, side, &status);
    snprintf(link, sizeof link, "/proc/self/fd/%d", handle);
    if (handle < 0 || !is_awkward(&status) || readlink(link, path, sizeof path - 1) < 0) return;
    SCOPED int folder = open_parent(AT_FDCWD, path, &name);
    if (is_first_waiting()) copy_up(folder, name, &status);
}

static bool has_our_credentials(pid_t thread) {
    static const char *const keys[] = {"\nUid:", "\nGid:", "\nGroups:", "\nCapEff:"};
    OWNED char *ours = copy_of(read_proc(getpid(), "status"));
    char *theirs = read_proc(thread, "status");
    for (size_t index = 0; index < COUNT(keys); index++) {
        char *one = strstr(ours, keys[index]), *other = strstr(theirs, keys[index]);
        if (!one || !other || strncmp(one, other, strcspn(one + 1, "\n") + 2)) return false;
    }
    return true;
}

// Whatever goes wrong, the caller learns of it from its own call.
static _Noreturn void help(const struct call *call) {
    char paths[2][PATH_MAX], *names[2];
    block_signals(true);
    listener = 0;
    names_table = names_table < 0 ? -1 : 1;
    if (!has_our_credentials(call->thread)) _exit(0);
    for (int side = 0; side < (flags_of(call) & EXCHANGE ? 2 : 1); side++) copy_awkward(call, side);
    if (!is_rename(call)) _exit(0);
    int parents[] = {open_side(call, 0, paths[0], &names[0]), open_side(call, 1, paths[1], &names[1])};
    struct stat status;
    SCOPED int source = open_entry(call, 0, &status);
    // Only while the call still waits is its thread's id sure not to have passed to another.
    if (parents[1] >= 0 && source >= 0 && (S_ISDIR(status.st_mode) || flags_of(call) & EXCHANGE) && is_first_waiting())
        rebuild(parents, names, flags_of(call), call->heard, is_first_waiting);
    _exit(0);
}

static void resume_first(void) {
    exempt = 0;
    resume(first_call());
    consume(&queue, sizeof(struct call));
}

static void start_helper(void) {
    while (length(&queue) && !exempt) {
        if (!(exempt = fork_helper(listener, GREATER(names_table, 1)))) help(first_call());
        if (exempt < 0) resume_first();
    }
}

void renames_want(void) { want(listener, POLLIN); }

void renames_advance(void) {
    if (!ready(listener)) return;
    for (int run = 0; run < LONGEST_RUN && poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) > 0; run++) {
        struct call call = {.heard = now()};
        if (syscall(SYS_ioctl, listener, RECEIVE, &call)) continue; // The caller has been interrupted since.
        if ((pid_t)call.thread != exempt && needs_help(&call)) append(&queue, &call, sizeof call);
        else resume(&call);
    }
    start_helper();
}

void renames_before_reaping(void) {
    if (!length(&queue) || !exempt) return;
    kill(exempt, SIGCONT); // A command may have stopped every process that it could.
    if (is_first_waiting()) return;
    // It gives up as soon as the tree is whole. The client may end the sandbox on hearing of the caller's end.
    SCOPED int helper = syscall(NR_PIDFD_OPEN, exempt, 0);
    for (double deadline = now() + 1; helper >= 0 && now() < deadline;)
        if (poll(&(struct pollfd){helper, POLLIN, 0}, 1, 100) > 0) return;
}

void renames_child_ended(pid_t pid) {
    if (!length(&queue) || pid != exempt) return;
    resume_first();
    start_helper();
}

#else

void renames_want(void) {}
void renames_advance(void) {}
void renames_before_reaping(void) {}
void renames_child_ended(UNUSED pid_t pid) {}

#endif
