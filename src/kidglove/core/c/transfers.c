// The file calls that stream: reading, writing, watching a folder, and a connection to a server inside.
// Each runs in a helper whose descriptors 0 and 1 are the request's stream.
#include "core.h"

#include <sys/un.h>

int reply(int kind, const void *payload, size_t size) {
    static struct buffer frame;
    add_frame(&frame, kind, payload, size);
    return drain(&frame, 1);
}

// A FIFO or a device could keep the caller waiting for ever.
int open_regular(int folder, const char *path, int flags) {
    struct stat status;
    int file = openat(folder, path, flags | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0666);
    if (file < 0) return errno == ENXIO ? refuse(EINVAL) : -1; // a socket, or a FIFO that nobody reads
    if (!fstat(file, &status) && S_ISREG(status.st_mode)) return file;
    release(&file);
    return refuse(S_ISDIR(status.st_mode) ? EISDIR : EINVAL);
}

int call_read(struct request *request) {
    SCOPED int file = open_regular(AT_FDCWD, request->arg[PATH].text, O_RDONLY);
    TRY(file);
    TRY(reply(STARTED, NULL, 0));
    for (ssize_t size; (size = read(file, chunk, sizeof chunk));) TRY(size < 0 ? -1 : reply(STDOUT, chunk, size));
    return 0;
}

// E2B's envd gives each file that it writes to the user, and a watch sees that as a change of mode.
static void show_as_given(int file) {
    struct stat status;
    if (!fstat(file, &status)) fchmod(file, status.st_mode & 07777); // It may be another's.
}

int call_write(struct request *request) {
    BUFFER(received);
    char *path = request->arg[PATH].text;
    SCOPED int file = open_regular(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC);
    if (file < 0 && errno == ENOENT && !make_folders_above(path))
        file = open_regular(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC);
    if (file < 0) TRY(file = create_for_heir(path, false));
    else if (request->arg[AMOUNT].number) show_as_given(file);
    if (request->arg[AMOUNT].number) TRY(replace_labels(file, &request->list));
    TRY(reply(STARTED, NULL, 0));
    while (fill(&received, 0, sizeof chunk) > 0) {
        struct reader data;
        for (int kind; (kind = next_frame(&received, &data));) {
            if (kind != INPUT) return kind == END ? 0 : refuse(EBADMSG);
            TRY(write_all(file, data.at, data.end - data.at));
        }
    }
    return refuse(EPIPE);
}

static int connect_by_name(const struct field *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (name->size >= sizeof address.sun_path) return refuse(ENAMETOOLONG);
    memcpy(address.sun_path, name->text, name->size);
    int server = socket(AF_UNIX, SOCK_STREAM, 0);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + name->size; // An abstract name has no NUL at its end.
    if (server >= 0 && connect(server, (struct sockaddr *)&address, size)) release(&server);
    return server;
}

// To a Unix socket or a port, with no listener on the host.
int call_dial(struct request *request) {
    BUFFER(received);
    BUFFER(unsent);
    struct field *arg = request->arg;
    SCOPED int server =
        request->list.count ? connect_by_name(&request->list.fields[0]) : connect_to("127.0.0.1", FD(AMOUNT));
    TRY(without_waits(server));
    TRY(reply(STARTED, NULL, 0));
    for (;;) {
        // A server that answers before it has read everything must still be heard.
        want(0, length(&unsent) ? 0 : POLLIN);
        want(server, POLLIN | (length(&unsent) ? POLLOUT : 0));
        await();
        if (ready(server) & ~POLLOUT) {
            ssize_t size = read(server, chunk, sizeof chunk);
            if (size <= 0) return size;
            TRY(reply(STDOUT, chunk, size));
        } else if (drain(&unsent, server) < 0) {
            clear(&unsent);
        }
        if (!ready(0)) continue;
        if (length(&unsent) || fill(&received, 0, sizeof chunk) <= 0) return 0;
        struct reader data;
        for (int kind; (kind = next_frame(&received, &data));) {
            TRY(kind);
            append(&unsent, data.at, data.end - data.at);
        }
    }
}

#if LINUX

#include <sys/inotify.h>

#define CHANGES (IN_CREATE | IN_MOVED_TO | IN_MODIFY | IN_DELETE | IN_MOVED_FROM | IN_ATTRIB)

// By the number of its watch. No folder is kept open, or a deleted one would linger.
static struct watched {
    int above; // 0 for the top
    char *name;
} *watched;
static int watched_count, instance, start;

