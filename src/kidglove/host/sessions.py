"""What a sandbox keeps on the host's disk, and finding it again after its client was killed."""

from __future__ import annotations

import errno
import fcntl
import os
from _blake2 import blake2b  # as in hashlib, which first loads OpenSSL
from collections.abc import Iterator

from kidglove.host.untrusted_paths import SHORTAGES
from kidglove.policy.paths import state_folder

_DEEPEST_ENTERED = 5  # as deep as an overlay's own folders go


class Session:
    """A folder, made on first use, that is locked for as long as its client lives."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._lock = -1
        self.scratch_folders: list[str] = []

    @property
    def folder(self) -> str:
        while self._folder is None:
            folder = f"{state_folder('run')}/{os.urandom(4).hex()}"
            os.mkdir(folder, 0o700)
            self._claim(folder)  # fails if another process took it for abandoned in that instant
        return self._folder

    @property
    def exists(self) -> bool:
        return self._folder is not None

    def scratch(self, name: str) -> str:
        path = f"{self.folder}/{name}"
        if path not in self.scratch_folders:
            os.mkdir(path)
            self.scratch_folders.append(path)
        return path

    def _claim(self, folder: str) -> bool:
        try:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.lstat(folder)
        except OSError as error:
            os.close(lock)
            if isinstance(error, BlockingIOError | FileNotFoundError):
                return False
            raise
        self._folder, self._lock = folder, lock
        return True

    def remove(self) -> None:
        if self._folder is not None:
            remove_tree(self._folder)
        self.release()

    def release(self) -> None:
        if self._folder is not None:
            os.close(self._lock)
            self._folder = None


def abandoned() -> Iterator[Session]:
    """Each is the caller's until it asks for the next."""
    runs = state_folder("run")
    for name in os.listdir(runs):
        session = Session()
        if session._claim(f"{runs}/{name}"):
            try:
                yield session
            finally:
                session.release()


def remove_abandoned() -> int:
    count = 0
    for session in abandoned():
        session.remove()
        count += 1
    return count


def name_for(text: str) -> str:
    return blake2b(os.fsencode(text), digest_size=16).hexdigest()


def label_for(workspace: str) -> str:
    """A file name that is unique to the workspace, and that a person can recognise."""
    label = "".join(char for char in os.path.basename(workspace)[:32] if char.isalnum() or char in "-_")
    return f"{label}-{name_for(workspace)}"


def kept_home(workspace: str) -> str:
    """The private home that lasts between runs in this workspace. The folder's number is the format's version."""
    home = state_folder("homes", "1", label_for(workspace))
    os.chmod(home, 0o700)  # whatever the last sandbox made of it
    return home


def remove_tree(top: str) -> None:
    """Whatever modes and depth a sandbox gave it. What cannot be removed is left for the next `gc`."""
    try:
        root = os.open(top, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        while _empty(root, root, 0):
            pass
        os.rmdir(top)
    except OSError:
        pass
    finally:
        os.close(root)


def _empty(folder: int, root: int, depth: int) -> bool:
    """What lies deep is lifted to the top, so that few descriptors are open. Returns whether anything was."""
    has_lifted = False
    for entry in list(os.scandir(folder)):
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.name, dir_fd=folder)
            continue
        try:
            os.rmdir(entry.name, dir_fd=folder)
            continue
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # So a mount point is never entered.
                raise
        if entry.stat(follow_symlinks=False).st_mode & 0o700 != 0o700:
            _open_up(folder, entry.name)
        if depth == _DEEPEST_ENTERED:
            os.rename(entry.name, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=root)
            has_lifted = True
            continue
        beneath = os.open(entry.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        try:
            has_lifted |= _empty(beneath, root, depth + 1)
        finally:
            os.close(beneath)
        os.rmdir(entry.name, dir_fd=folder)
    return has_lifted


def _open_up(parent: int, name: str) -> None:
    if not hasattr(os, "O_PATH"):  # macOS
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        return
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{handle}", 0o700)
    finally:
        os.close(handle)
