// Init's end of one request's byte stream. It never blocks.
#include "core.h"

#define SPLICE_FROM (1 << 14)
#define SMALL_READ (1 << 16)

static void add_header(struct buffer *buffer, int kind, uint32_t size) {
    char header[HEADER_SIZE] = {kind};
    memcpy(header + 1, &size, sizeof size); // Both supported architectures are little-endian.
    append(buffer, header, sizeof header);
}

void add_frame(struct buffer *buffer, int kind, const void *payload, size_t size) {
    add_header(buffer, kind, size);
    append(buffer, payload, size);
}

// The kind of the next frame, or 0 until it is whole. Its payload lasts until more is received.
int next_frame(struct buffer *received, struct reader *payload) {
    uint32_t size;
    if (length(received) < HEADER_SIZE) return 0;
    int kind = *front(received);
    memcpy(&size, front(received) + 1, sizeof size);
    if (kind < REQUEST || kind > END || size > (kind == REQUEST ? MAX_REQUEST : MAX_PAYLOAD)) return refuse(EBADMSG);
    if (length(received) < HEADER_SIZE + size) return 0;
    *payload = (struct reader){front(received) + HEADER_SIZE, front(received) + HEADER_SIZE + size};
    consume(received, HEADER_SIZE + size);
    return kind;
}

int waiting_in(int pipe) {
    int size = 0;
    return ioctl(pipe, FIONREAD, &size) < 0 ? 0 : size;
}

bool is_congested(const struct link *link) { return length(&link->unsent) || link->owed; }

void link_abandon(struct link *link) {
    link->is_lost = true;
    link->owed = 0;
    clear(&link->unsent);
}

void link_close(struct link *link) {
    link_abandon(link);
    clear(&link->received);
    release(&link->fd);
}

void link_receive(struct link *link) {
    ssize_t size = fill(&link->received, link->fd, SMALL_READ);
    if (!size || (size < 0 && errno != EAGAIN)) link_abandon(link);
}

static int move_owed(struct link *link) {
#if LINUX
    while (link->owed && !length(&link->unsent)) {
        if (!waiting_in(link->owed_from)) {
            // A command can open its own pipe for reading, and has taken bytes that the header promised.
            OWNED char *padding = zeroed(link->owed);
            append(&link->unsent, padding, link->owed);
            link->owed = 0;
            break;
        }
        ssize_t moved = splice(link->owed_from, NULL, link->fd, NULL, link->owed, SPLICE_F_NONBLOCK);
        if (moved < 0) return errno == EAGAIN ? 0 : -1;
        link->owed -= moved;
    }
#endif
    return drain(&link->unsent, link->fd);
}

void link_flush(struct link *link) {
    if (drain(&link->unsent, link->fd) < 0 || (link->owed && move_owed(link) < 0)) link_abandon(link);
}

// Not while it is congested.
void link_send(struct link *link, int kind, const void *payload, size_t size) {
    if (link->is_lost) return;
    add_frame(&link->unsent, kind, payload, size);
    link_flush(link);
}

void link_answer(struct link *link, int result) {
    if (result < 0) link_send(link, FAILED, &(uint8_t){LESSER(errno, 255)}, 1);
    else link_send(link, DONE, NULL, 0);
}

// Send what `source` holds as one frame and return its size, 0 at its end. Not while it is congested.
ssize_t link_forward(struct link *link, int kind, int source, bool is_pipe) {
    ssize_t size = LINUX && is_pipe && !link->is_lost ? waiting_in(source) : 0;
    if (size >= SPLICE_FROM) { // Bulk output moves from pipe to socket inside the kernel, without being copied.
        link->owed_from = source;
        link->owed = size = LESSER(size, MAX_PAYLOAD);
        add_header(&link->unsent, kind, size);
        link_flush(link);
    } else if ((size = read(source, chunk, SMALL_READ)) > 0) {
        link_send(link, kind, chunk, size);
    }
    return size;
}
