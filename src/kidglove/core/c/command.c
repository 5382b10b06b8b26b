// One command, from its start until the last holder of its output has gone.
#include "core.h"

#include <termios.h>

enum { TIMED_OUT = 124, CANNOT_RUN = 126 };
#define GRACE 0.1 // after the command exits, for a child such as `>(tee log)` to finish its output
#define TERMINAL_BUFFER (1 << 17)
#define FULL_PIPE (1 << 16)
#define WORTH_MOVING (1 << 18)
#define END_OF_FILE 4
// Without a few descriptors of its own, init could neither hear a request to kill nor carry it out.
#define SPARE_DESCRIPTORS 16

bool is_running(const struct command *command) { return command->pid > 0 && command->status < 0; }

int resize_terminal(struct command *command, int rows, int columns) {
    return command->terminal < 0 ? 0 : ioctl(command->terminal, TIOCSWINSZ, &(struct winsize){rows, columns, 0, 0});
}

static int duplicate(int fd) { return fcntl(fd, F_DUPFD_CLOEXEC, 3); }

// Init cannot answer a call of its own: see renames.c.
static int open_device(const char *path) {
#if LINUX
    return syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_NOCTTY | O_CLOEXEC, 0, 0, UNHEARD);
#else
    return open(path, O_RDWR | O_NOCTTY | O_CLOEXEC);
#endif
}

static int open_terminal(struct command *command, struct field *arg, int *theirs) {
    struct termios modes;
    TRY(command->terminal = open_device("/dev/ptmx"));
    TRY(grantpt(command->terminal));
    TRY(unlockpt(command->terminal));
    char *name = ptsname(command->terminal);
    TRY(*theirs = name ? open_device(name) : -1);
    TRY(resize_terminal(command, FD(ROWS), FD(COLUMNS)));
    TRY(tcgetattr(*theirs, &modes));
    modes.c_iflag |= IUTF8;
    // Without its input, the person's own terminal stays cooked, and would add a second carriage return.
    if (!(FD(ON_TERMINAL) & 1)) modes.c_oflag &= ~OPOST;
    return tcsetattr(*theirs, TCSANOW, &modes);
}

// The fourth of `theirs` is the terminal, if there is one.
static int open_streams(struct command *command, struct field *arg, int theirs[4]) {
    int *ours[] = {&command->input, &command->outputs[0].fd, &command->outputs[1].fd}, ends[2];
    struct rlimit most;
    if (FD(ON_TERMINAL)) TRY(open_terminal(command, arg, &theirs[3]));
    command->types_on_terminal = FD(ON_TERMINAL) & 1;
    TRY(getrlimit(RLIMIT_NOFILE, &most));
    for (int stream = 0; stream < 3; stream++) {
        if (FD(ON_TERMINAL) >> stream & 1) {
            TRY(theirs[stream] = duplicate(theirs[3]));
            if (stream < 2) TRY(*ours[stream] = without_waits(duplicate(command->terminal)));
        } else if (stream == 0 && !FD(HAS_INPUT)) {
            TRY(theirs[0] = open("/dev/null", O_RDONLY | O_CLOEXEC));
        } else if (stream == 2 && FD(MERGE_STDERR)) {
            TRY(theirs[2] = duplicate(theirs[1]));
        } else {
            TRY(make_pipe(ends));
            theirs[stream] = ends[stream > 0];
            *ours[stream] = without_waits(ends[stream == 0]);
        }
        if ((rlim_t)theirs[stream] + SPARE_DESCRIPTORS > most.rlim_cur) return refuse(EMFILE);
    }
    return 0;
}

static void report(struct command *command, int kind, const void *payload, size_t size) {
    command->is_reported = true;
    command->is_past_grace = false;
    command->deadline = NEVER;
    link_send(&command->link, kind, payload, size);
}

static int spawn(struct command *command, struct request *request, int theirs[4]) {
    TRY(try_folder(request->arg[FOLDER].text));
    TRY(open_streams(command, request->arg, theirs));
    // A group that the command does not lead takes a further process for a moment, and there may be room for one only.
    for (int may_lead = 0; may_lead < 2; may_lead++) {
        for (int limit = 0; limit < LIMITS; limit++) command->hits_before[limit] = hits(limit);
        command->pid = spawn_command(request, theirs, theirs[3], &command->group, may_lead);
        if (command->pid > 0 || errno != EAGAIN) return command->pid;
    }
    command->status = CANNOT_RUN;
    return command->limit = PIDS;
}

