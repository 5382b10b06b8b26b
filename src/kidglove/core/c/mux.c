// Many byte streams over one, between the shim outside a runtime and init inside it.
//
// A frame is a kind (1 byte), a stream's number and a length (4 bytes each), and a payload. A side sends at most WINDOW
// bytes of a stream before it is given more credit, so a slow reader holds up only its own stream and a hostile peer
// cannot make this side hold more than that. The shim numbers its own streams evenly, and init oddly.
//
// Connections cross too: one that is caught on this side is made again to the same address on the other.
#include "core.h"
#if LINUX

#include <arpa/inet.h>
#include <netinet/tcp.h>

#define WINDOW (1 << 18)
#define MOST_STREAMS 4096
#define MUX_HEADER 9
#define LARGEST_FRAME (1 << 20)
#define CONGESTED (1 << 20)
#define HOPELESS (1 << 24)
#define LONGEST_TARGET 128

static struct stream {
    struct stream *next;
    int end;
    uint32_t number;
    size_t credit, unacknowledged;
    struct buffer unwritten;
    bool cancels;                   // whether a hang-up counts at once, ahead of what is still unread
    bool is_drained, is_hung_up;    // by the local end
    bool is_half_closed, is_closed; // by the peer
} *streams;
static size_t stream_count;

static struct listener {
    struct listener *next;
    int fd, port;
    char *address;
} *listeners;

bool mux_is_paused; // Streams and listeners are left alone meanwhile.
static int reading, writing;
static uint32_t next_number;
static struct buffer received, unsent;
static int (*hear)(int kind, uint32_t number, struct reader payload);

// `on_frame` gets each frame that is not part of a stream.
void mux_start(int from_peer, int to_peer, uint32_t first, int (*on_frame)(int, uint32_t, struct reader)) {
    reading = without_waits(from_peer);
    writing = without_waits(to_peer);
    next_number = first;
    hear = on_frame;
    clear(&received);
    clear(&unsent);
}

bool mux_is_congested(void) { return length(&unsent) > CONGESTED; }

void mux_send(int kind, uint32_t number, const void *payload, size_t size) {
    append(&unsent, &(char){kind}, 1);
    append(&unsent, (uint32_t[]){number, size}, 8);
    append(&unsent, payload, size);
}

static struct stream *numbered(uint32_t number) {
    struct stream *each = streams;
    while (each && (each->number != number || each->end < 0)) each = each->next;
    return each;
}

static struct stream *add_stream(int end, uint32_t number) {
    if (end < 0 || stream_count >= MOST_STREAMS) {
        release(&end);
        mux_send(CLOSE, number, NULL, 0);
        return NULL;
    }
    struct stream *stream = zeroed(sizeof *stream);
    *stream = (struct stream){.next = streams, .end = without_waits(end), .number = number, .credit = WINDOW};
    stream_count++;
    return streams = stream;
}

// Its memory is freed between rounds, when nothing points at it.
static void end_stream(struct stream *stream) {
    stream_count -= stream->end >= 0;
    release(&stream->end);
    clear(&stream->unwritten);
}

void mux_forget_streams(void) {
    for (struct stream *each = streams; each; each = each->next) end_stream(each);
}

static bool may_read(const struct stream *stream) {
    return stream->credit && !stream->is_drained && !stream->is_closed && !mux_is_congested();
}

static void read_stream(struct stream *stream) {
    ssize_t size = read(stream->end, chunk, LESSER(stream->credit, sizeof chunk));
    if (size < 0 && errno == EAGAIN) return;
    stream->is_hung_up |= size < 0;
    stream->is_drained = size <= 0;
    stream->credit -= GREATER(size, 0);
    mux_send(size > 0 ? DATA : HALF_CLOSE, stream->number, chunk, GREATER(size, 0));
}

// It also ends a stream that has nothing left to carry.
static void write_stream(struct stream *stream) {
    size_t before = length(&stream->unwritten);
    if (drain(&stream->unwritten, stream->end) < 0) clear(&stream->unwritten);
    bool is_written = !length(&stream->unwritten);
    stream->unacknowledged += before - length(&stream->unwritten);
    if (stream->unacknowledged >= WINDOW / 4 && !stream->is_closed) {
        mux_send(CREDIT, stream->number, &(uint32_t){stream->unacknowledged}, 4);
        stream->unacknowledged = 0;
    }
    if (stream->is_hung_up && (stream->is_drained || stream->cancels) && !stream->is_closed) {
        mux_send(CLOSE, stream->number, "!", stream->cancels);
        end_stream(stream);
    } else if (stream->is_closed && is_written) {
        end_stream(stream);
    } else if (stream->is_half_closed && is_written) {
        stream->is_half_closed = false;
        shutdown(stream->end, SHUT_WR);
    }
}

// It takes over `end`, and joins it to whatever the peer makes of `kind` and `target`.
void mux_open(int end, int kind, const struct buffer *target) {
    mux_send(kind, next_number, front(target), length(target));
    struct stream *stream = add_stream(end, next_number);
    next_number += 2;
    if (!stream) return;
    stream->cancels = kind == OPEN_REQUEST;
    read_stream(stream);
}

