// Init as the first process of a container, of gVisor or of a virtual machine. Its plan and its requests come from the
// shim, over one stream. A second process to carry them would be within reach of a command's `kill -9 -1`.
#include "core.h"
#if LINUX

#include <netinet/in.h>

static bool has_started, can_save_deleted = true;
static int resolver = -1;
static struct in_addr askers[1 << 16]; // by port

OPERATION(resolver) { return resolver = without_waits(open_socket(DATAGRAMS, "127.0.0.1", 53, false)); }

OPERATION(cannot_save_deleted) { return can_save_deleted = false; }

// gVisor cannot save a deleted file that is still in use, and ends the sandbox when it is asked to.
static bool is_obstacle(pid_t pid, const char *path, size_t size, struct buffer *said) {
    static const char mark[] = " (deleted)", *const its_own[] = {"/dev/", "/memfd:", "/SYSV", "/[aio]"};
    char words[64];
    if (size < sizeof mark || *path != '/' || memcmp(path + size - strlen(mark), mark, strlen(mark))) return false;
    for (size_t index = 0; index < COUNT(its_own); index++)
        if (starts_with(path, its_own[index])) return false;
    append(said, words, snprintf(words, sizeof words, "process %d still uses the deleted ", pid));
    append(said, path, size - strlen(mark));
    return true;
}

static bool link_is_obstacle(pid_t pid, int folder, const char *name, struct buffer *said) {
    char path[PATH_MAX] = "";
    ssize_t size = readlinkat(folder, name, path, sizeof path - 1);
    return size > 0 && is_obstacle(pid, path, size, said);
}

static bool uses_deleted_file(pid_t pid, struct buffer *said) {
    BUFFER(maps);
    NAMES(names);
    SCOPED int own = open_proc(pid, ".", O_RDONLY), files = open_proc(pid, "fd", O_RDONLY),
               mapped = open_proc(pid, "maps", O_RDONLY);
    read_all(mapped, &maps, MAX_REQUEST);
    for (char *rest = length(&maps) ? front(&maps) : NULL, *line; (line = strsep(&rest, "\n"));)
        if ((line = strchr(line, '/')) && is_obstacle(pid, line, strlen(line), said)) return true;
    list_names(files, &names);
    for (size_t index = 0; index < names.count; index++)
        if (link_is_obstacle(pid, files, names.each[index], said)) return true;
    return link_is_obstacle(pid, own, "cwd", said);
}

// After this it sends nothing, so that its memory can be saved between two frames.
static void pause_for_saving(void) {
    BUFFER(obstacle);
    bool has_processes = false;
    mux_is_paused = true;
    scan_processes();
    EACH_PROCESS (each) {
        has_processes |= !each->is_dead;
        if (!can_save_deleted && !length(&obstacle)) uses_deleted_file(each->pid, &obstacle);
    }
    mux_send(PAUSED, has_processes, front(&obstacle), length(&obstacle));
}

static void start(struct reader payload) {
    if (has_started) { // It goes on from saved memory, for another shim.
        disown_commands();
        mux_forget_streams();
        return;
    }
    plan = payload;
    run_plan();
    step = "serving";
    has_started = true;
}

static int hear(int kind, uint32_t number, struct reader payload) {
    RECORD(target);
    int ends[] = {-1, -1};
    if (kind == OPEN_REQUEST) {
        if (!has_started) return refuse(EPROTO);
        if (!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) accept_request(ends[1]);
        return mux_accept(ends[0], number);
    } else if (kind == LISTEN) {
        TRY(read_target(payload, &target));
        mux_listen(target.fields[0].text, target.fields[1].number);
    } else if (kind == DATAGRAM) { // The number is the port of the program that asked.
        struct sockaddr_in asker = {
            .sin_family = AF_INET, .sin_port = htons(number), .sin_addr = askers[number % COUNT(askers)]};
        sendto(resolver, payload.at, payload.end - payload.at, 0, (struct sockaddr *)&asker, sizeof asker);
    } else if (kind == PAUSE) {
        pause_for_saving();
    } else {
        mux_is_paused = false;
        if (kind == START) start(payload);
        mux_send(READY, 0, NULL, 0);
    }
    return 0;
}

static void pass_lookup(void) {
    struct sockaddr_in asker = {0};
    ssize_t size = recvfrom(resolver, chunk, MAX_DATAGRAM, 0, (struct sockaddr *)&asker, &(socklen_t){sizeof asker});
    if (size < 0 || mux_is_congested()) return;
    askers[ntohs(asker.sin_port)] = asker.sin_addr;
    mux_send(DATAGRAM, ntohs(asker.sin_port), chunk, size);
}

void run_nested(int reading, int writing) {
    if (getpid() != 1) must(refuse(0), "init must be the first process, or commands could end it");
    int ends[] = {fcntl(reading, F_DUPFD_CLOEXEC, 3), fcntl(writing, F_DUPFD_CLOEXEC, 3), 2};
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    must(ends[0] | ends[1] | dup2(nothing, 0) | dup2(nothing, 1), "taking over its streams");
    release(&nothing);
    for (size_t index = 0; index < COUNT(ends); index++) {
        struct stat status; // gVisor lets commands open what /proc/1/fd leads to, if the modes allow.
        if (!fstat(ends[index], &status) && S_ISFIFO(status.st_mode)) fchmod(ends[index], 0);
    }
    mux_start(ends[0], ends[1], 1, hear);
    for (start_init();; init_advance()) {
        mux_want();
        if (!mux_is_paused) want(resolver, POLLIN);
        init_want();
        await();
        if (ready(resolver)) pass_lookup();
        if (mux_advance() < 0) errno == EPIPE ? finish(0) : fail("hearing the shim");
    }
}

#endif
