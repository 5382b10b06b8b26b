"""A shared library of one function, which lets `ls -l` and `stat` work under Debian 12's runsc.

That gVisor refuses `statx` with AT_NO_AUTOMOUNT, which coreutils 9 always passes. This `statx` clears the flag. It is
preloaded only where init finds the fault, has no bearing on isolation, and is built here because a host need
not have a compiler.
"""

from __future__ import annotations

import struct

PATH = "/run/kidglove/statx.so"

_WRITABLE_COPY = 0x1000  # The file is mapped twice: here for the loader to write to, and at 0 to be executed.
_NAMES = b"\0statx\0__errno_location\0"
_HASH, _SYMBOLS, _RELOCATION, _SLOT, _DYNAMIC, _STRINGS, _CODE = 0x120, 0x140, 0x188, 0x1A0, 0x1B0, 0x250, 0x270


def _code() -> bytes:
    before_call = bytes.fromhex(
        "81e2fff7ffff"  # and edx, ~AT_NO_AUTOMOUNT
        "4989ca"  # mov r10, rcx
        "b84c010000"  # mov eax, SYS_statx
        "0f05"  # syscall
        "85c0"  # test eax, eax
        "7801"  # js past the next instruction
        "c3"  # ret
        "f7d8"  # neg eax
        "50"  # push rax
        "ff15"  # call __errno_location, through its slot
    )
    distance = _WRITABLE_COPY + _SLOT - (_CODE + len(before_call) + 4)
    after_call = bytes.fromhex(
        "59"  # pop rcx
        "8908"  # mov [rax], ecx
        "83c8ff"  # or eax, -1
        "c3"  # ret
    )
    return before_call + struct.pack("<i", distance) + after_call


def library() -> bytes:
    """For x86-64, as elf(5) lays it out."""
    code = _code()
    size = _CODE + len(code)
    dynamic = {4: _HASH, 5: _STRINGS, 6: _SYMBOLS, 7: _RELOCATION, 8: 24, 9: 24, 10: len(_NAMES), 11: 24, 0: 0}
    segments = (  # (type, rights, offset, address, size)
        (1, 5, 0, 0, size),
        (1, 6, 0, _WRITABLE_COPY, size),
        (2, 6, _DYNAMIC, _WRITABLE_COPY + _DYNAMIC, 16 * len(dynamic)),
        (0x6474E551, 6, 0, 0, 0),  # no executable stack
    )
    parts = {
        0: b"\x7fELF\2\1\1" + struct.pack("<9xHHIQQQIHHH6x", 3, 62, 1, 0, 64, 0, 0, 64, 56, len(segments)),
        64: b"".join(struct.pack("<II6Q", *each[:4], each[3], each[4], each[4], 0x1000) for each in segments),
        _HASH: struct.pack("<6I", 1, 3, 1, 0, 0, 0),  # one bucket, which holds `statx`
        _SYMBOLS: bytes(24) + struct.pack("<IBxHQQIBxHQQ", 1, 0x12, 1, _CODE, len(code), 7, 0x12, 0, 0, 0),
        _RELOCATION: struct.pack("<QIIq", _WRITABLE_COPY + _SLOT, 6, 2, 0),
        _DYNAMIC: b"".join(struct.pack("<QQ", *entry) for entry in dynamic.items()),
        _STRINGS: _NAMES,
        _CODE: code,
    }
    image = bytearray(size)
    for offset, part in parts.items():
        image[offset : offset + len(part)] = part
    return bytes(image)
