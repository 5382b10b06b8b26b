"""Listing a sandbox's files, and copying files and folders in and out, wherever it runs.

All that a sandbox says of its files is checked before it names anything on the host.
"""

from __future__ import annotations

import errno
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, BinaryIO, cast

from kidglove.errors import SandboxError
from kidglove.host import shares
from kidglove.policy.model import Policy
from kidglove.policy.paths import state_folder
from kidglove.sandbox import validation, workspace_copy
from kidglove.sandbox.handle import Handle
from kidglove.sandbox.local.streams import Entry, EntryReader
from kidglove.sandbox.results import FileInfo
from kidglove.sandbox.rpc.messages import PIECE
from kidglove.sandbox.validation import Path
from kidglove.text import printable
from kidglove.workspace.file_rules import EXECUTED, GIT, Rules
from kidglove.workspace.filesystem_view import view_of

User = str | int | None

MOST_DOWNLOADED = 16 << 30  # bytes at once
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_ABOUT_ONE_PATH = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)
_EVERY_LEVEL = 1 << 20
_LAST_OF_OUTPUT = 500


def describe(handle: Handle, path: Path, user: User) -> FileInfo:
    return _info(_entry(handle, path, user))


def listing(handle: Handle, path: Path, user: User, *, recursive: bool) -> list[FileInfo]:
    entries = _entries(handle, "list", path, user, _EVERY_LEVEL if recursive else 1)
    return sorted(map(_info, entries), key=lambda each: each.path.split("/"))


def pieces_of(file: BinaryIO) -> Iterator[bytes]:
    """The first is read at once, so that a file that cannot be read costs nothing in the sandbox."""

    def from_the(piece: bytes) -> Iterator[bytes]:
        while piece:
            yield piece
            piece = validation.data(file.read(PIECE))

    return from_the(validation.data(file.read(PIECE)))


def upload(handle: Handle, source: Path, path: Path, user: User) -> None:
    if not stat.S_ISDIR(mode := os.stat(source).st_mode):
        with open(source, "rb") as file:
            handle.write_pieces(path, pieces_of(file), user, mode & 0o777)
        return
    folder = shares.real_workspace(source)
    masks = workspace_copy.masks_in(folder, handle.policy or Policy()) | {state_folder(): None}
    with suppress(FileExistsError):
        handle.act("make_folder", path, user)
    send_folder(handle, folder, _entry(handle, path, user).path, user=user, masks=masks)


def send_folder(
    handle: Handle, folder: str, into: str, *, user: User = None, masks: Mapping[str, bytes | None] | None = None
) -> None:
    """The sandbox unpacks it into a folder that exists, with a command's rights, so no server reads the archive."""
    with handle.invoke(["tar", "-xpf", "-"], into).launch(user=user, merge_stderr=True) as tar:
        # If tar has ended, its result says why.
        with suppress(BrokenPipeError), tarfile.open(None, "w|", cast(Any, tar), PIECE) as archive:
            _pack(archive, folder, masks or {})
        tar.close_stdin()
        result = tar.wait()
    if result.exit_code:
        said = " ".join([result.stdout.strip()[-_LAST_OF_OUTPUT:], *map(str, result.denials)])
        raise SandboxError(f"the folder could not be unpacked, which takes `tar` and room: {printable(said)}")


def _pack(archive: tarfile.TarFile, folder: str, masks: Mapping[str, bytes | None]) -> None:
    unvisited = [os.path.join(folder, name) for name in os.listdir(folder)]
    while unvisited:
        path = unvisited.pop()
        stand_in = masks.get(path)
        if path in masks and stand_in is None:
            continue
        entry = archive.gettarinfo(path, os.path.relpath(path, folder))
        if entry is None or entry.isdev():  # a socket, a FIFO or a device
            continue
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mode = 0, 0, "", "", entry.mode & 0o777
        if stand_in is not None:
            entry.type, entry.size, entry.linkname = tarfile.REGTYPE, len(stand_in), ""
            archive.addfile(entry, io.BytesIO(stand_in))
        elif entry.isreg():
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                archive.addfile(entry, file)
        else:
            archive.addfile(entry)
            unvisited += [os.path.join(path, name) for name in os.listdir(path)] if entry.isdir() else []


