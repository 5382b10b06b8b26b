// Sockets in a sandbox that has no network of its own.
//
// The supervisor makes each socket, keeps a copy, and binds and connects that copy to an address that it has read once.
// Those calls are never left to the kernel. All that is left to it is harmless on any socket that a command can have:
//
//   TCP   is tied to the loopback device. Its "localhost" is an address of this sandbox's alone: see loopback.c.
//   UDP   is really one of a pair of Unix sockets, whose other end goes to the proxy's resolver or nowhere.
//   Unix  ones are never of the kind that can send without being connected.
#include "supervisor.h"
#if LINUX

#include <netinet/in.h>

#define KIND_OF_SOCKET 0xF
#define DNS_PORT 53
#define FIRST_SWEEP 128

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_un local;
    };
    socklen_t size;
};

// Until it is connected or listens. From then on a copy would keep it open after its holders have closed it.
static struct copy {
    uint64_t inode;
    int fd, family, kind;
    bool is_connecting, is_held;
} *copies;
static size_t copy_count, next_sweep = FIRST_SWEEP;

// The addresses that commands gave, which are not the real ones. The oldest are forgotten.
enum { OWN_NAME, PEERS_NAME, DATAGRAM_NAME, KINDS_OF_NAME };
static struct name {
    uint64_t inode;
    struct address address;
} names[KINDS_OF_NAME][1024];
static size_t name_counts[KINDS_OF_NAME];

static void note_name(int kind, uint64_t inode, const struct address *address) {
    names[kind][name_counts[kind]++ % COUNT(*names)] = (struct name){inode, *address};
}

static const struct address *name_of(int kind, uint64_t inode) {
    for (size_t back = 1; back <= LESSER(name_counts[kind], COUNT(*names)); back++)
        if (names[kind][(name_counts[kind] - back) % COUNT(*names)].inode == inode)
            return &names[kind][(name_counts[kind] - back) % COUNT(*names)].address;
    return NULL;
}

static struct address v4(uint32_t host, int port) {
    return (struct address){.v4 = {AF_INET, htons(port), {htonl(host)}, {0}}, .size = sizeof(struct sockaddr_in)};
}

static int64_t inode_of(pid_t pid, const char *number) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%.16s", pid, number);
    if (stat(path, &status)) return refuse(EBADF);
    return S_ISSOCK(status.st_mode) ? (int64_t)status.st_ino : refuse(ENOTSOCK);
}

static int64_t callers_socket(void) {
    char number[16];
    snprintf(number, sizeof number, "%d", (int)current.arguments[0]);
    return inode_of(current.thread, number);
}

static struct copy *kept_copy(int64_t inode) {
    for (struct copy *each = copies; each < copies + copy_count; each++)
        if ((int64_t)each->inode == inode) return each;
    return NULL;
}

static void drop(struct copy *copy) {
    release(&copy->fd);
    *copy = copies[--copy_count];
}

static bool mark_held(pid_t pid, UNUSED const void *nothing) {
    NAMES(numbers);
    SCOPED int folder = pid == getpid() ? -1 : open_proc(pid, "fd", O_PATH);
    if (folder < 0 || list_names(folder, &numbers) < 0) return false;
    for (size_t index = 0; index < numbers.count; index++) {
        struct copy *copy = kept_copy(inode_of(pid, numbers.each[index]));
        if (copy) copy->is_held = true;
    }
    return false;
}

// Nothing tells of a socket's closing.
static void sweep(void) {
    for (size_t index = 0; index < copy_count; index++) copies[index].is_held = false;
    any_process(mark_held, NULL);
    for (size_t left = copy_count; left; left--)
        if (!copies[left - 1].is_held) drop(&copies[left - 1]);
    next_sweep = copy_count + FIRST_SWEEP;
}

