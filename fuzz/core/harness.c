#include "harness.h"

#include <net/if.h>
#include <sys/mman.h>

// An input may name any address and port. So every target has a network of its own, which holds only loopback.
int LLVMFuzzerInitialize(UNUSED int *argc, UNUSED char ***argv) {
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    must(unshare(CLONE_NEWUSER | CLONE_NEWNET), "making a network namespace");
    SCOPED int handle = socket(AF_INET, SOCK_DGRAM, 0);
    must(ioctl(handle, SIOCSIFFLAGS, &loopback), "bringing loopback up");
    signal(SIGPIPE, SIG_IGN);
    before_exit = abort; // No input may make a parser end the process.
    return 0;
}

char *exact_copy(const char *data, size_t size) { return memcpy(resized(NULL, size, 1), data, size); }

char *as_text(const char *data, size_t size) { return strndup(data, size); }

int file_holding(const char *data, size_t size) {
    int file = memfd_create("input", MFD_CLOEXEC);
    must(write_all(file, data, size), "writing the input");
    must(lseek(file, 0, SEEK_SET), "rewinding the input");
    return file;
}

bool next_piece(const char *data, size_t size, struct reader *piece) {
    if (!size) return false;
    piece->at = piece->at ? piece->end : (char *)data + 1;
    piece->end = piece->at + LESSER((uint8_t)*data + 1, data + size - piece->at);
    return piece->at < piece->end;
}
