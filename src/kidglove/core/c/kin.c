// Telling a sandbox's processes from the host's where it has no PID namespace, for the calls that name a process.
//
// Orphans pass to init, so every process of the sandbox stays beneath its monitor. The ids are in registers, which no
// other thread can change, so the kernel makes these calls itself.
#include "supervisor.h"
#if LINUX

#include <dirent.h>

#define DEEPEST_PROCESS 4096
enum { INIT = 1, COMMAND };

static pid_t monitors[2]; // this one's, and that of the sandbox which it has joined

void note_monitors(pid_t own, pid_t joined) { monitors[0] = own, monitors[1] = joined; }

// 0 for a monitor, 1 for an init, more for a command's process or thread, and -1 for any other.
int depth_of(pid_t pid) {
    struct process process;
    for (int tries = 0; tries < 3; tries++) { // A process on the way may end meanwhile.
        int depth = 0;
        for (pid_t at = pid; depth < DEEPEST_PROCESS; at = process.parent, depth++) {
            if (at <= 1) return -1;
            if (at == monitors[0] || at == monitors[1]) return depth;
            if (parse_stat(read_proc(at, "stat"), &process) < 0) break;
        }
        if (!depth) break;
    }
    return -1;
}

// Until `visit` returns true. Init is among them.
bool any_process(bool (*visit)(pid_t, const void *), const void *context) {
    DIR *listing = opendir("/proc");
    bool is_found = false;
    for (struct dirent *entry; listing && !is_found && (entry = readdir(listing));)
        is_found = depth_of(atoi(entry->d_name)) >= INIT && visit(atoi(entry->d_name), context);
    if (listing) closedir(listing);
    return is_found;
}

// A number on that line of a descriptor's description, or -1.
int64_t descriptor_fact(pid_t pid, int number, const char *key, int base) {
    char name[32];
    snprintf(name, sizeof name, "fdinfo/%d", number);
    char *line = strstr(read_proc(pid, name), key);
    return line ? strtoll(line + strlen(key), NULL, base) : -1;
}

static bool holds_terminal(pid_t pid, const void *index) {
    NAMES(names);
    SCOPED int folder = open_proc(pid, "fdinfo", O_PATH);
    if (list_names(folder, &names) < 0) return false;
    for (size_t at = 0; at < names.count; at++)
        if (descriptor_fact(pid, atoi(names.each[at]), "tty-index:", 10) == *(const int *)index) return true;
    return false;
}

// Whether a process of the sandbox holds its other end.
bool is_own_terminal(int index) {
    return holds_terminal(current.thread, &index) || holds_terminal(getpid(), &index) ||
           any_process(holds_terminal, &index);
}

// As in a PID namespace, init takes no notice.
static long go_on_for(pid_t pid) {
    int depth = pid ? depth_of(pid) : COMMAND;
    return depth >= COMMAND || pid < 0 ? GO_ON_ITSELF : depth == INIT ? 0 : refuse(ESRCH);
}

static bool is_in_group(pid_t pid, const void *group) { return getpgid(pid) == *(const pid_t *)group; }

// A group lies in one session, and no process of the host's is in a session of the sandbox's.
static long go_on_for_group(pid_t group) {
    int depth = depth_of(group);
    return depth >= COMMAND || (depth < 0 && any_process(is_in_group, &group)) ? GO_ON_ITSELF : refuse(ESRCH);
}

static bool signal_other(pid_t pid, const void *caller) {
    if (pid != *(const pid_t *)caller && depth_of(pid) >= COMMAND) kill(pid, current.arguments[1]);
    return false;
}

CALL_HANDLER(send_signal_to) {
    pid_t pid = call->rest[0];
    if (pid == -1) return any_process(signal_other, &(pid_t){caller_status("\nTgid:", 10)});
    return pid < 0 && pid != INT_MIN ? go_on_for_group(-pid) : go_on_for(pid);
}

// Runtimes signal their own threads all the time.
CALL_HANDLER(signal_thread) {
    return syscall(SYS_tgkill, (pid_t)call->rest[0], current.thread, 0) ? go_on_for(call->rest[0]) : GO_ON_ITSELF;
}

// Another thread could put another descriptor in its place, so the kernel is not left to do it.
CALL_HANDLER(signal_by_descriptor) {
    pid_t pid = descriptor_fact(current.thread, call->rest[0], "\nPid:", 10);
    long result = pid > 0 ? go_on_for(pid) : refuse(pid < 0 ? ESRCH : EBADF);
    return result == GO_ON_ITSELF ? kill(pid, call->rest[1]) : result;
}

CALL_HANDLER(act_on_process) { return go_on_for(call->rest[0]); }

// The owner of a descriptor is sent a signal of the caller's choice.
CALL_HANDLER(set_owner) { return (pid_t)call->rest[0] == -1 ? refuse(ESRCH) : send_signal_to(call, place); }

// From init's group, `kill 0` would reach init.
CALL_HANDLER(join_group) { return (pid_t)call->rest[0] == getpid() ? refuse(EPERM) : GO_ON_ITSELF; }

#endif