static int open_watched(int number, struct buffer *shown, int depth) {
    if (number <= 0 || number >= watched_count || !watched[number].name || depth > DEEPEST) return refuse(ENOENT);
    struct watched *entry = &watched[number];
    SCOPED int parent = entry->above ? open_watched(entry->above, shown, depth + 1) : -1;
    extend_shown(shown, entry->name);
    return entry->above ? open_folder(parent, entry->name)
                        : openat(start, entry->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static int add_watch(int folder, int above, const char *name) {
    TRY(folder);
    TRY(fchdir(folder));
    int number = inotify_add_watch(instance, ".", CHANGES | IN_ONLYDIR | IN_EXCL_UNLINK);
    TRY(number);
    if (number >= watched_count) {
        watched = resized(watched, 2 * (size_t)number, sizeof *watched);
        while (watched_count < 2 * number) watched[watched_count++] = (struct watched){0};
    }
    free(watched[number].name);
    watched[number] = (struct watched){above, copy_of(name)};
    return number;
}

static bool is_out_of_reach(void) {
    return errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == EACCES || errno == EBADF;
}

static int watch_entry(int parent, int above, const char *name, struct buffer *shown, bool is_new, int depth);

// A new folder may have been filled before its watch was in place.
static int watch_within(int folder, int number, struct buffer *shown, bool is_new, int depth) {
    NAMES(names);
    TRY(list_names(folder, &names));
    for (size_t index = 0; index < names.count; index++) {
        size_t before = extend_shown(shown, names.each[index]);
        if (is_new) TRY(describe(folder, names.each[index], shown, "create"));
        TRY(watch_entry(folder, number, names.each[index], shown, is_new, depth + 1));
        shown->end = shown->start + before;
    }
    return 0;
}

static int watch_entry(int parent, int above, const char *name, struct buffer *shown, bool is_new, int depth) {
    SCOPED int folder = depth < DEEPEST ? open_folder(parent, name) : refuse(ENAMETOOLONG);
    int number = add_watch(folder, above, name);
    return (number < 0 || watch_within(folder, number, shown, is_new, depth) < 0) && !is_out_of_reach() ? -1 : 0;
}

static int report_change(const struct inotify_event *event, bool is_recursive) {
    BUFFER(shown);
    uint32_t mask = event->mask;
    if (mask & IN_Q_OVERFLOW) return refuse(EOVERFLOW);
    if (mask & IN_IGNORED && event->wd < watched_count) {
        free(watched[event->wd].name);
        watched[event->wd].name = NULL;
    }
    if (!event->len || !(mask & CHANGES)) return 0;
    SCOPED int folder = open_watched(event->wd, &shown, 0);
    if (!length(&shown)) return 0;
    extend_shown(&shown, event->name);
    bool is_new = mask & (IN_CREATE | IN_MOVED_TO);
    const char *change = is_new             ? "create"
                         : mask & IN_MODIFY ? "write"
                         : mask & IN_DELETE ? "remove"
                         : mask & IN_ATTRIB ? "chmod"
                                            : "rename";
    TRY(describe(folder, event->name, &shown, change));
    return is_new && mask & IN_ISDIR && is_recursive ? watch_entry(folder, event->wd, event->name, &shown, true, 0) : 0;
}

// Until the client hangs up.
int call_watch(struct request *request) {
    static _Alignas(struct inotify_event) char events[1 << 16];
    BUFFER(shown);
    char *path = request->arg[PATH].text;
    bool is_recursive = request->arg[AMOUNT].number;
    TRY(start = open(".", O_PATH | O_CLOEXEC));
    TRY(instance = inotify_init1(IN_CLOEXEC));
    int top = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), number = add_watch(top, 0, path);
    TRY(number);
    extend_shown(&shown, path);
    if (is_recursive) TRY(watch_within(top, number, &shown, false, 0));
    release(&top);
    TRY(reply(STARTED, NULL, 0));
    for (;;) {
        TRY(fchdir(start));
        want(0, POLLIN);
        want(instance, POLLIN);
        await();
        if (ready(0)) return 0;
        ssize_t size = ready(instance) ? read(instance, events, sizeof events) : 0;
        TRY(size);
        for (struct inotify_event *event = (void *)events; (char *)event < events + size;
             event = (void *)(event->name + event->len))
            TRY(report_change(event, is_recursive));
    }
}

#else

int call_watch(UNUSED struct request *request) { return refuse(ENOTSUP); }

#endif
