// The parts of Linux's interface that C libraries lack or spell differently. They are alike on x86-64 and aarch64.
#pragma once

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum {
    NR_OPEN_TREE = 428,
    NR_MOVE_MOUNT = 429,
    NR_FSOPEN = 430,
    NR_FSCONFIG = 431,
    NR_FSMOUNT = 432,
    NR_PIDFD_OPEN = 434,
    NR_CLOSE_RANGE = 436,
    NR_OPENAT2 = 437,
    NR_MOUNT_SETATTR = 442,
    NR_LANDLOCK_CREATE = 444,
    NR_LANDLOCK_ADD_RULE = 445,
    NR_LANDLOCK_RESTRICT = 446,
};

struct kernel_statx {
    uint32_t mask, block_size;
    uint64_t attributes, unused[16], mount, spare[13];
};
enum { WITH_MOUNT_ID = 0x1000, IS_MOUNT_ROOT = 0x2000 };
enum { NO_REPLACE = 1, EXCHANGE = 2 }; // renameat2's flags

// mounts.c
int open_without_links(int folder, const char *path);
// confine.c
struct field;
int install_filter(const struct field *program, unsigned flags);
