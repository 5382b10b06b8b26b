// The ways in which the program is started. All else comes as a plan.
#include "core.h"

int main(int argc, char **argv) {
#if LINUX
    const char *slash = argc ? strrchr(argv[0], '/') : NULL;
    if (argc && !strcmp(slash ? slash + 1 : argv[0], "sudo")) run_sudo(argc, argv);
#endif
    const char *role = argc == 2 ? argv[1] : "";
    // What the caller ignored or blocked would otherwise stay so in every command.
    for (int number = 1; number < NSIG; number++)
        signal(number, number == SIGPIPE || number == SIGXFSZ ? SIG_IGN : SIG_DFL);
    block_signals(false);

    if (!strcmp(role, "monitor")) run_monitor();
#if LINUX
    if (!strcmp(role, "init")) run_nested(0, 1);
    if (!strcmp(role, "vm")) run_vm();
#endif
    dprintf(2, "This program is a part of kidglove, which starts it. Run `kidglove --help`.\n");
    return 2;
}
