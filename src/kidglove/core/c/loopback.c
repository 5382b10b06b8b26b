// The loopback of a sandbox that shares the host's network, for its supervisor and its monitor alike.
//
// Its servers listen on an address of 127.0.0.0/8 that was drawn for it, so they take no port of the host's or of
// another sandbox's. The proxy has no port at all: each of its listeners is a Unix socket in a folder that no command
// can reach, and is handed the far end of each connection.
#include "core.h"
#if LINUX

#include <arpa/inet.h>
#include <sys/un.h>

#define BACKLOG 1024

uint32_t own_address;
static uint32_t spare_address; // on which no server listens
static int folder = -1;

OPERATION(loopback) {
    folder = FD(0);
    own_address = arg[1].number;
    spare_address = own_address + 1;
    return 0;
}

// Since it is tied to that device, nothing can make it send beyond this machine.
int loopback_socket(int flags) {
    int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3) < 0) release(&made);
    return made;
}

#define AT(host, port)                                                                                                 \
    (struct sockaddr *)&(struct sockaddr_in){AF_INET, htons(port), {htonl(host)}, {0}}, sizeof(struct sockaddr_in)

static int port_of(int socket) {
    struct sockaddr_in address;
    TRY(getsockname(socket, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return ntohs(address.sin_port);
}

// A server of the host's on every address is on the sandbox's too. This fails if there is one, and keeps one away.
static int reserve(int port) {
    int made = loopback_socket(0);
    if (made >= 0 && bind(made, AT(spare_address + (getpid() & 0xFF), port)) < 0) release(&made);
    return made;
}

// A link in the folder says which port stands in for one that the host has taken, or keeps for root.
static int real_port(int port) {
    char name[16], real[16] = "";
    snprintf(name, sizeof name, "%d", port);
    return readlinkat(folder, name, real, sizeof real - 1) < 0 ? port : atoi(real);
}

// Returns the port as commands know it.
int bind_loopback(int socket, int port) {
    char name[16], real[16];
    SCOPED int reserved = port ? reserve(real_port(port)) : -1;
    if (!port || reserved >= 0)
        return bind(socket, AT(own_address, real_port(port))) < 0 ? -1 : port ? port : port_of(socket);
    TRY(bind(socket, AT(own_address, 0)));
    snprintf(name, sizeof name, "%d", port);
    snprintf(real, sizeof real, "%d", port_of(socket));
    unlinkat(folder, name, 0);
    return symlinkat(real, folder, name) < 0 ? -1 : port;
}

int finish_connecting(int socket, int milliseconds) {
    int code = 0;
    if (poll(&(struct pollfd){socket, POLLOUT, 0}, 1, milliseconds) <= 0) return refuse(EINPROGRESS);
    TRY(getsockopt(socket, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof code}));
    // So that it is free for another try.
    if (code) connect(socket, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    return code ? refuse(code) : 0;
}

// To a server of the sandbox's. The socket must not wait.
int connect_loopback(int socket, int port) {
    SCOPED int reserved = port ? reserve(port = real_port(port)) : -1;
    if (reserved < 0) return refuse(ECONNREFUSED);
    return !connect(socket, AT(own_address, port)) ? 0 : errno == EINPROGRESS ? finish_connecting(socket, 0) : -1;
}

// Connect the socket, and return the other end. Whoever else has found the listener is turned away.
int pair_with(int socket) {
    static int listener = -1;
    if (listener < 0) {
        TRY(listener = loopback_socket(SOCK_NONBLOCK));
        if (bind(listener, AT(spare_address, 0)) < 0 || listen(listener, BACKLOG) < 0) release(&listener);
        TRY(listener);
    }
    struct sockaddr_in ours, theirs;
    if (connect(socket, AT(spare_address, port_of(listener))) < 0 && errno != EINPROGRESS) return -1;
    TRY(getsockname(socket, (struct sockaddr *)&ours, &(socklen_t){sizeof ours}));
    for (double deadline = now() + 2; now() < deadline;) {
        int end = accept4(listener, (struct sockaddr *)&theirs, &(socklen_t){sizeof theirs}, SOCK_CLOEXEC);
        if (end >= 0 && theirs.sin_port == ours.sin_port && theirs.sin_addr.s_addr == ours.sin_addr.s_addr) return end;
        if (end < 0 && errno != EAGAIN) return -1;
        if (end < 0) poll(&(struct pollfd){listener, POLLIN, 0}, 1, 100);
        release(&end);
    }
    return refuse(ETIMEDOUT);
}

// By way of the folder's descriptor, since an address can hold only a short path.
static struct sockaddr_un proxys_address(int kind, const char *host, int port) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%d %.46s %d", folder, kind, host, port);
    return address;
}

// As `open_socket`. An outgoing one is connected already.
int open_proxys_socket(int kind, const char *host, int port) {
    struct sockaddr_un address = proxys_address(kind, host, port);
    int made = kind == OUTGOING ? loopback_socket(SOCK_NONBLOCK) : socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    TRY(made);
    if (kind == OUTGOING) {
        if (connect_loopback(made, port) < 0 && (errno != EINPROGRESS || finish_connecting(made, 2000) < 0))
            release(&made);
        return made;
    }
    unlink(address.sun_path);
    if (bind(made, (struct sockaddr *)&address, sizeof address) < 0 || listen(made, BACKLOG) < 0) release(&made);
    return made;
}

// Fails unless the proxy listens for that.
int reach_proxy(int kind, uint32_t host, int port) {
    char text[INET_ADDRSTRLEN];
    struct sockaddr_un address =
        proxys_address(kind, inet_ntop(AF_INET, &(uint32_t){htonl(host)}, text, sizeof text), port);
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made >= 0 && connect(made, (struct sockaddr *)&address, sizeof address) < 0) release(&made);
    return made;
}

int hand_to_proxy(int proxy, int end, uint32_t host, int port) {
    struct sockaddr_in destination = {AF_INET, htons(port), {htonl(host)}, {0}};
    return send_with(proxy, &destination, sizeof destination, &(struct descriptors){{end}, 1}) < 0 ? -1 : 0;
}

#endif
