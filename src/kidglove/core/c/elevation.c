// Root for one user, without a setuid program: `sudo` asks init, which has a helper run the command.
//
// Nothing listens until the client names that user, so no file, image or snapshot can bring this about. Init itself
// reads nothing from a caller, and its helper only one byte until the kernel has vouched for the sender.
#include "core.h"
#if LINUX

#include <sys/un.h>

#define ADDRESS "\0kidglove-sudo" // in the sandbox's own network namespace
#define BACKLOG 128
#define RETRY 0.1 // seconds, when init is short of descriptors

// Init's helper and then the caller send a byte, by which each learns who the other is.
// A caller's message is three records: its umask and soft limits, its arguments, and its variables. These descriptors
// come with it. Then each byte from the caller is a signal, and the answer is the command's wait status.
enum { CALLERS_FOLDER = 3, SENT_DESCRIPTORS };
enum { RESOURCES = 16 };

static const struct sockaddr_un address = {AF_UNIX, ADDRESS};
static const socklen_t address_size = offsetof(struct sockaddr_un, sun_path) + sizeof ADDRESS - 1;
static int listener = -1;
static uid_t sudoer;
static double resting_until;

bool is_sudoer(int64_t user) { return listener >= 0 && user == sudoer; }

int allow_sudo(int64_t user) {
    if (listener >= 0) return user == sudoer ? 0 : refuse(EEXIST);
    if (!user || geteuid() || spawner >= 0) return refuse(EINVAL);
    SCOPED int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    TRY(made);
    TRY(bind(made, (const struct sockaddr *)&address, address_size));
    TRY(listen(made, BACKLOG));
    sudoer = user;
    return listener = fcntl(made, F_DUPFD_CLOEXEC, 3);
}

void forbid_sudo(void) { release(&listener); }

static int pass_credentials(int connection, int is_on) {
    return setsockopt(connection, SOL_SOCKET, SO_PASSCRED, &is_on, sizeof is_on);
}

// The kernel's word for who sent the next byte. A process outside the sandbox has no id here, and is refused.
static int hear_greeting(int connection, struct ucred *sender) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof *sender)];
    } attachment = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = &attachment};
    message.msg_controllen = sizeof attachment;
    if (recvmsg(connection, &message, 0) != 1) return refuse(EPIPE);
    if (attachment.header.cmsg_level != SOL_SOCKET || attachment.header.cmsg_type != SCM_CREDENTIALS)
        return refuse(EPERM);
    memcpy(sender, CMSG_DATA(&attachment.header), sizeof *sender);
    return sender->pid > 0 ? 0 : refuse(EPERM);
}

// The limits hold the marks by which a timeout finds all that a command has started.
static void inherit(const struct record *settings) {
    umask(settings->fields[0].number);
    for (size_t resource = 0; resource + 1 < LESSER(settings->count, RESOURCES + 1); resource++) {
        struct rlimit limit;
        if (getrlimit(resource, &limit)) continue;
        limit.rlim_cur = LESSER((rlim_t)settings->fields[resource + 1].number, limit.rlim_max);
        setrlimit(resource, &limit);
    }
}

static int start_for(const struct ucred *caller) {
    BUFFER(message);
    RECORD(settings);
    RECORD(words);
    RECORD(variables);
    struct descriptors sent;
    TRY(receive_message(0, &message, &sent));
    struct reader reader = reader_of(&message);
    if (sent.count != SENT_DESCRIPTORS || read_record(&reader, &settings) || check_record(&settings, 0, "n*n") ||
        read_record(&reader, &words) || check_record(&words, 0, "s*s") || read_record(&reader, &variables) ||
        check_record(&variables, 0, "*s"))
        return refuse(EBADMSG);
    pid_t pid = fork();
    if (pid) {
        if (pid > 0) setpgid(pid, pid);
        for (size_t index = 0; index < sent.count; index++) close(sent.each[index]);
        return pid;
    }
    step = "sudo";
    setpgid(0, 0);
    for (int stream = 0; stream < 3; stream++) must(dup2(sent.each[stream], stream), "dup2");
    submit_to_supervisor();
    must(fchdir(sent.each[CALLERS_FOLDER]), "entering the folder");
    close_from(3);
    inherit(&settings);
    environ = strings_of(&variables) + 1;
    run_elevated(words.count, strings_of(&words) + 1, caller->uid, caller->gid);
}