CALL_HANDLER(make_socket) {
    int family = call->rest[0], type = call->rest[1], protocol = call->rest[2], kind = type & KIND_OF_SOCKET;
    int flags = (type & ~KIND_OF_SOCKET) | SOCK_CLOEXEC, ends[2] = {-1, -1};
    struct stat status;
    if (copy_count >= next_sweep) sweep();
    if (family == AF_INET && kind == SOCK_DGRAM && (!protocol || protocol == IPPROTO_UDP))
        TRY(socketpair(AF_UNIX, SOCK_SEQPACKET | flags, 0, ends));
    else if (family == AF_INET && kind == SOCK_STREAM && (!protocol || protocol == IPPROTO_TCP))
        TRY(ends[0] = ends[1] = loopback_socket(flags));
    else if (family == AF_UNIX)
        TRY(ends[0] = ends[1] = socket(family, (kind == SOCK_STREAM ? kind : SOCK_SEQPACKET) | flags, protocol));
    else
        TRY(ends[0] = ends[1] =
                family == AF_NETLINK ? socket(family, kind | flags, protocol) : refuse(EPROTONOSUPPORT));
    SCOPED int given = ends[0] == ends[1] ? -1 : ends[0];
    must(fstat(ends[0], &status), "fstat");
    copies = resized(copies, copy_count + 1, sizeof *copies);
    copies[copy_count++] = (struct copy){.inode = status.st_ino, .fd = ends[1], .family = family, .kind = kind};
    struct address unbound = v4(INADDR_ANY, 0);
    if (given >= 0) note_name(DATAGRAM_NAME, status.st_ino, &unbound);
    return give_descriptor(ends[0], type & SOCK_CLOEXEC ? O_CLOEXEC : 0);
}

// Of datagrams. This kind keeps their bounds too.
CALL_HANDLER(make_socket_pair) {
    int ends[2], numbers[2], type = call->rest[1];
    TRY(socketpair(call->rest[0], SOCK_SEQPACKET | (type & ~KIND_OF_SOCKET) | SOCK_CLOEXEC, call->rest[2], ends));
    for (int end = 0; end < 2; end++) {
        numbers[end] = add_descriptor(ends[end], -1, type & SOCK_CLOEXEC ? O_CLOEXEC : 0);
        release(&ends[end]);
    }
    return LESSER(numbers[0], numbers[1]) < 0 ? refuse(EMFILE) : write_memory(call->rest[3], numbers, sizeof numbers);
}

static int read_address(uint64_t pointer, socklen_t size, struct address *address) {
    *address = (struct address){.size = LESSER(size, sizeof address->local)};
    if (size < sizeof(sa_family_t) || size > sizeof(struct sockaddr_storage)) return refuse(EINVAL);
    return read_memory(pointer, address, address->size);
}

static bool is_loopback(const struct address *address) {
    return !address->v4.sin_addr.s_addr || ntohl(address->v4.sin_addr.s_addr) >> 24 == 127;
}

static bool has_path(struct call *call, const struct address *address) {
    snprintf(call->path, sizeof address->local.sun_path + 1, "%.*s", (int)sizeof address->local.sun_path,
             address->local.sun_path);
    return *call->path;
}

// Abstract names are the whole host's. The sandbox's get its address in front, and a digest of what then does not fit.
static struct address own_abstract(const struct address *given) {
    struct address real = {.local.sun_family = AF_UNIX};
    size_t size = given->size - offsetof(struct sockaddr_un, sun_path);
    uint64_t digest = 0xCBF29CE484222325;
    for (size_t index = 0; index < size; index++)
        digest = (digest ^ (uint8_t)given->local.sun_path[index]) * 0x100000001B3;
    int used = sprintf(real.local.sun_path + 1, "kidglove-%08x-%016llx", own_address, (unsigned long long)digest);
    real.size = offsetof(struct sockaddr_un, sun_path) + 1 + used;
    return real;
}

static long bind_path(struct call *call, struct place *place, int socket) {
    struct sockaddr_un real = {.sun_family = AF_UNIX};
    long result = find_name(call, place, MAKE, S_IFSOCK);
    if (result < 0) return result == -1 && errno == EEXIST ? refuse(EADDRINUSE) : result;
    if (strlen(place->name) >= sizeof real.sun_path) return refuse(ENAMETOOLONG);
    TRY(fchdir(place->parent));
    memcpy(real.sun_path, place->name, strlen(place->name));
    return note_made(place, bind(socket, (struct sockaddr *)&real, sizeof real));
}

static int find_proxy(uint32_t host, int port) {
    int proxy = reach_proxy(LISTENER, host, port);
    return proxy < 0 && errno != EAGAIN ? reach_proxy(LISTENER, INADDR_ANY, port) : proxy;
}

