// A request's stream, as init reads it: the frames, the request, and then a command's input. Nothing is carried out.
#include "harness.h"

#include "command.c"

static bool check_request(struct reader payload) {
    size_t size = payload.end - payload.at;
    OWNED char *copy = exact_copy(payload.at, size);
    __attribute__((cleanup(free_request))) struct request request = {.whole = {copy, copy + size}};
    if (!parse_request(&request)) return false;
    const char *name = request.head.fields[0].text;
    assert(request.head.count >= 2 && request.account.count != 1);
    for (size_t index = 1; index < request.head.count; index++) assert(request.head.fields[index].number >= 0);
    OWNED char **words = strings_of(&request.list), **environment = strings_of(&request.variables);
    if (!strcmp(name, "run")) assert(request.head.count == 2 + COLUMNS + 1 && words[1]);
    if (!strcmp(name, "write") || !strcmp(name, "dial")) assert(request.head.count == 2 + AMOUNT + 1);
    if (!strcmp(name, "write")) assert(request.list.count % 2 == 0);
    assert(!words[request.list.count + 1] && !environment[request.variables.count + 1]);
    return true;
}

// Leaves what the command would be fed. False if the stream is refused.
static bool receive(const char *data, size_t size, struct command *command) {
    bool has_started = false;
    for (struct reader piece = {0}, payload; !command->link.is_lost && next_piece(data, size, &piece);) {
        append(&command->link.received, piece.at, piece.end - piece.at);
        int kind = has_started ? 0 : next_frame(&command->link.received, &payload);
        if (kind && (kind != REQUEST || !(has_started = check_request(payload)))) return false;
        if (has_started) take_input(command);
    }
    return !command->link.is_lost;
}

// However it is cut up, a stream means the same.
TARGET {
    if (!size) return 0;
    OWNED char *bytewise = exact_copy(data, size);
    *bytewise = 0;
    struct command one = {.input = -1, .terminal = -1, .types_on_terminal = size % 2}, other = one;
    assert(receive(data, size, &one) == receive(bytewise, size, &other));
    assert(length(&one.unfed) == length(&other.unfed) && one.input_has_ended == other.input_has_ended);
    assert(!memcmp(front(&one.unfed), front(&other.unfed), length(&one.unfed)));
    clear(&one.unfed), clear(&one.link.received);
    clear(&other.unfed), clear(&other.link.received);
    return 0;
}
