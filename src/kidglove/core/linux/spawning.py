"""`posix_spawn` into a new session, for a Python that was built against a C library too old to offer that.

conda's is. The C library that it runs on knows the flag, and forking instead takes three times as long.
"""

from __future__ import annotations

import ctypes
import os

from kidglove.core.linux.syscall import libc

_SET_SIGNAL_DEFAULTS, _NEW_SESSION = 0x4, 0x80
_Opaque = ctypes.c_uint64 * 64  # room for any C library's attributes, file actions or signal set
_FEW = 128
_Strings = ctypes.c_char_p * _FEW  # made once, since each length is a type of its own


def spawn(
    program: bytes, argv: list[bytes], env: dict[bytes, bytes], streams: list[int], reset: tuple[int, ...]
) -> int:
    """`streams` become descriptors 0, 1 and so on, and the signals in `reset` get their default actions."""
    attributes, actions, signals, pid = _Opaque(), _Opaque(), _Opaque(), ctypes.c_int()
    for number in reset:
        libc.sigaddset(signals, number)
    _check(libc.posix_spawnattr_init(attributes))
    _check(libc.posix_spawnattr_setflags(attributes, _SET_SIGNAL_DEFAULTS | _NEW_SESSION))
    _check(libc.posix_spawnattr_setsigdefault(attributes, signals))
    _check(libc.posix_spawn_file_actions_init(actions))
    try:
        for number, stream in enumerate(streams):
            _check(libc.posix_spawn_file_actions_adddup2(actions, stream, number))
        variables = _strings([name + b"=" + value for name, value in env.items()])
        _check(libc.posix_spawn(ctypes.byref(pid), program, actions, attributes, _strings(argv), variables))
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _strings(texts: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    """Ended by a null pointer."""
    return (_Strings if len(texts) < _FEW else ctypes.c_char_p * (len(texts) + 1))(*texts)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))