// Answer the peer's `mux_open`. Without an end, that is refused.
int mux_accept(int end, uint32_t number) {
    if (numbered(number) || number % 2 == next_number % 2) {
        release(&end);
        return refuse(EPROTO);
    }
    add_stream(end, number);
    return 0;
}

void add_target(struct buffer *target, const char *address, int port) {
    add_text(target, address);
    add_number(target, port);
    end_record(target);
}

int read_target(struct reader payload, struct record *target) {
    return payload.end - payload.at > LONGEST_TARGET || read_record(&payload, target) ? -1
                                                                                      : check_record(target, 0, "sn");
}

// Nothing happens if the port is taken, or the family is absent.
void mux_listen(const char *address, int64_t port) {
    for (struct listener *each = listeners; each; each = each->next)
        if (each->port == port && !strcmp(each->address, address)) return;
    int fd = without_waits(open_socket(LISTENER, address, port, false));
    if (fd < 0) return;
    struct listener *listener = zeroed(sizeof *listener);
    *listener = (struct listener){listeners, fd, port, copy_of(address)};
    listeners = listener;
}

static void catch_connection(const struct listener *listener) {
    BUFFER(target);
    char address[INET6_ADDRSTRLEN];
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } own = {0};
    int connection = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0 || getsockname(connection, &own.any, &(socklen_t){sizeof own})) {
        release(&connection);
        nap(0.01); // It may be out of descriptors, and would be woken again at once.
        return;
    }
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    bool is_v6 = own.any.sa_family == AF_INET6;
    inet_ntop(is_v6 ? AF_INET6 : AF_INET, is_v6 ? (void *)&own.v6.sin6_addr : (void *)&own.v4.sin_addr, address,
              sizeof address);
    add_target(&target, address, listener->port);
    mux_open(connection, DIAL, &target);
}

static int take(struct stream *stream, int kind, struct reader payload) {
    size_t size = payload.end - payload.at;
    uint32_t more = 0;
    if (kind == DATA) append(&stream->unwritten, payload.at, size);
    if (kind == CREDIT) memcpy(&more, payload.at, LESSER(size, sizeof more));
    if (kind == CLOSE && size) clear(&stream->unwritten); // It was cancelled.
    stream->credit += more;
    stream->is_half_closed |= kind == HALF_CLOSE;
    stream->is_closed |= kind == CLOSE;
    if (length(&stream->unwritten) > WINDOW || stream->credit > WINDOW) return refuse(EPROTO);
    if (!mux_is_paused) write_stream(stream);
    return 0;
}

static int take_frames(void) {
    for (uint32_t header[2]; length(&received) >= MUX_HEADER;) {
        int kind = *front(&received);
        memcpy(header, front(&received) + 1, sizeof header);
        uint32_t number = header[0], size = header[1];
        if (size > LARGEST_FRAME) return refuse(EPROTO);
        if (length(&received) < MUX_HEADER + size) break;
        struct reader payload = {front(&received) + MUX_HEADER, front(&received) + MUX_HEADER + size};
        struct stream *stream = numbered(number); // If there is none, this side has closed it meanwhile.
        consume(&received, MUX_HEADER + size);
        if (kind == DIAL) {
            RECORD(target);
            TRY(mux_accept(read_target(payload, &target) ? -1
                                                         : connect_to(target.fields[0].text, target.fields[1].number),
                           number));
        } else if (kind < DATA || kind > CLOSE) {
            TRY(hear(kind, number, payload));
        } else if (stream) {
            TRY(take(stream, kind, payload));
        }
        if (length(&unsent) > HOPELESS) return refuse(EPROTO); // It asks for far more than it reads.
    }
    return 0;
}

void mux_want(void) {
    want(reading, POLLIN);
    if (drain(&unsent, writing) < 0) want_by(0);
    else if (length(&unsent)) want(writing, POLLOUT);
    for (struct stream **place = &streams, *each; (each = *place);) {
        if (each->end < 0) {
            *place = each->next;
            free(each);
            continue;
        }
        bool has_news = length(&each->unwritten) || each->is_half_closed || each->is_closed; // as after a pause
        int events = (may_read(each) ? POLLIN : 0) | (has_news ? POLLOUT : 0);
        // A hang-up is reported whatever the events, again and again.
        if (!mux_is_paused && (events || !each->is_hung_up)) want(each->end, events);
        place = &each->next;
    }
    for (struct listener *each = listeners; each && !mux_is_paused; each = each->next) want(each->fd, POLLIN);
}

// It fails with EPIPE once the peer has gone, and with EPROTO if that has broken the rules.
int mux_advance(void) {
    for (struct stream *each = streams; each; each = each->next) {
        int events = ready(each->end);
        each->is_hung_up |= events & (POLLHUP | POLLERR);
        if (events & ~POLLOUT && may_read(each)) read_stream(each);
        if (events) write_stream(each);
    }
    for (struct listener *each = listeners; each; each = each->next)
        if (ready(each->fd)) catch_connection(each);
    if (ready(reading) & ~POLLOUT) {
        ssize_t size = fill(&received, reading, WINDOW);
        if (!size || (size < 0 && errno != EAGAIN)) return refuse(EPIPE);
        TRY(take_frames());
    }
    return drain(&unsent, writing) < 0 ? refuse(EPIPE) : 0;
}

#endif
