// The shim: the monitor's child where a runtime runs init. It starts that runtime, and carries all that crosses to it.
//
// Whatever comes from the runtime is untrusted. It can fill the streams that the client opened, reach the monitor's
// loopback, and give a reason for failing, which is passed on as text. Any other frame ends the sandbox.
#include "core.h"
#if LINUX

#include <netinet/in.h>

#define KEPT_COMPLAINTS (1 << 14)
#define LONGEST_OBSTACLE 600
#define PAUSE_TIMEOUT 100
#define SAVE_TIMEOUT 600

enum { VARIABLES, STARTING, SAVING, RESUMING, COMMAND_LINES }; // The last takes the runtime's place, if saving ends it.
static char **lines[COMMAND_LINES];
static int its_streams[3], complaints_pipe, child_ended, high_descriptor;
static pid_t runtime, saver;
static int saver_status;
static bool has_ended, has_answered, has_processes;
static int awaited;
static char obstacle[LONGEST_OBSTACLE + 1];

// One socket for each port of init's that asks the proxy's resolver. The oldest makes way.
static struct {
    int fd;
    uint32_t port;
} askers[256];
static size_t asker_count;

OPERATION(runtime) {
    if (arg[0].number < 0 || arg[0].number >= COMMAND_LINES) return refuse(EINVAL);
    lines[FD(0)] = strings_of(&(struct record){arg + 1, count - 1}) + 1;
    return 0;
}

static pid_t start(int line, const int streams[3]) {
    must(lines[line] && lines[line][0] && lines[VARIABLES] ? 0 : refuse(EINVAL), "it has no command line");
    pid_t pid = fork();
    must(pid, "fork");
    if (pid) return pid;
    report_to = -1;
    submit_to_supervisor();
    for (int stream = 0; stream < 3; stream++) must(dup2(streams[stream], stream), "dup2");
    // Each time that a process with threads outgrows its table of descriptors, the kernel stalls it for some 15 ms.
    // With this one inherited, gVisor's processes start with a large table.
    if (high_descriptor) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), high_descriptor);
    if (line == STARTING) run_plan(); // What is left of the plan confines the runtime.
    restore_signals();
    execve(lines[line][0], lines[line], lines[VARIABLES]);
    fail(lines[line][0]);
}

static void attend_to_runtime(void) {
    int status;
    if (read(child_ended, chunk, 4096) > 0) {
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
            has_ended |= pid == runtime;
            if (pid == saver) saver = 0, saver_status = status;
        }
    }
    fill(&complaints, complaints_pipe, 1 << 16);
    if (length(&complaints) > KEPT_COMPLAINTS) consume(&complaints, length(&complaints) - KEPT_COMPLAINTS);
}

static _Noreturn void give_up(const char *why) {
    attend_to_runtime();
    errno = 0;
    fail(why);
}

