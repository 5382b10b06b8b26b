"""Carrying out a plan, as a step of its own. So an undo can be taken back, also one that was cut off."""

from __future__ import annotations

import os
import stat
import time
from collections import Counter
from contextlib import suppress
from copy import copy as duplicate

from kidglove.storage.undo.planning import Plan, Version
from kidglove.workspace import host_files, steps
from kidglove.workspace.steps import AFTER, DONE, KEPT, WHERE, Journal, State

_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_OWNERS = 0o700


class Restoring:
    """No link is followed, since a sandbox may be at work in the same folders."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._wanted = dict(sorted(plan.wanted.items()))
        self._copies: dict[str, str] = {}  # of what is there now
        self._uses = Counter(version.source for version in plan.wanted.values())
        self._taken: dict[str, str] = {}  # a copy: the path of which it is now a second name
        self._left: dict[str, State] = {}  # where that is known without a look
        self._modes: dict[str, int] = {}  # of folders, which stay open to their owner until the end
        self._folder, self._steps = ("", -1), os.path.dirname(journal.folder)

    def run(self, *last: tuple[str, ...]) -> None:
        """`last` is written to the journal once all is done."""
        try:
            self._keep_present()
            for path, version in reversed(self._wanted.items()):
                self._clear(path, version.state)
            for path, version in self._wanted.items():
                self._put(path, version)
        finally:
            for folder, mode in sorted(self._modes.items(), reverse=True):
                with suppress(OSError):
                    change_mode(folder, mode)
            self._enter("")
        moved = [(WHERE, path, self._taken[copy]) for path, copy in self._copies.items() if copy in self._taken]
        left = ((AFTER, path, *(self._left.get(path) or State.of(path)).fields(is_kept=False)) for path in self._wanted)
        self._journal.write(*left, *moved)
        self._journal.write(*last, (DONE,))
        os.fdatasync(self._journal.descriptor)
        for copy in self._taken:  # or a later edit of the file would change it too
            os.unlink(copy)

    def _keep_present(self) -> None:
        records = []
        for path in self._wanted:
            state = self._plan.states[path]
            if state.is_file:
                state = duplicate(state)
                is_alone = os.lstat(path).st_nlink == 1
                self._journal.keep(path, state, may_link=is_alone, is_durable=True)
                self._copies[path] = f"{self._journal.folder}/{state.text}"
            records.append((KEPT, path, *state.fields()))
        self._journal.write(*records)
        os.fdatasync(self._journal.descriptor)

    def _enter(self, folder: str) -> int:
        if self._folder[0] != folder:
            if self._folder[1] >= 0:
                os.close(self._folder[1])
            self._folder = "", -1
            if folder:
                self._folder = folder, host_files.open_folder(folder)
                mode = os.fstat(self._folder[1]).st_mode
                if mode & _OWNERS != _OWNERS:
                    self._modes.setdefault(folder, mode)
                    change_mode(folder, mode | _OWNERS)
        return self._folder[1]

    def _clear(self, path: str, wanted: State) -> None:
        present = self._plan.states[path]
        if present.mode and (not wanted.mode or present.is_folder != wanted.is_folder):
            folder, name = os.path.split(path)
            (os.rmdir if present.is_folder else os.unlink)(name, dir_fd=self._enter(folder))
            self._modes.pop(path, None)

    def _put(self, path: str, version: Version) -> None:
        state, present = version.state, self._plan.states[path]
        if not state.mode:
            return
        folder, _, name = path.rpartition("/")
        parent = self._enter(folder or "/")
        if state.is_folder:
            if not present.is_folder:
                os.mkdir(name, _OWNERS, dir_fd=parent)
                _own(parent, name, state)
            self._modes[path] = state.mode
            return
        if (
            state.is_file
            and present.is_file
            and state.inode == present.inode
            and self._has_other_names(parent, name, path)
        ):
            if version.source and State.of(source := self._source(version)).inode == present.inode:
                self._take(source, path, state)  # An undo that was cut off has left it a second name.
                return
            self._write(os.open(name, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, dir_fd=parent), version)
            return
        draft = f".kidglove-{self._journal.id}" if present.mode and not present.is_folder else name
        if stat.S_ISLNK(state.mode):
            os.symlink(state.text, draft, dir_fd=parent)
            os.utime(draft, ns=(time.time_ns(), state.modified), dir_fd=parent, follow_symlinks=False)
        elif not state.is_file:
            os.mknod(draft, state.mode, dir_fd=parent)
            os.chmod(draft, stat.S_IMODE(state.mode), dir_fd=parent)
        elif not self._link(parent, draft, path, version):
            self._write(os.open(draft, _NEW, 0o600, dir_fd=parent), version)
        _own(parent, draft, state)
        if draft != name:
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            if version.source == path:  # Renaming one name of a file over another does nothing.
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=parent)

    def _has_other_names(self, parent: int, name: str, path: str) -> bool:
        return (
            os.lstat(name, dir_fd=parent).st_nlink > 1
            and State.of(self._copies[path]).inode != State.of(name, parent).inode
        )

    def _source(self, version: Version) -> str:
        assert version.source
        return self._copies.get(version.source, version.source)

    def _link(self, parent: int, name: str, path: str, version: Version) -> bool:
        """A copy that is needed no more becomes the file itself."""
        if not version.source or self._uses[version.source] > 1:
            return False
        source, state = self._source(version), version.state
        if not source.startswith(self._steps):
            return False
        try:
            os.link(source, name, dst_dir_fd=parent, follow_symlinks=False)
        except OSError:
            return False
        if version.is_the_file:
            self._taken[source], self._left[path] = path, state
        else:
            self._take(source, path, state)
        return True

    def _take(self, copy: str, path: str, state: State) -> None:
        self._taken[copy] = path
        if not state.is_like(State.of(copy)):
            os.chmod(copy, stat.S_IMODE(state.mode))
            os.utime(copy, ns=(time.time_ns(), state.modified))

    def _write(self, descriptor: int, version: Version) -> None:
        with open(descriptor, "wb") as file:
            if version.source:
                source = host_files.open_file(self._source(version))
                if source is None:
                    raise PermissionError(13, "its copy cannot be read", version.source)
                with open(source, "rb"):
                    steps.pour(source, descriptor)
            else:
                file.write(version.data or b"")
                file.flush()
            os.fchmod(descriptor, stat.S_IMODE(version.state.mode))
            if version.state.modified:
                os.utime(descriptor, ns=(time.time_ns(), version.state.modified))


def change_mode(folder: str, mode: int) -> None:
    handle = host_files.open_folder(folder)
    try:
        os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode))
    finally:
        os.close(handle)


def _own(parent: int, name: str, state: State) -> None:
    if (state.user, state.group) != (os.geteuid(), os.getegid()):
        with suppress(PermissionError):
            os.chown(name, state.user, state.group, dir_fd=parent, follow_symlinks=False)