def download(handle: Handle, path: Path, destination: Path, user: User) -> list[str]:
    """Returns what was left out, and why."""
    top, target = _entry(handle, path, user), os.path.realpath(destination)
    copy = _Download(handle, user)
    if not stat.S_ISDIR(top.mode_behind or top.mode):
        folder, name = (target, _info(top).name) if os.path.isdir(target) else os.path.split(target)
        os.makedirs(folder, exist_ok=True)
        with ExitStack() as stack:
            copy.file(top, _opened(stack, folder), name)
        return []
    entries = _entries(handle, "list", top.path, user, _EVERY_LEVEL)
    os.makedirs(target, exist_ok=True)
    policy = handle.policy or Policy()
    rules = view_of(target, policy, can_protect=True, with_tools=False).rules
    # The sandbox has only stand-ins for these, if they went in with a workspace or an upload.
    secrets = workspace_copy.masks_in(target, policy) if os.listdir(target) else {}
    filled = {posixpath.dirname(entry.path) for entry in entries}
    left_out = []
    for entry in entries:
        names = entry.path.removeprefix(top.path).strip("/").split("/")
        if not entry.path.startswith(top.path) or {"", ".", ".."} & set(names):
            raise SandboxError("the sandbox listed a path outside the folder")
        places = [os.path.join(target, *names[: depth + 1]) for depth in range(len(names))]
        reasons = [_why_guarded(place, rules, secrets) for place in places]
        if any(reasons[:-1]):  # which has been told of
            continue
        try:
            why = reasons[-1] or copy.entry(entry, target, names)
            if not why and stat.S_ISDIR(entry.mode) and entry.path not in filled:
                handle.act("list", entry.path, user)  # A listing passes over a folder that it cannot read.
        except OSError as error:
            if error.errno not in _ABOUT_ONE_PATH:
                raise
            why = error.strerror
        left_out += [printable(f"{'/'.join(names)}: {why}")] if why else []
    return left_out


def _why_guarded(place: str, rules: Rules, secrets: Container[str]) -> str | None:
    if place in secrets:
        return "it would replace a secret on the host"
    is_obeyed = rules.kind_by_name(*os.path.split(place)) in (GIT, EXECUTED)
    return "a program on the host would obey it: download it by its own name" if is_obeyed else None


class _Download:
    """No link on the host is followed, so nothing is written outside the destination."""

    def __init__(self, handle: Handle, user: User) -> None:
        self._handle, self._user = handle, user
        self._room = MOST_DOWNLOADED

    def entry(self, entry: Entry, target: str, names: list[str]) -> str | None:
        """Why it was left out, if it was."""
        with ExitStack() as stack:
            folder = _opened(stack, target)
            for name in names if stat.S_ISDIR(entry.mode) else names[:-1]:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                folder = _opened(stack, name, folder)
            if stat.S_ISREG(entry.mode):
                self.file(entry, folder, names[-1])
            elif stat.S_ISLNK(entry.mode):
                if not _stays_within(entry.link, len(names) - 1):
                    return "the link leads out of the folder"
                with suppress(FileNotFoundError):
                    os.unlink(names[-1], dir_fd=folder)
                os.symlink(entry.link, names[-1], dir_fd=folder)
            elif not stat.S_ISDIR(entry.mode):
                return "it is not a file, a folder or a link"
        return None

    def file(self, entry: Entry, folder: int, name: str) -> None:
        """What had that name stays until the new file is whole."""
        draft, mode = f".kidglove-{os.urandom(8).hex()}", (entry.mode_behind or entry.mode) & 0o777 | 0o600
        with suppress(FileNotFoundError):  # A file that was private stays so.
            old = os.lstat(name, dir_fd=folder).st_mode
            mode &= old | 0o700 | (old & 0o044) >> 2
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            try:
                with closing(self._handle.read_pieces(entry.path, self._user)) as pieces:
                    for piece in pieces:
                        self._room -= file.write(piece)
                        if self._room < 0:
                            raise OSError(errno.EFBIG, f"over {MOST_DOWNLOADED >> 30} GiB: download less at once")
                file.flush()
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise


def _stays_within(link: str, depth: int) -> bool:
    """A `..` after a name could go up from wherever another link has led."""
    steps = [step for step in link.split("/") if step not in ("", ".")]
    ups = steps.count("..")
    return not link.startswith("/") and ups <= depth and steps[:ups] == [".."] * ups


def _opened(stack: ExitStack, name: str, above: int | None = None) -> int:
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | (0 if above is None else os.O_NOFOLLOW), dir_fd=above)
    stack.callback(os.close, folder)
    return folder


def _entries(handle: Handle, action: str, path: Path, user: User, depth: int = 1) -> list[Entry]:
    return EntryReader("surrogateescape").feed(handle.act(action, path, user, depth))


def _entry(handle: Handle, path: Path, user: User) -> Entry:
    if entries := _entries(handle, "stat", path, user):
        return entries[0]
    raise SandboxError("the sandbox did not describe the file")


def _info(entry: Entry) -> FileInfo:
    path, kind = posixpath.normpath(entry.path), _KINDS.get(stat.S_IFMT(entry.mode), "other")
    mode = stat.S_IMODE(entry.mode)
    return FileInfo(path, kind, entry.size, mode, entry.modified, entry.owner, entry.group, entry.link or None)
