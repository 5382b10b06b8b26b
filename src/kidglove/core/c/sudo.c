// The program under the name `sudo`: its options, and the account and variables that its command gets.
// It has no power of its own. A caller that is not root has elevation.c run it again, as root.
#include "core.h"
#if LINUX

#include <getopt.h>

#define ROOTS_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
#define USAGE                                                                                                          \
    "usage: sudo [-EHbiknSs] [-u USER] [-g GROUP] [-D FOLDER] [NAME=VALUE]... [COMMAND]...\n       sudo -v | -l"
#define LARGEST_TABLE (1 << 22)
#define QUIT(status, ...) (dprintf(status ? 2 : 1, __VA_ARGS__), _exit(status))

enum { NAME, ID = 2, OWN_GROUP, MEMBERS = 3, HOME = 5, SHELL, COLUMNS_OF_ROW };
struct row {
    char *column[COLUMNS_OF_ROW];
};

struct options {
    char *user, *group, *folder;
    bool keeps_home, sets_home, is_login, wants_shell, is_background, only_checks, lists;
};

static struct options parse(int count, char **words) {
    static const struct option named[] = {
        {"user", 1, 0, 'u'},
        {"group", 1, 0, 'g'},
        {"chdir", 1, 0, 'D'},
        {"prompt", 1, 0, 'p'},
        {"preserve-env", 2, 0, 'E'},
        {"set-home", 0, 0, 'H'},
        {"login", 0, 0, 'i'},
        {"shell", 0, 0, 's'},
        {"stdin", 0, 0, 'S'},
        {"background", 0, 0, 'b'},
        {"non-interactive", 0, 0, 'n'},
        {"reset-timestamp", 0, 0, 'k'},
        {"validate", 0, 0, 'v'},
        {"list", 0, 0, 'l'},
        {"version", 0, 0, 'V'},
        {"help", 0, 0, 'h'},
        {0},
    };
    struct options options = {0};
    for (int letter; (letter = getopt_long(count, words, "+u:g:D:p:EHisbnSAkKvlVh", named, NULL)) >= 0;) {
        if (letter == 'u') options.user = optarg;
        if (letter == 'g') options.group = optarg;
        if (letter == 'D') options.folder = optarg;
        options.keeps_home |= letter == 'E' && !optarg;
        options.sets_home |= letter == 'H' || letter == 'i';
        options.is_login |= letter == 'i';
        options.wants_shell |= letter == 'i' || letter == 's';
        options.is_background |= letter == 'b';
        options.only_checks |= letter == 'v' || letter == 'k' || letter == 'K';
        options.lists |= letter == 'l';
        if (letter == 'V') QUIT(0, "kidglove's sudo\n");
        if (letter == 'h' || letter == '?') QUIT(letter == '?', USAGE "\n");
    }
    return options;
}

static char *table(const char *path) {
    struct buffer content = {0};
    SCOPED int file = open_regular(AT_FDCWD, path, O_RDONLY);
    if (file >= 0) read_all(file, &content, LARGEST_TABLE);
    append(&content, "", 0);
    return front(&content);
}

static bool is_id(const char *text) { return *text && strlen(text) < 10 && !text[strspn(text, "0123456789")]; }

// Lines without an id are passed over.
static bool next_row(char **rest, struct row *row) {
    for (char *line; (line = strsep(rest, "\n"));) {
        for (int index = 0; index < COLUMNS_OF_ROW; index++) row->column[index] = line ? strsep(&line, ":") : "";
        if (is_id(row->column[ID])) return true;
    }
    return false;
}

// By name, or as #NUMBER, which needs no entry.
static struct row find(const char *path, char *wanted, const char *kind) {
    struct row row;
    bool is_number = *wanted == '#' && is_id(wanted + 1);
    for (char *rest = table(path); next_row(&rest, &row);)
        if (!strcmp(row.column[is_number ? ID : NAME], wanted + is_number)) return row;
    if (!is_number) QUIT(1, "sudo: unknown %s %s\n", kind, wanted);
    return (struct row){{wanted, "", wanted + 1, wanted + 1, "", "/", ""}};
}

