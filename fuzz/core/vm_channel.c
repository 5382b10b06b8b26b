// The replies and orders that a VM's first process reads. No clock is set, and no process is signalled.
#include "harness.h"

#include <time.h>

static int succeed(UNUSED long first, ...) { return 0; }

// Whatever is passed to the kernel's FUSE device is one whole reply.
static ssize_t take_reply(UNUSED int device, const char *reply, size_t size) {
    uint32_t promised;
    OWNED char *copy = exact_copy(reply, size);
    assert(size >= 16);
    memcpy(&promised, copy, sizeof promised);
    assert(promised == size);
    return size;
}

// `take_replies` keeps its buffer to itself, and the next input must find that empty.
static struct buffer *kept;
#define fill(buffer, ...) fill(kept = (buffer), __VA_ARGS__)
#define clock_settime succeed
#define kill succeed
#define syscall succeed
#define write take_reply
#define write_all succeed
#include "vm.c"

TARGET {
    channel = file_holding(data, size);
    while (!take_replies(-1)) continue;
    clear(kept);
    close(channel);
    return 0;
}
