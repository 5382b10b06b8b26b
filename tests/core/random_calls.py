"""Makes a seeded sequence of file calls in the current folder, and prints each result and the tree that is left."""

import ctypes
import errno
import os
import random
import stat
import sys

# Some are asked about, though none is a secret or protected.
NAMES = ("a", "b", "c.txt", "config", "hooks", "token.json", "x.bak")
LIBC = ctypes.CDLL(None, use_errno=True)
FLAGS = ("O_CREAT", "O_CREAT", "O_EXCL", "O_TRUNC", "O_APPEND", "O_NOFOLLOW", "O_DIRECTORY", "O_PATH")
chance = random.Random(int(sys.argv[1]))
top = os.open(".", os.O_RDONLY)
descriptors = [os.dup(top) for _ in range(4)]


def path():
    parts = chance.choices((*NAMES, "."), k=chance.choice((1, 1, 1, 2, 2, 3)))
    start = chance.choice(("", "", "", f"/proc/self/fd/{chance.choice(descriptors)}/", "/proc/self/cwd/"))
    return chance.choice((start + "/".join(parts) + chance.choice(("",) * 7 + ("/",)),) * 40 + ("", "n" * 300))


def folder():
    return chance.choice((None, top, top, chance.choice(descriptors)))


def mode():
    return chance.choice((0o755, 0o777, 0o700, 0o744, 0o644, 0o600))


def described(status):
    size = status.st_size if not stat.S_ISDIR(status.st_mode) else 0
    return oct(status.st_mode), status.st_nlink, size


def open_file():
    flags = chance.choice((os.O_RDONLY, os.O_WRONLY, os.O_RDWR)) | os.O_NONBLOCK
    for name in chance.sample(FLAGS, chance.randrange(4)):
        flags |= getattr(os, name)
    slot = chance.choice(descriptors)
    new = os.open(path(), flags, mode(), dir_fd=folder())
    os.dup2(new, slot)
    os.close(new)
    return described(os.fstat(slot))


def rename_with_flags():
    if LIBC.renameat2(top, path().encode(), top, path().encode(), chance.choice((1, 1, 3))):
        raise OSError(ctypes.get_errno(), "")


def follows():
    return chance.random() < 0.5


CALLS = {
    "open": open_file,
    "open again": open_file,
    "write": lambda: os.write(chance.choice(descriptors), b"text"),
    "read": lambda: os.pread(chance.choice(descriptors), 9, 0),
    "stat": lambda: described(os.stat(path(), dir_fd=folder(), follow_symlinks=follows())),
    "access": lambda: os.access(path(), chance.choice((os.F_OK, os.R_OK, os.X_OK)), dir_fd=folder()),
    "list": lambda: sorted(os.listdir(path())),
    "mkdir": lambda: os.mkdir(path(), mode() | 0o700, dir_fd=folder()),
    "mkfifo": lambda: chance.random() < 0.1 and os.mkfifo(path(), dir_fd=folder()),
    "rmdir": lambda: os.rmdir(path(), dir_fd=folder()),
    "unlink": lambda: os.unlink(path(), dir_fd=folder()),
    "rename": lambda: os.rename(path(), path(), src_dir_fd=folder(), dst_dir_fd=folder()),
    "renameat2": rename_with_flags,
    "link": lambda: os.link(path(), path(), src_dir_fd=top, dst_dir_fd=folder(), follow_symlinks=follows()),
    "symlink": lambda: os.symlink(path(), path(), dir_fd=folder()),
    "readlink": lambda: os.readlink(path(), dir_fd=folder()),
    "truncate": lambda: os.truncate(path(), chance.randrange(9)),
    "chmod": lambda: os.chmod(path(), mode() | 0o700, dir_fd=folder()),
    "fchmod": lambda: os.fchmod(chance.choice(descriptors), mode() | 0o700),
    "utime": lambda: os.utime(path(), (1, 2), dir_fd=folder(), follow_symlinks=follows()),
    "setxattr": lambda: os.setxattr(path(), "user.k", b"v", follow_symlinks=follows()),
    "getxattr": lambda: os.getxattr(path(), "user.k", follow_symlinks=follows()),
    "umask": lambda: os.umask(chance.choice((0o022, 0o077, 0))),
}

os.umask(0o022)
for number in range(int(sys.argv[2])):
    name = chance.choice(list(CALLS))
    try:
        print(number, name, CALLS[name]())
    except OSError as error:
        print(number, name, errno.errorcode[error.errno], f"{error.filename} {error.filename2}".replace("n" * 300, "…"))
for parent, folders, files in sorted(os.walk(".")):
    for name in sorted(folders + files):
        print(parent, name, described(os.lstat(f"{parent}/{name}")))
