"""Where this process has something mounted."""

import os


def own_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        return sorted({os.fsdecode(_unescape(line.split(b" ")[4]).rstrip(b"/")) for line in table})


def _unescape(field: bytes) -> bytes:
    """The kernel writes blanks and backslashes in octal."""
    first, *rest = field.split(b"\\")
    return first + b"".join([bytes((int(part[:3], 8),)) + part[3:] for part in rest])
