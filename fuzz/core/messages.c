// What arrives on the monitor's sockets: a message with its length, and the proxy's request for a socket.
#include "harness.h"

#include "network.c"

static void check_message(const char *data, size_t size) {
    BUFFER(content);
    struct descriptors received;
    uint32_t promised = 0;
    int ends[2];
    must(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "socketpair");
    must(write_all(ends[1], data, size), "writing");
    close(ends[1]);
    memcpy(&promised, data, LESSER(size, sizeof promised));
    bool is_whole = size >= sizeof promised && promised <= size - sizeof promised;
    assert(receive_message(ends[0], &content, &received) == (is_whole ? 0 : -1));
    if (is_whole) assert(length(&content) == promised && !memcmp(front(&content), data + sizeof promised, promised));
    close(ends[0]);
}

static void check_proxy_request(const char *data, size_t size) {
    struct descriptors received;
    int ends[2];
    must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), "socketpair");
    must(send(ends[1], data, size, 0), "sending");
    channel = ends[0];
    bool is_answered = hand_over(NULL) >= 0;
    assert(is_answered == (receive_with(ends[1], chunk, 2, &received) == 1) && received.count <= 1);
    if (received.count) close(received.each[0]);
    close(ends[0]);
    close(ends[1]);
}

TARGET {
    check_message(data, size);
    check_proxy_request(data, size);
    return 0;
}