static long bind_port(uint64_t inode, struct address *address) {
    if (!is_loopback(address)) return refuse(EADDRNOTAVAIL);
    SCOPED int proxy = address->v4.sin_port ? find_proxy(INADDR_LOOPBACK, ntohs(address->v4.sin_port)) : -1;
    if (proxy >= 0) return refuse(EADDRINUSE);
    int port = bind_loopback(kept_copy(inode)->fd, ntohs(address->v4.sin_port));
    if (port < 0 && errno == EADDRINUSE) { // perhaps by a socket that only a copy keeps open
        sweep();
        port = kept_copy(inode) ? bind_loopback(kept_copy(inode)->fd, ntohs(address->v4.sin_port)) : refuse(EBADF);
    }
    address->v4.sin_port = htons(port);
    return LESSER(port, 0);
}

CALL_HANDLER(bind_own_socket) {
    struct address address;
    int64_t inode = callers_socket();
    TRY(inode);
    TRY(read_address(call->rest[1], call->rest[2], &address));
    struct copy *copy = kept_copy(inode);
    if (name_of(DATAGRAM_NAME, inode)) return address.v4.sin_port ? refuse(EOPNOTSUPP) : 0;
    if (!copy || address.any.sa_family != copy->family) return refuse(EINVAL);
    if (copy->family == AF_NETLINK) {
        TRY(bind(copy->fd, &address.any, address.size));
        return drop(copy), 0;
    }
    if (copy->kind == SOCK_DGRAM) return refuse(EOPNOTSUPP);
    if (copy->family == AF_INET) {
        TRY(bind_port(inode, &address));
    } else if (has_path(call, &address)) {
        PASS(bind_path(call, place, copy->fd));
        address.size = LESSER(offsetof(struct sockaddr_un, sun_path) + strlen(call->path) + 1, sizeof address.local);
    } else {
        if (address.size == sizeof(sa_family_t)) // It asks for any name.
            address.size += 1 + sprintf(address.local.sun_path + 1, "%05x", (unsigned)inode & 0xFFFFF);
        struct address real = own_abstract(&address);
        TRY(bind(copy->fd, &real.any, real.size));
    }
    note_name(OWN_NAME, inode, &address);
    return 0;
}

CALL_HANDLER(listen_on_socket) {
    struct address address = v4(INADDR_ANY, 0), bound = address;
    int64_t inode = callers_socket();
    TRY(inode);
    struct copy *copy = kept_copy(inode);
    if (!copy) return 0; // It listens already, and keeps the length of its queue.
    if (copy->family == AF_INET && copy->kind == SOCK_STREAM && !getsockname(copy->fd, &bound.any, &bound.size) &&
        ntohl(bound.v4.sin_addr.s_addr) != own_address) {
        TRY(bind_port(inode, &address)); // or the kernel would take every address
        note_name(OWN_NAME, inode, &address);
    }
    TRY((copy = kept_copy(inode)) ? listen(copy->fd, call->rest[1]) : refuse(EBADF));
    return drop(copy), 0;
}

// The only place where a datagram can go. It takes the pair's other end there, once.
static int reach_resolver(uint64_t inode, const struct address *address) {
    struct copy *copy = kept_copy(inode);
    if (address->any.sa_family != AF_INET || !is_loopback(address) || ntohs(address->v4.sin_port) != DNS_PORT)
        return refuse(ENETUNREACH);
    if (!copy) return 0;
    SCOPED int proxy = reach_proxy(DATAGRAMS, INADDR_LOOPBACK, DNS_PORT);
    TRY(proxy < 0 ? refuse(ECONNREFUSED) : hand_to_proxy(proxy, copy->fd, INADDR_LOOPBACK, DNS_PORT));
    return drop(copy), 0;
}

// The C library also connects one to each address of a name, to learn which it can reach. It sends nothing then.
static int connect_datagrams(uint64_t inode, const struct address *address) {
    struct address own = v4(INADDR_LOOPBACK, 0);
    if (address->any.sa_family == AF_UNSPEC) return 0;
    if (reach_resolver(inode, address) < 0 && (errno != ENETUNREACH || !is_loopback(address))) return -1;
    if (kept_copy(inode)) drop(kept_copy(inode));
    note_name(DATAGRAM_NAME, inode, &own);
    note_name(PEERS_NAME, inode, address);
    return 0;
}

