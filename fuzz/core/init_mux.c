// What init reads from the shim. It has started already, so no plan runs, and requests are held and never served.
#include "harness.h"

static struct buffer held;

#define accept_request(stream) append(&held, &(int){stream}, sizeof(int))
#define disown_commands()
#define scan_processes()
#include "nested.c"

TARGET {
    has_started = true;
    if (resolver < 0) must(op_resolver(NULL, 0), "opening the resolver");
    check_mux(data, size, 1, hear);
    for (; length(&held); consume(&held, sizeof(int))) close(*(int *)front(&held));
    clear(&held);
    return 0;
}
