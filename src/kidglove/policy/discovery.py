"""Finding and reading policy files. A file that is merely found may have been written by anyone."""

from __future__ import annotations

import os
import stat

from kidglove.errors import PolicyError
from kidglove.policy.layering import Layer
from kidglove.policy.paths import config_folder, is_within, real_home
from kidglove.record import Record
from kidglove.text import printable

FILE_NAME = "kidglove.toml"
MAX_FILE_BYTES = 1 << 20
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


class ProjectFile(Record):
    """Read once, so that the bytes that are checked for trust are the bytes that take effect."""

    location: str
    content: bytes
    layer: Layer


def user_file() -> str:
    return os.path.join(config_folder(), FILE_NAME)


def find_project_file(workspace: str | os.PathLike[str]) -> str | None:
    """Return the nearest policy file from the workspace up to the root of its git repository."""
    for folder in _project_folders(_real(os.fspath(workspace))):
        path = os.path.join(folder, FILE_NAME)
        if os.path.lexists(path):  # a broken link is an error to report, not a file to skip
            return path
    return None


def location_of(path: str) -> str:
    """Return the real path of the file's folder, joined to its name.

    The name is not followed, or one project could borrow another's trust by linking to its file.
    """
    folder, name = os.path.split(path)
    return os.path.join(_real(folder), name)


def user_layer() -> Layer:
    """The user's file serves every project, so its relative patterns apply to the workspace."""
    path = user_file()
    if not os.path.lexists(path):
        return Layer()
    return _parse(_read(path, regular_only=True), path, _real(config_folder()), pattern_anchor=None)


def chosen_layer(path: str) -> Layer:
    """Read a file that the caller named. It may be a pipe, which has no folder to anchor paths at."""
    content = _read(path, regular_only=False)
    is_stream = os.path.dirname(path) in _DESCRIPTOR_FOLDERS or not os.path.isfile(path)
    folder = None if is_stream else _real(os.path.dirname(path))
    return _parse(content, path, folder, folder)


def read_project_file(path: str) -> ProjectFile:
    location = location_of(path)
    folder = os.path.dirname(location)
    content = _read(location, regular_only=True)
    return ProjectFile(location, content, _parse(content, location, folder, folder))


def _project_folders(workspace: str) -> list[str]:
    folders = [workspace]
    while not os.path.lexists(os.path.join(folders[-1], ".git")):
        if folders[-1] == "/":
            return [workspace]
        folders.append(os.path.dirname(folders[-1]))
    home = _real(real_home())
    return [workspace, *(parent for parent in folders[1:] if not is_within(home, parent))]


def read_bounded(path: str, *, regular_only: bool) -> bytes:
    """A whole file of settings. Raises ValueError with the reason."""
    # Without O_NONBLOCK, merely opening a FIFO would wait for a writer.
    flags = os.O_NOCTTY | (os.O_NONBLOCK if regular_only else 0)
    try:
        with open(path, "rb", buffering=0, opener=lambda name, usual: os.open(name, usual | flags)) as file:
            if regular_only and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("it is not a regular file")
            content = bytearray()
            while chunk := os.read(file.fileno(), 1 << 16):
                content += chunk
                if len(content) > MAX_FILE_BYTES:
                    raise ValueError("it is larger than 1 MiB")
    except OSError as problem:
        raise ValueError(problem.strerror) from None
    return bytes(content)


def _read(path: str, regular_only: bool) -> bytes:
    try:
        return read_bounded(path, regular_only=regular_only)
    except ValueError as problem:
        raise _unreadable(path, problem) from None


def _parse(content: bytes, file: str, folder: str | None, pattern_anchor: str | None) -> Layer:
    from kidglove.policy.keys import read_layer
    from kidglove.policy.toml import parse_toml
    from kidglove.policy.values import Origin

    try:
        document = parse_toml(content)
    except ValueError as problem:
        raise PolicyError(printable(f"{file}: {problem}")) from None
    return read_layer(document, Origin(file, folder, pattern_anchor))


def _real(folder: str) -> str:
    try:
        return os.path.realpath(folder)
    except (OSError, ValueError) as problem:  # the current folder is gone, or the path holds a NUL
        raise _unreadable(folder, problem) from None


def _unreadable(path: str, problem: object) -> PolicyError:
    reason = problem.strerror if isinstance(problem, OSError) else problem
    return PolicyError(printable(f"cannot read the policy at {path}: {reason}"))
