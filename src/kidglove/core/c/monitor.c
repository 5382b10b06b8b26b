// The monitor. It takes plans on its standard input, a socket to the client, and answers each with an empty message or
// with why it failed. The first sets the sandbox up and forks init. The monitor stays outside the PID namespace, the
// only process that can still mount, and ends the sandbox when the client hangs up or dies, or when a plan fails.
#include "core.h"

#define CONTROL 0

static pid_t child;
static int child_handle = -1, client_handle = -1;

#if LINUX
static bool has_pid_namespace;
static struct {
    int parent;
    char *name;
} cgroups[4];
static size_t cgroup_count;

// The socket alone would not do as a lifeline: children forked by the client may hold its other end.
OPERATION(client) {
    TRY(client_handle = syscall(NR_PIDFD_OPEN, FD(0), 0));
    return getppid() == FD(0) ? 0 : refuse(ESRCH);
}

OPERATION(cgroup) {
    if (cgroup_count == COUNT(cgroups)) return refuse(E2BIG);
    int parent = open(arg[1].text, O_PATH | O_CLOEXEC);
    TRY(parent);
    TRY(mkdirat(parent, arg[2].text, 0755));
    cgroups[cgroup_count].parent = parent;
    cgroups[cgroup_count++].name = copy_of(arg[2].text);
    return set_name(arg[0].text, openat(parent, arg[2].text, O_PATH | O_CLOEXEC));
}

// The child goes on with the plan, and answers for it.
OPERATION(fork) {
    has_pid_namespace = arg[0].number;
    pid_t pid = fork();
    TRY(pid);
    if (!pid) {
        before_exit = NULL;
        return 0;
    }
    child = pid;
    plan.at = plan.end;
    for (size_t index = 1; index < count; index++) close(take_named(arg[index].text));
    return child_handle = syscall(NR_PIDFD_OPEN, child, 0);
}

static void clear_away(void) {
    if (child) {
        // The end of a namespace's first process is the end of all the others.
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
        if (!has_pid_namespace) kill_processes((struct choice){.kind = EVERY_PROCESS});
        while (waitpid(-1, NULL, WNOHANG) > 0) continue;
    }
    // The kernel may count a dying process for a little longer.
    double deadline = now() + 1;
    for (size_t index = 0; index < cgroup_count; index++)
        while (unlinkat(cgroups[index].parent, cgroups[index].name, AT_REMOVEDIR) && errno == EBUSY && now() < deadline)
            nap(0.001);
    shutdown(CONTROL, SHUT_RDWR); // The client waits for this, and not for the slower release of the namespaces.
}
#endif

static void serve_plan(void) {
    struct buffer message = {0};
    if (receive_message(CONTROL, &message, &passed) < 0) finish(0);
    pid_t child_before = child;
    plan = reader_of(&message);
    run_plan();
    if (child == child_before && send_message(CONTROL, NULL, &returned) < 0) finish(0);
    while (returned.count) close(returned.each[--returned.count]);
    clear(&message);
}

void run_monitor(void) {
    report_to = CONTROL;
    setsid(); // which keeps the terminal, and Ctrl-C, away
    close_from(3);
    must(chdir("/"), "chdir");
#if LINUX
    before_exit = clear_away;
#endif
    for (;;) {
        want(CONTROL, POLLIN);
        want(child_handle, POLLIN);
        want(client_handle, POLLIN);
        proxy_want();
        await();
        if (ready(child_handle) || ready(client_handle)) finish(0);
        if (ready(CONTROL)) serve_plan();
        else proxy_advance(NULL);
    }
}
