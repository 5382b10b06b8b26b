// Failing, memory, descriptors, time, and the event loop.
#include "core.h"

#include <dirent.h>
#include <time.h>

char chunk[1 << 18];
int report_to = -1;
const char *step = "starting";
struct buffer complaints;
void (*before_exit)(void);

void finish(int status) {
    void (*tidy)(void) = before_exit;
    before_exit = NULL;
    if (tidy) tidy();
    _exit(status);
}

void fail(const char *what) {
    int code = errno, channel = report_to;
    report_to = -1; // should reporting fail too
    if (channel < 0) {
        dprintf(2, "kidglove: %s: %s%s%s\n", step, what, code ? ": " : "", code ? strerror(code) : "");
    } else {
        struct buffer report = {0};
        add_text(&report, step);
        add_number(&report, code);
        add_text(&report, what);
        add_field(&report, front(&complaints), length(&complaints));
        end_record(&report);
        send_message(channel, &report, NULL);
    }
    finish(125);
}

void must(long result, const char *what) {
    if (result < 0) fail(what);
}

int refuse(int code) {
    errno = code;
    return -1;
}

void *resized(void *memory, size_t count, size_t size) {
    if (count > SIZE_MAX / size || !(memory = realloc(memory, count ? count * size : 1)))
        must(refuse(ENOMEM), "allocating");
    return memory;
}

void *zeroed(size_t size) { return memset(resized(NULL, size, 1), 0, size); }

char *copy_of(const char *text) { return strcpy(resized(NULL, strlen(text) + 1, 1), text); }

void free_pointer(void *pointer) {
    int code = errno;
    free(*(void **)pointer);
    errno = code;
}

bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

size_t length(const struct buffer *buffer) { return buffer->end - buffer->start; }

char *front(const struct buffer *buffer) { return buffer->data ? buffer->data + buffer->start : (char *)""; }

// A NUL always follows the content, so that text can be read in place.
void append(struct buffer *buffer, const void *data, size_t size) {
    size_t held = length(buffer);
    if (size > MAX_BUFFER - held) must(refuse(ENOBUFS), "buffering");
    if (size >= buffer->capacity - buffer->end) {
        if (buffer->start) memmove(buffer->data, front(buffer), held);
        buffer->start = 0;
        buffer->end = held;
        if (2 * held + size >= buffer->capacity) {
            buffer->capacity = 2 * held + size + 128;
            buffer->data = resized(buffer->data, buffer->capacity, 1);
        }
    }
    if (size) memcpy(buffer->data + buffer->end, data, size);
    buffer->data[buffer->end += size] = 0;
}

// The bytes stay where they are until the next `append`.
void consume(struct buffer *buffer, size_t size) { buffer->start += LESSER(size, length(buffer)); }

void clear(struct buffer *buffer) {
    free_pointer(&buffer->data);
    *buffer = (struct buffer){0};
}

ssize_t fill(struct buffer *buffer, int fd, size_t most) {
    ssize_t size = read(fd, chunk, LESSER(most, sizeof chunk));
    if (size > 0) append(buffer, chunk, size);
    return size;
}

// Write what there is room for.
int drain(struct buffer *buffer, int fd) {
    while (length(buffer)) {
        ssize_t size = write(fd, front(buffer), length(buffer));
        if (size < 0) return errno == EAGAIN ? 0 : -1;
        consume(buffer, size);
    }
    return 0;
}

bool is_same_file(const struct stat *one, const struct stat *other) {
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

// What the event loop waits for, indexed by descriptor.
static struct pollfd *polled;
static size_t polled_capacity;
static _Thread_local size_t wanted_count; // 0 in the supervisor's thread, which has no part in that loop
static bool has_waited;
static double soonest = NEVER;

void release(int *fd) {
    int code = errno;
    if (*fd < 0) return;
    if ((size_t)*fd < wanted_count) polled[*fd].revents = 0; // The number may be given out again within this round.
    close(*fd);
    *fd = -1;
    errno = code;
}

void close_from(int first) {
#if LINUX
    if (!syscall(NR_CLOSE_RANGE, first, ~0U, 0)) return;
#endif
    DIR *listing = opendir(LINUX ? "/proc/self/fd" : "/dev/fd");
    if (!listing) fail("closing descriptors");
    int last = 0;
    for (struct dirent *entry; (entry = readdir(listing));) last = GREATER(last, atoi(entry->d_name));
    closedir(listing);
    for (int fd = first; fd <= last; fd++) close(fd);
}

// These two pass a descriptor, or a failure to make one, through.
int private(int fd) { return fd < 0 || fcntl(fd, F_SETFD, FD_CLOEXEC) < 0 ? -1 : fd; }

int without_waits(int fd) { return fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) < 0 ? -1 : fd; }

int make_pipe(int ends[2]) {
#if LINUX
    return pipe2(ends, O_CLOEXEC);
#else
    return pipe(ends) < 0 || private(ends[0]) < 0 ? -1 : private(ends[1]);
#endif
}

// Fewer, larger moves. The kernel may refuse past a per-user quota.
void enlarge_pipe(UNUSED int fd) {
#if LINUX
    fcntl(fd, F_SETPIPE_SZ, MAX_PAYLOAD);
#endif
}

