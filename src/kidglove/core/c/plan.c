// Running a plan: a flat list of operations, in order, until one fails. They hand each other descriptors by name.
#include "core.h"

#define VERSION 1
#define MOST_NAMES 8192

struct reader plan;
struct descriptors passed, returned;

static struct name {
    char *text;
    int fd;
} *names;
static size_t name_count;

// `try` lets the next `left` operations fail, with one of these codes or, if none is given, with any.
static struct {
    int64_t left;
    int codes[8];
    size_t count;
} tolerated;

static struct name *find(const char *text) {
    for (size_t index = 0; index < name_count; index++)
        if (!strcmp(names[index].text, text)) return &names[index];
    return NULL;
}

int named(const char *text) {
    struct name *name = find(text);
    return name ? name->fd : -1;
}

// It takes over `fd`, and closes what had that name. A failure to make `fd` is passed through.
int set_name(const char *text, int fd) {
    struct name *name = find(text);
    TRY(fd);
    if (!name) {
        if (name_count == MOST_NAMES) return refuse(EMFILE);
        names = resized(names, name_count + 1, sizeof *names);
        name = &names[name_count++];
        *name = (struct name){copy_of(text), -1};
    }
    release(&name->fd);
    return name->fd = fd;
}

// The caller then owns the descriptor.
int take_named(const char *text) {
    struct name *name = find(text);
    int fd = named(text);
    if (name) name->fd = -1;
    return fd;
}

OPERATION(version) { return arg[0].number == VERSION ? 0 : refuse(EPROTO); }

OPERATION(step) {
    static char *kept;
    free(kept);
    step = kept = copy_of(arg[0].text);
    return 0;
}

OPERATION(try) {
    if (count - 1 > COUNT(tolerated.codes)) return refuse(E2BIG);
    tolerated.left = arg[0].number;
    for (tolerated.count = 0; tolerated.count < count - 1; tolerated.count++)
        tolerated.codes[tolerated.count] = FD(tolerated.count + 1);
    return 0;
}

OPERATION(take) {
    if (!passed.count) return refuse(EMFILE);
    int first = passed.each[0];
    memmove(passed.each, passed.each + 1, --passed.count * sizeof first);
    return set_name(arg[0].text, first);
}

OPERATION(give) {
    if (returned.count == MAX_DESCRIPTORS) return refuse(E2BIG);
    return returned.each[returned.count++] = take_named(arg[0].text);
}

OPERATION(close) { return close(take_named(arg[0].text)); }

static bool is_among(int fd, const struct field *arg, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (FD(index) == fd) return true;
    return false;
}

// A descriptor ignores mounts, and the monitor's lead to the host. So this closes all others, named or not.
OPERATION(keep) {
    int last = 2;
    for (size_t index = 0; index < count; index++) {
        arg[index].number = named(arg[index].text);
        last = GREATER(last, FD(index));
    }
    for (int fd = 3; fd < last; fd++)
        if (!is_among(fd, arg, count)) close(fd);
    close_from(last + 1);
    for (size_t index = 0; index < name_count; index++)
        if (!is_among(names[index].fd, arg, count)) names[index].fd = -1;
    return 0;
}

// These two follow links. They are for the kernel's own files, such as those of /proc/self.
OPERATION(open_file) { return set_name(arg[0].text, openat(FD(1), arg[2].text, FD(3) | O_CLOEXEC)); }

OPERATION(write) {
    SCOPED int file = openat(FD(0), arg[1].text, O_WRONLY | O_CLOEXEC);
    TRY(file);
    return write_all(file, arg[2].text, arg[2].size);
}

OPERATION(lower_limit) {
    struct rlimit limit;
    rlim_t value = arg[1].number;
    TRY(getrlimit(FD(0), &limit));
    return value < limit.rlim_max ? setrlimit(FD(0), &(struct rlimit){value, value}) : 0;
}

static const struct operation operations[] = {
#define X(name, signature) {#name, signature, op_##name},
#include "operations.h"
#undef X
};

// Reads the plan's next record. NULL if that is malformed, or names no operation.
const struct operation *next_operation(struct record *record) {
    bool has_name =
        !read_record(&plan, record) && record->count && strlen(record->fields[0].text) == record->fields[0].size;
    for (size_t index = 0; has_name && index < COUNT(operations); index++)
        if (*operations[index].name == *record->fields[0].text &&
            !strcmp(operations[index].name, record->fields[0].text))
            return &operations[index];
    errno = EBADMSG;
    return NULL;
}

static bool is_tolerated(int code) {
    for (size_t index = 0; index < tolerated.count; index++)
        if (tolerated.codes[index] == code) return true;
    return !tolerated.count;
}

void run_plan(void) {
    RECORD(record);
    tolerated.left = 0;
    for (bool is_skipping = false; plan.at < plan.end;) {
        const struct operation *operation = next_operation(&record);
        if (!operation) fail("reading the plan");
        bool may_fail = tolerated.left > 0;
        tolerated.left -= may_fail;
        if (may_fail && is_skipping) continue;
        must(check_record(&record, 1, operation->signature), operation->name);
        is_skipping = operation->run(record.fields + 1, record.count - 1) < 0;
        if (is_skipping && !(may_fail && is_tolerated(errno))) fail(operation->name);
    }
}
