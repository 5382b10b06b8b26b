"""Locking, masking and pinning single paths, at the start and whenever the host has replaced one."""

from __future__ import annotations

import errno
import os
import stat

from kidglove.core.linux import mounts
from kidglove.core.plan import LOCK, MASK, PIN, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.launcher.rootfs import Root
    from kidglove.core.plan import ProtectiveMount

# The path has gone or changed since the owner saw it. The owner's watcher hears of that, and asks again.
_MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Covers:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._masks: dict[tuple[bool, bytes | None], str] = {}
        self._shadows: dict[str, int] = {}

    def apply(self, protective_mounts: tuple[ProtectiveMount, ...]) -> None:
        # Parents first, so that nothing is covered over; and on one path a mask before a lock, which it implies.
        for cover in sorted(protective_mounts, key=lambda cover: (cover.path, cover.kind != MASK)):
            with step(f"covering {cover.path}"):
                try:
                    self._apply(cover)
                except OSError as error:
                    if error.errno not in _MOVED:
                        raise

    def _apply(self, cover: ProtectiveMount) -> None:
        # Starting from the share itself, since a command may have renamed the folders that lead to it.
        share = cover.path
        while share and share not in self._root.trees:
            share = share.rpartition("/")[0]
        tree = self._root.trees.get(share, self._root.descriptor)
        if cover.kind == PIN:
            tree = self._shadow(share, tree)
        beneath = cover.path[len(share) + 1 :]
        if not beneath:  # `tree` lies under whatever covers it already
            tree, beneath = self._root.descriptor, cover.path[1:]
        target = mounts.open_beneath(tree, beneath)
        try:
            cover_tree = self._make(cover, target)
            if cover_tree is not None:
                try:
                    self._root.set_apart(cover_tree)
                    mounts.attach(cover_tree, target)
                finally:
                    os.close(cover_tree)
        finally:
            os.close(target)

    def _make(self, cover: ProtectiveMount, target: int) -> int | None:
        """What to mount on `target`, or None if the cover is in place."""
        if cover.kind == MASK:
            return self._mask(cover.content, target)
        if cover.kind == PIN:
            return None if mounts.is_mount_root(target) else mounts.clone(target)
        if bool(os.fstatvfs(target).f_flag & os.ST_RDONLY) == (cover.kind == LOCK):
            return None
        tree = mounts.clone(target)
        if cover.kind == LOCK:
            mounts.restrict(tree, mounts.READ_ONLY)
        else:
            mounts.make_writable(tree)
        return tree

    def _mask(self, content: bytes | None, target: int) -> int | None:
        status = os.fstat(target)
        is_folder = stat.S_ISDIR(status.st_mode)
        if (is_folder, content) not in self._masks:
            shown = None if is_folder else content or b""
            self._masks[is_folder, content] = self._root.new_prop(shown, 0 if content is None else 0o644)
        name = self._masks[is_folder, content]
        if os.path.samestat(status, os.stat(name, dir_fd=self._root.props)):
            return None
        tree = mounts.clone(self._root.props, name)
        mounts.restrict(tree, mounts.READ_ONLY)
        return tree

    def _shadow(self, share: str, tree: int) -> int:
        """A second, unreachable mount of a share, to pin its folders in.

        The kernel will not rename a folder that is a mount point anywhere in the namespace. Mounting on the
        visible folder would do that too, but would also make `git mv` into and out of it fail with EXDEV.
        """
        if share not in self._shadows:
            shadow = mounts.clone(tree)
            self._root.park(shadow)
            self._shadows[share] = shadow
        return self._shadows[share]