int write_all(int fd, const void *data, size_t size) {
    for (ssize_t written; size; size -= written, data = (const char *)data + written)
        TRY(written = write(fd, data, size));
    return 0;
}

// Until the end, or until the buffer holds `most` bytes.
int read_all(int fd, struct buffer *buffer, size_t most) {
    for (ssize_t size = 1; size && length(buffer) < most;) TRY(size = fill(buffer, fd, most - length(buffer)));
    return 0;
}

union attachment {
    struct cmsghdr header;
    char room[sizeof(struct cmsghdr) + MAX_DESCRIPTORS * sizeof(int) + 16];
};

ssize_t send_with(int socket, const void *data, size_t size, const struct descriptors *sent) {
    union attachment attachment = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)data, size}, .msg_iovlen = 1};
    if (sent && sent->count) {
        message.msg_control = &attachment;
        message.msg_controllen = CMSG_SPACE(sent->count * sizeof(int));
        attachment.header.cmsg_level = SOL_SOCKET;
        attachment.header.cmsg_type = SCM_RIGHTS;
        attachment.header.cmsg_len = CMSG_LEN(sent->count * sizeof(int));
        memcpy(CMSG_DATA(&attachment.header), sent->each, sent->count * sizeof(int));
    }
    return sendmsg(socket, &message, 0);
}

// Fewer descriptors arrive than were sent if this process has no room for them.
ssize_t receive_with(int socket, void *data, size_t size, struct descriptors *received) {
    union attachment attachment = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){data, size}, .msg_iovlen = 1, .msg_control = &attachment};
    message.msg_controllen = CMSG_LEN(MAX_DESCRIPTORS * sizeof(int));
    received->count = 0;
    ssize_t result = recvmsg(socket, &message, 0);
    if (result > 0 && message.msg_controllen >= CMSG_LEN(0) && attachment.header.cmsg_type == SCM_RIGHTS) {
        received->count = LESSER((attachment.header.cmsg_len - CMSG_LEN(0)) / sizeof(int), MAX_DESCRIPTORS);
        memcpy(received->each, CMSG_DATA(&attachment.header), received->count * sizeof(int));
    }
    for (size_t index = 0; index < received->count; index++) private(received->each[index]);
    return result;
}

// A message is a length of four bytes, which the descriptors come with, and then that many bytes.
int send_message(int socket, const struct buffer *content, const struct descriptors *sent) {
    uint32_t size = content ? length(content) : 0;
    struct buffer whole = {0};
    append(&whole, &size, sizeof size);
    if (content) append(&whole, front(content), size);
    ssize_t result = send_with(socket, front(&whole), length(&whole), sent);
    if (result >= 0) result = write_all(socket, front(&whole) + result, length(&whole) - result);
    clear(&whole);
    return result;
}

int receive_message(int socket, struct buffer *content, struct descriptors *received) {
    uint32_t size;
    clear(content);
    if (receive_with(socket, &size, sizeof size, received) != sizeof size) return refuse(EPIPE);
    if (size > MAX_BUFFER) return refuse(EMSGSIZE);
    content->data = resized(NULL, content->capacity = size + 1, 1);
    for (ssize_t count = 1; content->data[content->end] = 0, content->end < size; content->end += count)
        if ((count = read(socket, content->data + content->end, size - content->end)) <= 0) return refuse(EPIPE);
    return 0;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void nap(double seconds) { nanosleep(&(struct timespec){.tv_nsec = seconds * 1e9}, NULL); }

void block_signals(bool is_blocking) {
    sigset_t blocked;
    is_blocking ? sigfillset(&blocked) : sigemptyset(&blocked);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
}

// Before executing another program, which would inherit what this one ignores or blocks.
void restore_signals(void) {
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
    block_signals(false);
}

static int child_ended[2] = {-1, -1};

static void on_child(int signal) {
    int code = errno;
    if (write(child_ended[1], &signal, 1) < 0) errno = code; // A full pipe has said it already.
}

// A descriptor that becomes readable when a child stops or ends.
int watch_children(void) {
    must(make_pipe(child_ended), "pipe");
    without_waits(child_ended[1]);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = on_child, .sa_flags = SA_RESTART}, NULL);
    return without_waits(child_ended[0]);
}

// Each round of a loop says what it wants, awaits that, and then asks what is ready.
// A hang-up is reported whatever the events.
void want(int fd, int events) {
    if (has_waited) wanted_count = 0;
    has_waited = false;
    if (fd < 0) return;
    if ((size_t)fd >= polled_capacity) polled = resized(polled, polled_capacity = 2 * fd + 16, sizeof *polled);
    while (wanted_count <= (size_t)fd) polled[wanted_count++] = (struct pollfd){.fd = -1};
    polled[fd].fd = fd;
    polled[fd].events |= events;
}

void want_by(double deadline) { soonest = LESSER(soonest, deadline); }

void await(void) {
    double left = soonest == NEVER ? 3600 : LESSER(soonest - now(), 3600);
    if (poll(polled, wanted_count, left <= 0 ? 0 : (int)(1000 * left) + 1) < 0 && errno != EINTR) fail("poll");
    has_waited = true;
    soonest = NEVER;
}

int ready(int fd) { return fd >= 0 && (size_t)fd < wanted_count ? polled[fd].revents : 0; }
