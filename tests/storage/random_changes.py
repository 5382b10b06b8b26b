"""Makes seeded, random changes in the current folder, and never fails."""

import contextlib
import ctypes
import os
import random
import shutil
import sys

chance = random.Random(sys.argv[1])
NAMES = ("a", "b", "c.txt", "config", "é\n")


def path():
    return "/".join(chance.choices(NAMES, k=chance.choice((1, 1, 2, 2, 3))))


def write(mode):
    with open(path(), mode) as file:
        file.write(chance.randbytes(chance.randrange(40)))


def save_by_renaming():
    with open("draft", "wb") as file:
        file.write(chance.randbytes(9))
    os.rename("draft", path())


CHANGES = (
    *[lambda: write(chance.choice(("wb", "ab", "r+b", "xb")))] * 4,
    *[lambda: os.mkdir(path(), chance.choice((0o700, 0o755)))] * 3,
    *[lambda: os.rename(path(), path())] * 3,
    save_by_renaming,
    lambda: ctypes.CDLL(None).renameat2(-100, path().encode(), -100, path().encode(), 2),
    lambda: os.unlink(path()),
    lambda: os.rmdir(path()),
    lambda: chance.random() < 0.2 and shutil.rmtree(path()),
    lambda: os.symlink(path(), path()),
    lambda: os.chmod(path(), chance.choice((0o700, 0o755, 0o744))),
    lambda: os.truncate(path(), chance.randrange(20)),
    *[lambda: os.link(path(), path())] * (sys.argv[3:] == ["with links"]),
)
for _ in range(int(sys.argv[2])):
    with contextlib.suppress(OSError):
        chance.choice(CHANGES)()