// Where the sandbox has one user id, nobody else exists to become.
static void become_account(const struct row *user, char *group) {
    char *own = group ? find("/etc/group", group, "group").column[ID] : user->column[OWN_GROUP];
    if (!is_id(own)) QUIT(1, "sudo: %s has no group in /etc/passwd\n", user->column[NAME]);
    struct field *ids = zeroed(3 * sizeof *ids);
    size_t count = 3;
    ids[0].number = atoi(user->column[ID]);
    ids[1].number = ids[2].number = atoi(own);
    struct row row;
    for (char *rest = table("/etc/group"); next_row(&rest, &row);) {
        for (char *members = row.column[MEMBERS], *member; (member = strsep(&members, ","));) {
            if (strcmp(member, user->column[NAME])) continue;
            ids = resized(ids, ++count, sizeof *ids);
            ids[count - 1].number = atoi(row.column[ID]);
        }
    }
    bool has_users = prctl(PR_CAPBSET_READ, 7L /* CAP_SETUID */, 0L, 0L, 0L) != 0;
    if (has_users && become(ids, count) && errno != EINVAL) fail("changing user");
    if (has_users && geteuid() != ids[0].number) QUIT(1, "sudo: the sandbox has no id for %s\n", user->column[NAME]);
    submit_to_supervisor();
}

// The caller's variables are kept, since they name the sandbox's proxy and its authority.
static void set_variables(const struct options *options, const struct row *user, const struct row *caller,
                          gid_t group) {
    char *path, digits[16];
    const char *before = getenv("PATH");
    must(asprintf(&path, ROOTS_PATH "%s%s", before && *before ? ":" : "", before ? before : ""), "allocating");
    snprintf(digits, sizeof digits, "%u", group);
    setenv("PATH", path, 1);
    setenv("HOME", user->column[HOME], options->sets_home || !options->keeps_home);
    setenv("USER", user->column[NAME], 1);
    setenv("LOGNAME", user->column[NAME], 1);
    setenv("SUDO_USER", caller->column[NAME], 1);
    setenv("SUDO_UID", caller->column[ID], 1);
    setenv("SUDO_GID", digits, 1);
}

// As sudo has it, a shell expands variables in the words and nothing else.
static char *script_of(char **words) {
    struct buffer script = {0};
    for (; *words; words++) {
        append(&script, "\"", 1);
        for (char *at = *words; *at; at++) {
            if (strchr("\"\\`", *at) || (*at == '(' && at > *words && at[-1] == '$'))
                append(&script, *at == '(' ? "\"\"" : "\\", *at == '(' ? 2 : 1);
            append(&script, at, 1);
        }
        append(&script, "\" ", 2);
    }
    return front(&script);
}

// `words` has a free place before its first.
void run_elevated(int count, char **words, uid_t callers_user, gid_t callers_group) {
    char number[16];
    struct options options = parse(count, words);
    char **command = words + optind;
    snprintf(number, sizeof number, "#%u", callers_user);
    struct row caller = find("/etc/passwd", number, "user");
    struct row user = find("/etc/passwd", options.user ? options.user : options.group ? number : "#0", "user");
    if (options.lists)
        QUIT(0, "User %s may run the following commands:\n    (ALL) NOPASSWD: ALL\n", caller.column[NAME]);
    set_variables(&options, &user, &caller, callers_group);
    for (; *command && (*command)[strcspn(*command, "=/")] == '=' && **command != '='; command++) putenv(*command);
    if (!*command && options.only_checks) _exit(0);
    if (!*command && !options.wants_shell) QUIT(1, USAGE "\n");
    become_account(&user, options.group);
    if (options.is_login && chdir(user.column[HOME])) dprintf(2, "sudo: cannot enter %s\n", user.column[HOME]);
    if (options.folder) must(chdir(options.folder), options.folder);
    if (options.is_background) {
        pid_t pid = fork();
        must(pid, "fork");
        if (pid) _exit(0);
    }
    char *shell[6] = {NULL, *user.column[SHELL] ? user.column[SHELL] : "/bin/sh"}, **next = shell + 2;
    if (!options.is_login && getenv("SHELL")) shell[1] = getenv("SHELL");
    if (options.is_login) *next++ = "-l";
    if (options.wants_shell && *command) next[0] = "-c", next[1] = script_of(command);
    restore_signals();
    execute_program(options.wants_shell ? shell + 1 : command, environ);
}

void run_sudo(int count, char **words) {
    step = "sudo";
    if (!geteuid()) run_elevated(count, words, getuid(), getgid());
    int status = ask_for_root(words);
    if (status < 0 && errno == ECONNREFUSED) QUIT(1, "sudo: this sandbox's template does not allow sudo\n");
    if (status < 0 && (errno == EPIPE || errno == ECONNRESET))
        QUIT(1, "sudo: refused or cut off: only the account `user` may use sudo, and it needs two free processes\n");
    must(status, "asking init");
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

#endif
