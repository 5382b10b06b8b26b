// The mux, for the targets of its two sides.
#include "harness.h"

#include "mux.c"

#define MOST_PIECES 100 // few enough for the sockets' buffers

// The bytes that a peer has addressed to a stream before ending it, read as plainly as can be.
static void meant_for(uint32_t wanted, const char *at, const char *end, struct buffer *meant) {
    for (uint32_t header[2]; end - at >= MUX_HEADER; at += MUX_HEADER + header[1]) {
        memcpy(header, at + 1, sizeof header);
        if (header[1] > end - at - MUX_HEADER || (header[0] == wanted && (*at == HALF_CLOSE || *at == CLOSE))) return;
        if (header[0] == wanted && *at == DATA) append(meant, at + MUX_HEADER, header[1]);
    }
}

static void reset(void) {
    mux_is_paused = false;
    mux_forget_streams();
    mux_want();
    assert(!streams && !stream_count);
    for (struct listener *each; (each = listeners); free(each)) {
        listeners = each->next;
        close(each->fd);
        free(each->address);
    }
    want_by(0);
    await();
}

// Each stream gets its own bytes, in order, and none after its end or from another stream.
void check_mux(const char *data, size_t size, uint32_t first, int (*on_frame)(int, uint32_t, struct reader)) {
    int line[2], ends[2][2];
    bool is_refused = false, has_lost_streams = false;
    if (size < 2) return;
    must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, line), "socketpair");
    mux_start(line[0], line[0], first, on_frame);
    for (int index = 0; index < 2; index++) {
        must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends[index]), "socketpair");
        mux_open(ends[index][0], index ? DIAL : OPEN_REQUEST, &(struct buffer){0});
    }
    struct reader piece = {0};
    for (int count = 0; count < MOST_PIECES && !is_refused && next_piece(data, size, &piece); count++) {
        must(write_all(line[1], piece.at, piece.end - piece.at), "writing");
        mux_want();
        want_by(0);
        await();
        is_refused = mux_advance() < 0;
        while (read(line[1], chunk, sizeof chunk) > 0) continue;
        // A pause holds bytes back, and a new start forgets them.
        has_lost_streams |=
            memchr(piece.at, PAUSE, piece.end - piece.at) || memchr(piece.at, START, piece.end - piece.at);
    }
    for (struct stream *each = streams; each; each = each->next)
        assert(is_refused || (length(&each->unwritten) <= WINDOW && each->credit <= WINDOW));
    reset();
    for (int index = 0; index < 2; index++) {
        BUFFER(got);
        BUFFER(meant);
        read_all(ends[index][1], &got, WINDOW);
        meant_for(first + 2 * index, data + 1, piece.end, &meant);
        assert(length(&got) <= length(&meant) && !memcmp(front(&got), front(&meant), length(&got)));
        assert(is_refused || has_lost_streams || length(&got) == length(&meant));
        close(ends[index][1]);
    }
    close(line[0]);
    close(line[1]);
}
