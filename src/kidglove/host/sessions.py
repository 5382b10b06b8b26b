"""What a sandbox keeps on the host's disk, and finding it again after its owner was killed."""

from __future__ import annotations

import fcntl
import os
from _blake2 import blake2b  # as in hashlib, which first loads OpenSSL

from kidglove.host.reading import SHORTAGES
from kidglove.policy.places import state_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class Session:
    """A folder, made on first use, that is locked for as long as its owner lives."""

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
        # Each folder's subfolders are lifted to the top before it is removed, so no path grows long.
        while entries := list(os.scandir(root)):
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    _empty_into(root, entry.name)
                    os.rmdir(entry.name, dir_fd=root)
                else:
                    os.unlink(entry.name, dir_fd=root)
        os.rmdir(top)
    except OSError:
        pass
    finally:
        os.close(root)


def _empty_into(root: int, name: str) -> None:
    _open_up(root, name)
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=root)
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _open_up(folder, entry.name)
                os.rename(entry.name, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=root)
            else:
                os.unlink(entry.name, dir_fd=folder)
    finally:
        os.close(folder)


def _open_up(parent: int, name: str) -> None:
    if not hasattr(os, "O_PATH"):  # macOS
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        return
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{handle}", 0o700)
    finally:
        os.close(handle)
