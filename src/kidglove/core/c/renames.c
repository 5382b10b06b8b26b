// Letting commands rename a folder that comes from an overlay's lower layer, which the kernel refuses with EXDEV.
//
// Every rename waits for init. If it is of a folder on an overlay, a helper first rebuilds that folder in the upper
// layer. Then the call goes on, whatever happened, and the kernel alone decides it. This is no boundary: a command that
// slips past gets EXDEV.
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
    for (size_t index = 1; index < count && device_count < COUNT(devices); index++)
        if (!stat(arg[index].text, &status) && S_ISDIR(status.st_mode)) devices[device_count++] = status.st_dev;
    listener = listen_to_calls(&arg[0], true);
    return 0;
}

static struct call *first_call(void) { return (struct call *)front(&queue); }

static bool is_first_waiting(void) { return !syscall(SYS_ioctl, listener, IS_VALID, &first_call()->id); }

// The kernel carries the call out as if it had never been held.
static void resume(const struct call *call) {
    syscall(SYS_ioctl, listener, SEND, &(struct response){call->id, 0, 0, CONTINUE});
}

static unsigned flags_of(const struct call *call) { return call->number == SYS_renameat2 ? call->arguments[4] : 0; }

// The folder of the source (0) or of the target (1), and the name in it. The caller can change its path afterwards, so
// nothing may be permitted on the strength of it.
static int open_side(const struct call *call, int side, char path[PATH_MAX], char **name) {
    bool has_folders = call->number == SYS_renameat || call->number == SYS_renameat2;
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

static bool moves_a_folder(const struct call *call) {
    for (int side = 0; side < (flags_of(call) & EXCHANGE ? 2 : 1); side++) {
        char path[PATH_MAX], *name;
        struct stat status;
        SCOPED int parent = open_side(call, side, path, &name);
        // It may be missing, or the caller is another user's and cannot be read.
        if (parent < 0 || fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW)) return false;
        for (size_t index = 0; index < device_count && S_ISDIR(status.st_mode); index++)
            if (status.st_dev == devices[index]) return true;
    }
    return false;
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
    int parents[] = {open_side(call, 0, paths[0], &names[0]), open_side(call, 1, paths[1], &names[1])};
    // Only while the call still waits is its thread's id sure not to have passed to another.
    if (parents[0] >= 0 && parents[1] >= 0 && has_our_credentials(call->thread) && is_first_waiting())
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
        if (!(exempt = fork_helper(listener, 1))) help(first_call());
        if (exempt < 0) resume_first();
    }
}

void renames_want(void) { want(listener, POLLIN); }

void renames_advance(void) {
    if (!ready(listener)) return;
    for (int run = 0; run < LONGEST_RUN && poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) > 0; run++) {
        struct call call = {.heard = now()};
        if (syscall(SYS_ioctl, listener, RECEIVE, &call)) continue; // The caller has been interrupted since.
        if (moves_a_folder(&call)) append(&queue, &call, sizeof call);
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
