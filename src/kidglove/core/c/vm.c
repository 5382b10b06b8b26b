// A virtual machine's first process. Its plan readies the kernel and forks init. It then carries the kernel's file
// requests to the file server outside, whole, and carries out that one's orders. microvm/machine.py is the other end.
#include "core.h"
#if LINUX

#include <time.h>

#define LARGEST_MESSAGE ((1 << 18) + 4096)
#define SEED_SIZE 64
// /usr is mounted by itself, and its files are read without being opened. Its requests' ids have this bit set.
#define UNOPENED (1ULL << 63)
#define ADD_ENTROPY 0x40085203
#define RESEED 0x5207
enum { ORDER_PAUSE = 101, ORDER_RESUME = 102 }; // An order is a reply to request 0, with one of these for its error.
enum { INERT = 0x6, MOVE = 0x2000, VSOCK = 40, VSOCK_HOST = 2 };

struct header { // of a FUSE request or reply
    uint32_t size;
    int32_t kind;
    uint64_t id;
};

struct resume {
    int64_t nanoseconds;
    char seed[SEED_SIZE];
    int64_t view; // 1 or 2 for a machine that is yet to become a sandbox, else 0
};

static int channel, views[2], system_view, view = -1, booted[2] = {-1, -1};
static bool is_carrying;
static pid_t init;
static char message[LARGEST_MESSAGE];

OPERATION(module) { return syscall(SYS_finit_module, FD(0), "", 0); }

// The virtio serial port of that number, or the host's vsock port if the kernel's command line says so.
OPERATION(vm_port) {
    if (getenv("kidglove_channel")) {
        struct {
            uint16_t family, reserved;
            uint32_t port, machine, zero;
        } host = {VSOCK, 0, arg[1].number, VSOCK_HOST, 0};
        int connection = set_name(arg[0].text, socket(VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0));
        return connection < 0 ? -1 : connect(connection, (struct sockaddr *)&host, sizeof host);
    }
    SCOPED int devices = open_folder(AT_FDCWD, "/dev");
    for (double deadline = now() + 20; now() < deadline; nap(0.01)) {
        NAMES(names);
        TRY(list_names(devices, &names));
        for (size_t index = 0; index < names.count; index++) {
            char *name = names.each[index];
            if (!starts_with(name, "vport") || strcmp(strrchr(name, 'p') + 1, arg[1].text)) continue;
            int port = openat(devices, name, O_RDWR | O_CLOEXEC);
            if (port < 0 && errno == ENXIO) continue; // The driver shows a port before it is ready.
            TRY(set_name(arg[0].text, port));
            return poll(&(struct pollfd){port, POLLOUT, 0}, 1, -1); // until the host's end is connected
        }
    }
    return refuse(ENODEV);
}

// Mounting asks only for the protocol's version, so it can be done, and answered, before there is a view.
OPERATION(fuse) {
    char options[256];
    struct header header;
    int requests = set_name(arg[0].text, open("/dev/fuse", O_RDWR | O_CLOEXEC));
    TRY(requests);
    if (snprintf(options, sizeof options, "fd=%d,%s", requests, arg[2].text) >= (int)sizeof options ||
        arg[3].size > 256)
        return refuse(E2BIG);
    TRY(mkdir(arg[1].text, 0755));
    TRY(syscall(SYS_mount, "fuse", arg[1].text, "fuse", INERT, options));
    TRY(read(requests, message, sizeof message));
    memcpy(&header, message, sizeof header);
    memcpy(message, &(struct header){sizeof header + arg[3].size, 0, header.id}, sizeof header);
    memcpy(message + sizeof header, arg[3].text, arg[3].size);
    TRY(write_all(requests, message, sizeof header + arg[3].size));
    return without_waits(requests);
}

// The initial filesystem cannot be switched away from as others can.
OPERATION(move_root) {
    TRY(fchdir(FD(0)));
    TRY(syscall(SYS_mount, ".", "/", NULL, MOVE, NULL));
    TRY(chroot("."));
    return chdir("/");
}

static int acknowledge(void) { return write_all(channel, (uint32_t[10]){40}, 40); }

