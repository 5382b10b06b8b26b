"""Checking a caller's arguments and turning them into a request. No message here quotes a variable's value."""

import os
from collections.abc import Mapping, Sequence

from kidglove.policy.units import parse_duration
from kidglove.sandbox.results import Pty

Path = str | os.PathLike[str]
Command = str | Sequence[Path]

LAST_PORT = 65535
MOST_READ = 1 << 30  # bytes of one file
LONGEST_SCRIPT = 4 << 20  # bytes, for a persistent shell
_LARGEST_TERMINAL = 0xFFFF
_LONGEST_ARGUMENT = (128 << 10) - 1  # Linux's


def encoded(text: Path, what: str) -> bytes:
    try:
        data = os.fsencode(text)
    except TypeError:
        raise TypeError(f"{what} must be a string, not {type(text).__name__}") from None
    except UnicodeError:
        raise ValueError(f"{what} is not valid text") from None
    if b"\0" in data:
        raise ValueError(f"{what} contains a NUL character")
    return data


def argv(command: Command) -> list[bytes]:
    if isinstance(command, str):
        script = encoded(command, "the command")
        return [b"bash", b"-c", script] if len(script) <= _LONGEST_ARGUMENT else _in_parts(command)
    if not isinstance(command, list | tuple):
        raise TypeError(f"a command is a string for bash or a list of arguments, not {type(command).__name__}")
    words = [encoded(word, "an argument") for word in command]
    if not words or not words[0]:
        raise ValueError("the command is empty: name a program")
    return words


def script(command: str) -> bytes:
    if not isinstance(command, str):
        raise TypeError(f"the command must be a string, not {type(command).__name__}")
    text = encoded(command, "the command")
    if len(text) > LONGEST_SCRIPT:
        raise ValueError(f"the command is longer than {LONGEST_SCRIPT >> 20} MiB: write large files in parts")
    return text


def _in_parts(script: str) -> list[bytes]:
    """A script with a whole file in a here-document can outgrow one argument, so bash joins several."""
    step = _LONGEST_ARGUMENT // 4  # characters, of up to four bytes
    parts = [os.fsencode(script[start : start + step]) for start in range(0, len(script), step)]
    joined = "".join(f"${{{number + 1}}}" for number in range(len(parts)))
    return [b"bash", b"-c", f'eval "set --; {joined}"'.encode(), b"bash", *parts]


def environment(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    for name in variables:
        if not name or "=" in name:
            raise ValueError("a variable's name cannot be empty or contain =")
    return {encoded(name, "a variable's name"): encoded(value, f"${name}") for name, value in variables.items()}


def seconds(timeout: float | str | None, from_policy: float | None) -> float | None:
    if timeout is None:
        return from_policy
    try:
        asked = parse_duration(timeout)
    except ValueError as error:
        raise ValueError(f"timeout: {error}") from None
    if not asked:
        raise ValueError("timeout: it must be more than zero; None means the policy's")
    return asked


def terminal(pty: bool | Pty) -> dict[str, object]:
    if not pty:
        return {"terminal_streams": ()}
    shape = Pty() if pty is True else pty
    streams = (*[0] * shape.stdin, 1, *[2] * shape.stderr)
    return {"terminal_streams": streams, "terminal_size": terminal_size(shape.rows, shape.columns)}


def terminal_size(rows: int, columns: int) -> tuple[int, int]:
    if not all(type(side) is int and 0 <= side <= _LARGEST_TERMINAL for side in (rows, columns)):
        raise ValueError(f"a terminal's rows and columns are whole numbers from 0 to {_LARGEST_TERMINAL}")
    return rows, columns


def user(name: str | int | None) -> str | int | None:
    if isinstance(name, bool) or not isinstance(name, str | int | None):
        raise TypeError(f"user must be a name or a number, not {type(name).__name__}")
    return name


def mode(bits: int | None) -> int | None:
    if bits is not None and not (type(bits) is int and 0 <= bits <= 0o777):
        raise ValueError("mode is a number from 0 to 0o777, such as 0o755")
    return bits


def is_in_home(path: str) -> bool:
    return path == "~" or path.startswith("~/")


def data(content: bytes | str) -> bytes:
    if isinstance(content, str):
        return content.encode()
    if not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes or a string, not {type(content).__name__}")
    return bytes(content)