static long connect_local(struct call *call, struct place *place, int socket, const struct address *address) {
    struct address real = own_abstract(address);
    if (has_path(call, address)) {
        PASS(find(call, place, (struct question){.kind = CONNECT, .follows = true}));
        if (place->handle < 0) return refuse(ENOENT);
        real.size = sizeof real.local;
        path_of(place->handle, real.local.sun_path);
    }
    return connect(socket, &real.any, real.size);
}

static long connect_port(int socket, const struct address *address) {
    uint32_t host = ntohl(address->v4.sin_addr.s_addr), named = host && host != own_address ? host : INADDR_LOOPBACK;
    int port = ntohs(address->v4.sin_port);
    SCOPED int proxy = find_proxy(named, port);
    if (proxy < 0 && errno == EAGAIN) return NOT_YET;
    if (proxy < 0) return is_loopback(address) ? connect_loopback(socket, port) : refuse(ENETUNREACH);
    SCOPED int other_end = pair_with(socket);
    return other_end < 0 ? -1 : hand_to_proxy(proxy, other_end, named, port);
}

CALL_HANDLER(connect_own_socket) {
    struct address address;
    int64_t inode = callers_socket();
    TRY(inode);
    TRY(read_address(call->rest[0], call->rest[1], &address));
    struct copy *copy = kept_copy(inode);
    if (name_of(DATAGRAM_NAME, inode) || (copy && copy->family == AF_INET && copy->kind == SOCK_DGRAM))
        return connect_datagrams(inode, &address);
    if (!copy) return refuse(EISCONN);
    if (address.any.sa_family != copy->family || copy->family == AF_NETLINK) return refuse(EAFNOSUPPORT);
    int flags = fcntl(copy->fd, F_GETFL);
    TRY(fcntl(copy->fd, F_SETFL, flags | O_NONBLOCK)); // A full queue must not hold the supervisor up.
    long result = copy->is_connecting       ? finish_connecting(copy->fd, 0)
                  : copy->family == AF_UNIX ? connect_local(call, place, copy->fd, &address)
                                            : connect_port(copy->fd, &address);
    int code = result == -1 ? errno : 0;
    fcntl(copy->fd, F_SETFL, flags);
    copy->is_connecting = code == EINPROGRESS;
    if ((code == EINPROGRESS || code == EAGAIN) && !(flags & O_NONBLOCK)) return NOT_YET;
    if (!result || code == EINPROGRESS) {
        note_name(PEERS_NAME, inode, &address);
        drop(copy);
    }
    return result == -1 ? refuse(code) : result;
}

// A Unix socket of this kind ignores the address.
CALL_HANDLER(send_datagram) {
    struct address address;
    int64_t inode = callers_socket();
    if (!name_of(DATAGRAM_NAME, inode)) return GO_ON_ITSELF;
    TRY(read_address(call->rest[0], call->rest[1], &address));
    TRY(reach_resolver(inode, &address));
    return GO_ON_ITSELF;
}

// Resolvers check who answers, and the kernel leaves the place for that as it finds it.
CALL_HANDLER(receive_datagram) {
    struct address resolver = v4(INADDR_LOOPBACK, DNS_PORT);
    struct msghdr header = {.msg_name = (void *)current.arguments[4]};
    if (!name_counts[DATAGRAM_NAME] || !name_of(DATAGRAM_NAME, callers_socket())) return GO_ON_ITSELF;
    if (current.number == SYS_recvmsg) TRY(read_memory(current.arguments[1], &header, sizeof header));
    else TRY(read_memory(current.arguments[5], &header.msg_namelen, sizeof header.msg_namelen));
    if (header.msg_name) write_memory((uintptr_t)header.msg_name, &resolver, LESSER(resolver.size, header.msg_namelen));
    return GO_ON_ITSELF;
}

CALL_HANDLER(get_socket_name) {
    int64_t inode = callers_socket();
    bool is_own = current.number == SYS_getsockname;
    const struct address *name = name_of(is_own ? OWN_NAME : PEERS_NAME, inode);
    socklen_t room;
    if (!name && !(is_own && (name = name_of(DATAGRAM_NAME, inode)))) return GO_ON_ITSELF;
    TRY(read_memory(call->rest[1], &room, sizeof room));
    TRY(write_memory(call->rest[0], name, LESSER(room, name->size)));
    return write_memory(call->rest[1], &name->size, sizeof room);
}

#endif
