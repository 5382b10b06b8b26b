"""The device files behind a policy's `devices`."""

from __future__ import annotations

import os
import stat

from kidglove.errors import PolicyError
from kidglove.text import printable

# By major number. Any of these would open the host's memory, the user's terminals or a whole disk.
_NEVER = {1: "memory", 7: "a console's screen", 21: "a raw disk"} | dict.fromkeys((2, 3, 4, 5, 136, 229), "a terminal")
# Other drivers' numbers differ from host to host, so these go by the kernel's class.
_NEVER_OF_CLASS = {"dax": "memory", "msr": "the processor's settings"} | dict.fromkeys(
    ("nvme", "nvme-generic", "bsg", "mtd", "ubi"), "a raw disk"
)
_CLASSES = "/sys/dev/char"
_HARMLESS_MEMORY = (3, 5, 7, 8, 9)  # null, zero, full, random, urandom


def find(stated: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """(path inside, path on the host) of each. A folder stands for the devices directly in it."""
    found = {}
    for path in stated:
        try:
            entries = [f"{path}/{name}" for name in sorted(os.listdir(path))] if os.path.isdir(path) else [path]
            statuses = {entry: os.stat(entry) for entry in entries if not os.path.isdir(entry)}
        except OSError as error:
            raise PolicyError(f"devices: {printable(path)}: {error.strerror}. Name one that this host has") from None
        if not statuses:
            raise PolicyError(f"devices: {printable(path)} has no device directly in it. Name the device itself")
        for entry, status in statuses.items():
            if why := _why_not(status):
                raise PolicyError(f"devices: {printable(entry)} is {why}, which no sandbox is given: remove it")
            found[entry] = os.path.realpath(entry)
    return tuple(found.items())


def _why_not(status: os.stat_result) -> str | None:
    if not stat.S_ISCHR(status.st_mode):
        return "a raw disk" if stat.S_ISBLK(status.st_mode) else "not a device"
    major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
    if major == 1 and minor in _HARMLESS_MEMORY:
        return None
    kind = os.path.basename(os.path.realpath(f"{_CLASSES}/{major}:{minor}/subsystem"))
    return _NEVER.get(major) or _NEVER_OF_CLASS.get(kind)