// Ctrl-C, for a gVisor whose terminals pass it on as a letter and do not say which job is in the foreground.
// It interrupts the newest job if what was typed asks for that, and leaves what is still to be read.
static void deliver_interrupt(struct command *command, struct reader *typed) {
    struct termios modes;
    char *after = NULL;
    pid_t oldest = INT_MAX, newest = 0;
    if (tcgetattr(command->terminal, &modes) || !(modes.c_lflag & ISIG) || !modes.c_cc[VINTR]) return;
    for (char *at = typed->at; at < typed->end; at++)
        if ((cc_t)*at == modes.c_cc[VINTR]) after = at + 1;
    if (!after) return;
    scan_processes();
    EACH_PROCESS (each)
        if (each->session == command->pid && !each->is_dead)
            oldest = LESSER(oldest, each->group), newest = GREATER(newest, each->group);
    // Out of line mode, it may be a shell at its prompt, whose jobs are all in the background.
    if (!newest || (oldest != newest && !(modes.c_lflag & ICANON))) return;
    kill(-newest, SIGINT);
    typed->at = after;
}

static void feed(struct command *command) {
    if (command->input >= 0 && drain(&command->unfed, command->input) < 0) release(&command->input);
    if (command->input_has_ended && !length(&command->unfed)) release(&command->input);
    if (command->input < 0) clear(&command->unfed);
}

static void take_input(struct command *command) {
    struct reader data;
    int kind;
    while ((kind = next_frame(&command->link.received, &data)) > 0) {
        if (kind == INPUT && data.at < data.end) {
            command->is_mid_line = data.end[-1] != '\r' && data.end[-1] != '\n' && data.end[-1] != END_OF_FILE;
            if (terminals_lack_signals && command->types_on_terminal && command->input >= 0)
                deliver_interrupt(command, &data);
            append(&command->unfed, data.at, data.end - data.at);
        } else if (kind == END && command->types_on_terminal) {
            // In mid-line, the first only ends the line.
            append(&command->unfed, (char[]){END_OF_FILE, END_OF_FILE}, 1 + command->is_mid_line);
        } else if (kind == END) {
            command->input_has_ended = true;
        }
    }
    if (kind < 0) link_abandon(&command->link);
}

void start_command(struct command *command, struct request *request) {
    struct field *arg = request->arg;
    int theirs[] = {-1, -1, -1, -1};
    command->number = arg[NUMBER].number;
    command->status = command->input = command->terminal = command->outputs[0].fd = command->outputs[1].fd = -1;
    int result = spawn(command, request, theirs);
    for (size_t index = 0; index < COUNT(theirs); index++) release(&theirs[index]);
    command->deadline = arg[TIMEOUT_MS].number && command->pid > 0 ? now() + arg[TIMEOUT_MS].number / 1e3 : NEVER;
    if (result < 0) report(command, FAILED, &(uint8_t){LESSER(errno, 255)}, 1);
    else if (FD(ANNOUNCE)) link_send(&command->link, STARTED, &(uint32_t){GREATER(command->pid, 0)}, 4);
    if (command->pid > 0) note_group(command->group, command->number);
    if (command->pid > 0) note_group(command->pid, command->number); // `timeout` makes a group of its own.
    take_input(command);
}

void kill_command(struct command *command, int limit) {
    struct choice choice = {.kind = OF_COMMAND, .command = command->number};
    if (is_running(command)) { // Once it has been reaped, its ids may be another command's.
        choice.first = command->pid;
        choice.group = command->group;
        if (!command->limit) command->limit = limit;
    }
    if (command->pid > 0) kill_processes(choice);
}

void command_exited(struct command *command, int status) {
    command->status = command->limit == TIMEOUT ? TIMED_OUT : status;
    command->deadline = now() + GRACE;
    release(&command->input);
}

static bool is_terminal(struct command *command, int stream) { return stream == 0 && command->terminal >= 0; }

