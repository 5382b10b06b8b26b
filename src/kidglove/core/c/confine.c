// Operations on this process: namespaces, privileges, Landlock and seccomp.
#include "core.h"
#if LINUX

OPERATION(unshare) { return unshare(FD(0)); }

OPERATION(enter) { return setns(FD(0), 0); }

// Should its parent be killed, it ends by itself and lets go of their descriptors.
static int linger(UNUSED void *nothing) { return syscall(SYS_nanosleep, &(struct timespec){5, 0}, NULL); }

static int map_ids(pid_t pid, struct field *arg) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", pid);
    SCOPED int folder = open(path, O_PATH | O_CLOEXEC);
    TRY(folder);
    for (int index = 1; index <= 2; index++) {
        SCOPED int map = openat(folder, index == 1 ? "uid_map" : "gid_map", O_WRONLY | O_CLOEXEC);
        TRY(map);
        TRY(write_all(map, arg[index].text, arg[index].size));
    }
    return set_name(arg[0].text, openat(folder, "ns/user", O_RDONLY | O_CLOEXEC));
}

// A namespace can only be born with a process. This one shares our memory, to spare a fork, and only waits.
OPERATION(user_namespace) {
    static _Alignas(16) char stack[1 << 16];
    pid_t pid = clone(linger, stack + sizeof stack, CLONE_VM | CLONE_NEWUSER | SIGCHLD, NULL);
    TRY(pid);
    int result = map_ids(pid, arg), code = errno;
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    return result < 0 ? refuse(code) : 0;
}

OPERATION(host_name) { return sethostname(arg[0].text, arg[0].size); }

OPERATION(prctl) { return prctl(FD(0), arg[1].number, 0L, 0L, 0L); }

OPERATION(umask) { return umask(FD(0)); }

OPERATION(raise_files) {
    struct rlimit limit;
    TRY(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max = LESSER(limit.rlim_max, (rlim_t)arg[0].number);
    return setrlimit(RLIMIT_NOFILE, &limit);
}

OPERATION(processors) {
    uint64_t set[128] = {0};
    for (size_t index = 0; index < count; index++) {
        uint64_t processor = arg[index].number;
        if (processor / 64 >= COUNT(set)) return refuse(EINVAL);
        set[processor / 64] |= 1ULL << processor % 64;
    }
    return syscall(SYS_sched_setaffinity, 0, sizeof set, set);
}

// New files belong to this user and group, while root's powers are kept.
OPERATION(create_as) {
    struct capabilities held[2];
    TRY(syscall(SYS_capget, OF_THIS_THREAD, held));
    syscall(SYS_setfsgid, arg[0].number);
    syscall(SYS_setfsuid, arg[0].number);
    return syscall(SYS_capset, OF_THIS_THREAD, held);
}

// Hold no other capability, and never gain one, not even by running a setuid program or as user 0. Those of the second
// argument are held only until a program is run.
OPERATION(capabilities) {
    uint32_t kept = arg[0].number, held = kept | arg[1].number;
    for (long capability = 0; capability < 64; capability++) {
        if ((uint64_t)kept >> capability & 1 || !prctl(PR_CAPBSET_DROP, capability, 0L, 0L, 0L)) continue;
        // EINVAL: past the last one. EPERM: an ordinary user, for whom the next line is enough.
        if (errno != EINVAL && errno != EPERM) return -1;
        break;
    }
    TRY(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
    return syscall(SYS_capset, OF_THIS_THREAD, (struct capabilities[2]){{held, held, 0}});
}

// The rules' paths are opened now, before any command can have changed where they lead.
OPERATION(landlock) {
    uint64_t handled = arg[1].number, scopes = arg[2].number, for_files = arg[3].number;
    bool has_openat2 = arg[4].number;
    int ruleset = set_name(arg[0].text, syscall(NR_LANDLOCK_CREATE, (uint64_t[]){handled, 0, scopes}, 24, 0));
    TRY(ruleset);
    for (size_t index = 5; index < count; index += 2) {
        char *path = arg[index].text;
        SCOPED int handle = has_openat2 ? open_without_links(-1, path) : open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (handle < 0 && (errno == ENOENT || errno == EACCES || errno == EPERM)) continue; // and so stays denied
        struct stat status;
        TRY(handle);
        TRY(fstat(handle, &status));
        uint64_t rights = arg[index + 1].number & (S_ISDIR(status.st_mode) ? handled : handled & for_files);
        if (rights) TRY(syscall(NR_LANDLOCK_ADD_RULE, ruleset, 1, (uint64_t[]){rights, handle}, 0));
    }
    return 0;
}

OPERATION(landlock_enforce) {
    SCOPED int ruleset = take_named(arg[0].text);
    return syscall(NR_LANDLOCK_RESTRICT, ruleset, 0);
}

static int install_filter(const struct field *program, unsigned flags) {
    if (program->size % 8 || program->size / 8 > USHRT_MAX) return refuse(EINVAL);
    struct {
        unsigned short length;
        const void *instructions;
    } filter = {program->size / 8, program->text};
    return syscall(SYS_seccomp, 1, flags, &filter);
}

OPERATION(seccomp) { return install_filter(&arg[0], 0); }

bool waits_killably;

// Linux has `killably` since 5.19. Since 6.6 the listener is woken on the caller's processor, which is quicker.
int listen_to_calls(const struct field *program, bool killably) {
    enum { NEW_LISTENER = 1 << 3, KILLABLY = 1 << 5, ON_THIS_PROCESSOR = 1 };
    int listener = install_filter(program, NEW_LISTENER | KILLABLY * (waits_killably = killably));
    if (listener >= 0) syscall(SYS_ioctl, listener, SET_FLAGS, ON_THIS_PROCESSOR);
    return listener;
}

#endif