// Init is stopped meanwhile, so that it thaws no process before the clock and the randomness are new.
static int obey(int order, const char *payload, size_t size, int random) {
    struct resume resume;
    is_carrying = order == ORDER_RESUME;
    if (is_carrying) {
        struct {
            int bits, size;
            char seed[SEED_SIZE];
        } entropy = {8 * SEED_SIZE, SEED_SIZE, {0}};
        if (size != sizeof resume) return refuse(EBADMSG);
        memcpy(&resume, payload, size);
        memcpy(entropy.seed, resume.seed, SEED_SIZE);
        TRY(clock_settime(CLOCK_REALTIME,
                          &(struct timespec){resume.nanoseconds / 1000000000, resume.nanoseconds % 1000000000}));
        TRY(syscall(SYS_ioctl, random, ADD_ENTROPY, &entropy));
        TRY(syscall(SYS_ioctl, random, RESEED, 0));
        if (resume.view) view = views[resume.view == 2];
    }
    kill(init, is_carrying ? SIGCONT : SIGSTOP);
    return acknowledge();
}

// A serial port yields a page at a time, whatever the messages' bounds.
static int take_replies(int random) {
    static struct buffer received;
    struct header header;
    if (fill(&received, channel, sizeof chunk) <= 0) return refuse(EPIPE);
    for (; length(&received) >= sizeof header; consume(&received, header.size)) {
        memcpy(&header, front(&received), sizeof header);
        if (header.size < sizeof header || header.size > LARGEST_MESSAGE) return refuse(EBADMSG);
        while (length(&received) < header.size)
            if (fill(&received, channel, header.size - length(&received)) <= 0) return refuse(EPIPE);
        int device = header.id & UNOPENED ? system_view : view;
        header.id &= ~UNOPENED;
        memcpy(front(&received), &header, sizeof header);
        if (!header.id) TRY(obey(header.kind, front(&received) + sizeof header, header.size - sizeof header, random));
        else if (write(device, front(&received), header.size) < 0 && errno != ENOENT) return -1; // or it was given up
    }
    return 0;
}

static int pass_request(int device) {
    ssize_t size = read(device, message, sizeof message);
    if (size < 0) return errno == EAGAIN ? 0 : -1; // Its caller has been killed.
    if (device == system_view) message[sizeof(struct header) - 1] |= (char)(UNOPENED >> 56);
    return write_all(channel, message, size);
}

// The child goes on with the plan. The boot snapshot is taken at the first acknowledgement, once the child is ready.
OPERATION(carry) {
    channel = FD(0);
    memcpy(views, (int[]){FD(1), FD(2)}, sizeof views);
    system_view = FD(3);
    TRY(make_pipe(booted));
    TRY(init = fork());
    if (!init) return 0;
    release(&booted[1]);
    int ended = syscall(NR_PIDFD_OPEN, init, 0), random = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    if (ended < 0 || random < 0 || read(booted[0], message, 1) != 1) finish(1);
    for (must(acknowledge(), "writing"), step = "carrying file requests";;) {
        want(channel, POLLIN);
        want(ended, POLLIN);
        if (is_carrying) want(view, POLLIN), want(system_view, POLLIN);
        await();
        if (ready(ended)) finish(1);
        if (ready(channel)) TRY(take_replies(random)); // One may be an order to pause.
        if (is_carrying && ready(view)) TRY(pass_request(view));
        if (is_carrying && ready(system_view)) TRY(pass_request(system_view));
    }
}

// It closes every descriptor but the stream to the shim.
OPERATION(nested) {
    TRY(write_all(booted[1], ".", 1));
    TRY(dup2(take_named(arg[0].text), 0));
    op_keep(NULL, 0);
    run_nested(0, 0);
}

// The kernel panics when this process ends, and that ends the machine.
static void let_console_drain(void) { nap(0.05); }

void run_vm(void) {
    struct buffer text = {0};
    before_exit = let_console_drain;
    int file = open("/plan", O_RDONLY | O_CLOEXEC);
    must(read_all(file, &text, MAX_REQUEST), "reading the plan");
    release(&file);
    plan = reader_of(&text);
    run_plan();
    finish(1);
}

#endif