// The terminal itself stays open: closing it would hang up a command that has merely redirected its streams.
static void close_output(struct command *command, int stream) {
    release(&command->outputs[stream].fd);
    if (is_terminal(command, stream)) release(&command->input);
}

static void forward(struct command *command, int stream) {
    struct output *output = &command->outputs[stream];
    // Moving a torrent in small sips would take processor time from its source.
    if (output->is_enlarged && is_running(command) && waiting_in(output->fd) < WORTH_MOVING) nap(0.0001);
    ssize_t size = link_forward(&command->link, STDOUT + stream, output->fd, !is_terminal(command, stream));
    if (size < 0 && errno == EAGAIN) output->owed = 0;
    else if (size <= 0) close_output(command, stream); // An error is a terminal's way of ending.
    else if (command->is_past_grace) output->owed -= size;
    if (size >= FULL_PIPE && !output->is_enlarged && !is_terminal(command, stream)) {
        output->is_enlarged = true;
        enlarge_pipe(output->fd);
    }
}

static void expire(struct command *command) {
    command->deadline = NEVER;
    if (is_running(command)) {
        kill_command(command, TIMEOUT);
        return;
    }
    command->is_past_grace = true;
    for (int stream = 0; stream < 2; stream++)
        command->outputs[stream].owed =
            is_terminal(command, stream) ? TERMINAL_BUFFER : waiting_in(command->outputs[stream].fd);
}

static bool is_drained(const struct command *command) {
    for (const struct output *each = command->outputs; each < command->outputs + 2; each++)
        if (each->fd >= 0 && (!command->is_past_grace || each->owed > 0)) return false;
    return true;
}

static int limit_hit(const struct command *command) {
    if (command->limit) return command->limit;
    // The counters are the sandbox's. A command that succeeded beside others is not blamed.
    for (int limit = 0; limit < LIMITS && (command->status || !command->shared_the_sandbox); limit++)
        if (hits(limit) > command->hits_before[limit]) return limit;
    return NO_LIMIT;
}

// Reading one side only while the other has room is all the flow control there is.
void command_want(struct command *command) {
    bool is_held_up = is_congested(&command->link), has_input = length(&command->unfed);
    for (int stream = 0; stream < 2 && !is_held_up; stream++) want(command->outputs[stream].fd, POLLIN);
    want(command->link.fd, (has_input ? 0 : POLLIN) | (is_held_up ? POLLOUT : 0));
    if (has_input) want(command->input, POLLOUT);
    bool has_news = command->is_past_grace || (command->status >= 0 && is_drained(command));
    want_by(has_news && !is_held_up && !command->is_reported ? 0 : command->deadline);
}

// False once it is over, and holds nothing.
bool command_advance(struct command *command) {
    struct link *link = &command->link;
    if (ready(link->fd) & (POLLHUP | POLLERR)) {
        link_abandon(link);
    } else if (ready(link->fd) & POLLIN) {
        link_receive(link);
        take_input(command);
    }
    link_flush(link);
    feed(command);
    if (command->deadline < NEVER && now() >= command->deadline) expire(command);
    for (int stream = 0; stream < 2 && !is_congested(link); stream++) {
        struct output *output = &command->outputs[stream];
        if (output->fd >= 0 && output->is_unwanted) close_output(command, stream);
        else if (output->fd >= 0 && (ready(output->fd) || command->is_past_grace)) forward(command, stream);
    }
    if (command->status >= 0 && !command->is_reported && !is_congested(link) && is_drained(command))
        report(command, EXITED, (uint8_t[]){command->status, limit_hit(command), has_children}, 3);
    if (link->fd >= 0 && (link->is_lost || (command->is_reported && !is_congested(link)))) {
        link_close(link); // From here on output is read and dropped, so that a daemon does not die of a broken pipe.
        if (is_running(command) && command->number >= 0) kill_command(command, NO_LIMIT);
    }
    if (link->fd >= 0 || is_running(command) || command->outputs[0].fd >= 0 || command->outputs[1].fd >= 0) return true;
    release(&command->input);
    release(&command->terminal);
    clear(&command->unfed);
    return false;
}