// In a helper, whose descriptors 0 and 1 are the connection. The command does not outlive a caller that is killed.
static int serve(void) {
    struct ucred caller;
    TRY(pass_credentials(0, true));
    TRY(write_all(1, ".", 1));
    TRY(hear_greeting(0, &caller));
    if (caller.uid != sudoer) return refuse(EPERM);
    TRY(pass_credentials(0, false));
    int ended = watch_children(), status;
    pid_t pid = start_for(&caller), reaped;
    TRY(pid);
    while (!(reaped = waitpid(pid, &status, WNOHANG))) {
        uint8_t number;
        struct pollfd wanted[] = {{.fd = 0, .events = POLLIN}, {.fd = ended, .events = POLLIN}};
        if (poll(wanted, COUNT(wanted), -1) < 0) continue;
        if (wanted[1].revents) TRY(read(ended, chunk, sizeof chunk));
        if (!wanted[0].revents) continue;
        if (read(0, &number, 1) != 1) return kill(-pid, SIGKILL);
        kill(-pid, number);
    }
    TRY(reaped);
    return write_all(1, &status, sizeof status);
}

void sudo_want(void) {
    if (listener < 0) return;
    if (now() < resting_until) want_by(resting_until);
    else want(listener, POLLIN);
}

void sudo_advance(void) {
    if (!ready(listener)) return;
    struct ucred peer;
    SCOPED int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0) resting_until = now() + RETRY;
    if (connection < 0 || getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer})) return;
    if (peer.uid && peer.uid != sudoer) return; // This only spares a fork: gVisor answers with init's own id.
    set_oom_score(true);
    if (!fork_helper(connection, connection)) _exit(serve() < 0);
    set_oom_score(false);
}

// The rest is the caller's side.

static int to_helper = -1;

static void pass_on(int number) {
    int code = errno;
    // The command's group is an orphan, for which the kernel ignores a terminal's stop.
    if (write(to_helper, &(uint8_t){number == SIGTSTP ? SIGSTOP : number}, 1) == 1 && number == SIGTSTP) raise(SIGSTOP);
    errno = code;
}

static void add_strings(struct buffer *message, char **strings) {
    while (*strings) add_text(message, *strings++);
    end_record(message);
}

// Returns the command's wait status.
int ask_for_root(char **words) {
    static const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT};
    BUFFER(message);
    struct ucred helper;
    struct descriptors sent = {{0, 1, 2}, SENT_DESCRIPTORS};
    for (int stream = 0; stream < 3; stream++)
        if (fcntl(stream, F_GETFD) < 0) TRY(open("/dev/null", O_RDWR));
    // By this name it needs no right to the folder, which the caller may lack and root has.
    TRY(sent.each[CALLERS_FOLDER] = open("/proc/self/cwd", O_PATH | O_CLOEXEC));
    TRY(to_helper = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    TRY(pass_credentials(to_helper, true));
    TRY(connect(to_helper, (const struct sockaddr *)&address, address_size));
    TRY(hear_greeting(to_helper, &helper));
    if (helper.uid) return refuse(ECONNREFUSED); // Another user has taken the name.
    add_number(&message, umask(0));
    for (int resource = 0; resource < RESOURCES; resource++) {
        char digits[24];
        struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
        getrlimit(resource, &limit);
        add_field(&message, digits, snprintf(digits, sizeof digits, "%llu", (unsigned long long)limit.rlim_cur));
    }
    end_record(&message);
    add_strings(&message, words);
    add_strings(&message, environ);
    signal(SIGPIPE, SIG_IGN);
    TRY(write_all(to_helper, ".", 1));
    TRY(send_message(to_helper, &message, &sent));
    for (size_t index = 0; index < COUNT(passed_on); index++) {
        struct sigaction before, action = {.sa_handler = pass_on, .sa_flags = SA_RESTART};
        if (!sigaction(passed_on[index], NULL, &before) && before.sa_handler != SIG_IGN) // as under nohup
            sigaction(passed_on[index], &action, NULL);
    }
    int status;
    return read(to_helper, &status, sizeof status) == sizeof status ? status : refuse(EPIPE);
}

#else

bool is_sudoer(UNUSED int64_t user) { return false; }
int allow_sudo(UNUSED int64_t user) { return refuse(ENOTSUP); }
void forbid_sudo(void) {}
void sudo_want(void) {}
void sudo_advance(void) {}

#endif