// Any datagram may be lost.
static void ask_resolver(uint32_t port, struct reader question) {
    struct sockaddr_in resolver = {.sin_family = AF_INET, .sin_port = htons(53), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    size_t index = 0, known = LESSER(asker_count, COUNT(askers));
    while (index < known && askers[index].port != port) index++;
    if (index == known) {
        index = asker_count++ % COUNT(askers);
        if (index < known) release(&askers[index].fd);
        askers[index].fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        askers[index].port = port;
    }
    sendto(askers[index].fd, question.at, question.end - question.at, 0, (struct sockaddr *)&resolver, sizeof resolver);
}

int shim_hear(int kind, uint32_t number, struct reader payload) {
    if (kind == DATAGRAM) {
        ask_resolver(number, payload);
    } else if (kind == READY || kind == PAUSED) {
        has_answered |= kind == awaited;
        if (kind == READY || kind != awaited) return 0;
        has_processes = number;
        snprintf(obstacle, sizeof obstacle, "%.*s", (int)(payload.end - payload.at), payload.at);
    } else {
        return refuse(EPROTO);
    }
    return 0;
}

// Each socket that the proxy holds here gets a counterpart in init's network.
static void mirror(int kind, const char *address, int64_t port) {
    BUFFER(target);
    add_target(&target, address, port);
    if (kind == LISTENER) mux_send(LISTEN, 0, front(&target), length(&target));
    if (kind == OUTGOING) mux_listen(address, port);
}

// One round of the loop. `requests` is -1 while the shim waits for an answer.
static void take_turn(int requests) {
    size_t known = mux_is_paused ? 0 : LESSER(asker_count, COUNT(askers));
    want(requests, POLLIN);
    want(child_ended, POLLIN);
    want(complaints_pipe, POLLIN);
    for (size_t index = 0; index < known; index++) want(askers[index].fd, POLLIN);
    if (requests >= 0) proxy_want();
    mux_want();
    await();
    if (ready(child_ended) || ready(complaints_pipe)) attend_to_runtime();
    for (size_t index = 0; index < known; index++) {
        ssize_t size = ready(askers[index].fd) ? recv(askers[index].fd, chunk, MAX_DATAGRAM, 0) : -1;
        if (size >= 0 && !mux_is_congested()) mux_send(DATAGRAM, askers[index].port, chunk, size);
    }
    proxy_advance(mirror);
    if (mux_advance() < 0) give_up(errno == EPIPE ? "it closed its pipes" : "it sent a malformed frame");
}

static void await_answer(int kind, double timeout) {
    awaited = kind;
    has_answered = false;
    for (double deadline = now() + timeout; !has_answered; take_turn(-1)) {
        if (has_ended) give_up("it ended");
        if (now() > deadline) give_up("it did not answer in time");
        want_by(deadline);
    }
}

// Have the runtime save its memory, and start what takes its place if that ends it.
static void save_runtime(void) {
    bool must_resume = lines[RESUMING] && lines[RESUMING][0];
    clear(&complaints);
    saver = start(SAVING, (int[]){1, its_streams[2], its_streams[2]});
    for (double deadline = now() + SAVE_TIMEOUT; saver || (must_resume && !saver_status && !has_ended); take_turn(-1)) {
        if (now() > deadline) give_up("its memory was not saved in time");
        want_by(deadline);
    }
    if (saver_status) give_up("its memory could not be saved");
    if (must_resume) runtime = start(RESUMING, its_streams), has_ended = false;
}

// The answer says whether there were processes to save, and what prevented that.
static void save(int answer_to, double timeout) {
    BUFFER(answer);
    int usual = report_to;
    report_to = answer_to;
    mux_is_paused = true;
    mux_send(PAUSE, 0, NULL, 0);
    await_answer(PAUSED, PAUSE_TIMEOUT);
    add_number(&answer, has_processes);
    add_text(&answer, obstacle);
    end_record(&answer);
    if (has_processes && !*obstacle) save_runtime();
    mux_is_paused = false;
    mux_send(GO_ON, 0, NULL, 0);
    await_answer(READY, timeout);
    send_message(answer_to, &answer, NULL); // The client may have been interrupted.
    report_to = usual;
}

// Where the client has started the runtime, the last two are the pipes from it and to it.
OPERATION(shim) {
    int requests = FD(0), input[2], output[2], errors[2];
    double timeout = arg[2].number;
    high_descriptor = FD(3);
    // Pipes, since gVisor cannot save a sandbox that holds one of the host's sockets.
    TRY(make_pipe(input) | make_pipe(output) | make_pipe(errors));
    memcpy(its_streams, (int[]){input[0], output[1], errors[1]}, sizeof its_streams);
    complaints_pipe = without_waits(errors[0]);
    child_ended = watch_children();
    int from_init = FD(4) < 0 ? output[0] : FD(4), to_init = FD(5) < 0 ? input[1] : FD(5);
    enlarge_pipe(from_init);
    enlarge_pipe(to_init);
    mux_start(from_init, to_init, 0, shim_hear);
    if (FD(4) < 0) runtime = start(STARTING, its_streams);
    mux_send(START, 0, arg[1].text, arg[1].size);
    each_planned_port(mirror);
    await_answer(READY, timeout);
    TRY(send_message(report_to, NULL, NULL));
    TRY(dup2(1, report_to));
    for (report_to = requests; !has_ended;) {
        struct descriptors sent;
        take_turn(requests);
        if (!ready(requests)) continue;
        // One descriptor is a request for init. Two ask for its memory to be saved.
        if (receive_with(requests, chunk, 1, &sent) <= 0) finish(0);
        expire_tables();
        if (sent.count == 1) mux_open(sent.each[--sent.count], OPEN_REQUEST, &(struct buffer){0});
        if (sent.count) save(sent.each[0], timeout);
        while (sent.count) release(&sent.each[--sent.count]);
    }
    give_up("it ended");
}

#endif
