"""Carrying out a mount plan. Every path is opened once, without following links, and used by descriptor."""

from __future__ import annotations

import os
import stat

from kidglove.backends.launcher import overlays
from kidglove.core.linux import mounts, privileges
from kidglove.core.linux.mounts import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY
from kidglove.core.plan import (
    DEVICE,
    FILE,
    HOST,
    IDMAP_STEP,
    LAYERED,
    LINK,
    NAMESPACE_STEP,
    SCRATCH,
    SHIFTED_IDS,
    SKELETON,
    scratch_name,
    step,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.launcher.identity import Shift
    from kidglove.core.plan import Mount, Plan

_INERT = NO_SETUID | NO_DEVICES
_ENTRY = os.O_PATH | os.O_NOFOLLOW
_PAGE = 4096


class Root:
    """A sandbox's root, an empty read-only tmpfs or an image, with everything else mounted on it.

    The keeper's own mounts hang under /proc, where the real procfs then covers them for good: `props`, with the
    files and folders that stand in for others, and the one tmpfs that all scratch folders are cut from.
    An overlay is mounted on its scratch folder, and so goes wherever that folder does.
    """

    def __init__(
        self, plan: Plan, shift: Shift | None, user_namespace: int | None, lent_scratch: int | None = None
    ) -> None:
        self.shift = shift
        self.user_namespace = user_namespace  # for the guest to enter, if the keeper's will not do
        self._plan = plan
        self._is_lent = lent_scratch is not None
        scratch_size = plan.scratch_size
        self.trees: dict[str, int] = {}  # the host's files and folders, by target
        self._skeletons: list[int] = []
        self._serial = 0
        self._folders: dict[tuple[str, ...], int] = {}  # those that mounts are made in, kept open while building
        if shift:
            privileges.create_files_as(SHIFTED_IDS.start)
        self.descriptor = mounts.create("tmpfs", _INERT, mode="755")
        self._base = self.descriptor
        attach(self.descriptor, mounts.open_exact("/"))
        self.props = mounts.create("tmpfs", _INERT, mode="700")
        self._mount_at("/proc/props", self.props)
        inodes = scratch_size // _PAGE + 1024
        self.scratch = lent_scratch or mounts.create("tmpfs", _INERT, mode="700", size=scratch_size, nr_inodes=inodes)
        self._mount_at("/proc/scratch", self.scratch)

    def build(self) -> None:
        for overlay in () if self._is_lent else self._plan.overlays:
            owners = self.shift.owners(overlay.host_folder if overlay.personal else None) if self.shift else None
            target = mounts.open_beneath(self.scratch, self._scratch_folder(overlay.target))
            overlays.mount(overlay, target, owners, self.park)
            os.close(target)
        self._skeletons.append(self.descriptor)
        if any(overlay.target == "/" for overlay in self._plan.overlays):
            with step("mounting the image"):
                self._move_into_image()
        for mount in self._plan.mounts:
            with step(f"mounting {mount.target}"):
                self._add(mount)
        with step("sealing the root"):
            for tree in self._skeletons:
                mounts.restrict(tree, READ_ONLY, recursive=False)
        self._forget_folders()

    def set_apart(self, tree: int) -> None:
        """A runtime's view is shared, so a copy of a part of it would pass its own mounts back."""
        if self._plan.runtime:
            mounts.restrict(tree, 0)

    def park(self, tree: int) -> None:
        """Attach a tree where no command can reach it."""
        self.set_apart(tree)
        attach(tree, mounts.open_beneath(self.props, self.new_prop(None, 0o700)))

    def _move_into_image(self) -> None:
        image = mounts.clone(self.scratch, scratch_name("/"))
        self._mount_at("/image", image)
        self.descriptor = image
        self._forget_folders()
        self._mount_at("/proc", mounts.create("tmpfs", _INERT, mode="700"))
        for name, tree in (("props", self.props), ("scratch", self.scratch)):
            self._mount_at(f"/proc/{name}", tree)

    @property
    def tops(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((self._base, self.descriptor)))

    def enter(self) -> None:
        switch_to(*self.tops)

    def new_prop(self, content: bytes | None, mode: int) -> str:
        """Make a file, or without content a folder, in `props`, and return its name."""
        parent = self.props
        self._serial += 1
        name = str(self._serial)
        if content is None:
            os.mkdir(name, dir_fd=parent)
        else:
            file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent)
            try:
                while content:
                    content = content[os.write(file, content) :]
            finally:
                os.close(file)
        os.chmod(name, mode, dir_fd=parent)
        return name

    def _scratch_folder(self, target: str) -> str:
        name = scratch_name(target)
        try:
            os.mkdir(name, dir_fd=self.scratch)
        except FileExistsError:
            return name
        os.chmod(name, 0o1777 if target.endswith(("/tmp", "/shm")) else 0o755, dir_fd=self.scratch)
        return name

    def _add(self, mount: Mount) -> None:
        if mount.kind == LINK:
            self._add_link(mount)
            return
        tree = self._make_tree(mount)
        if mount.create:
            self._mount_at(mount.target, tree)
        else:
            attach(tree, mounts.open_beneath(self.descriptor, mount.target[1:]))
            self._forget_folders(_names(mount.target))
        if mount.kind in (HOST, LAYERED):
            self.trees[mount.target] = tree
        elif mount.kind == SKELETON:
            self._skeletons.append(tree)
        else:
            os.close(tree)

    def _make_tree(self, mount: Mount) -> int:
        access = 0 if mount.writable else READ_ONLY
        if mount.kind in (HOST, DEVICE):
            source = mounts.open_exact(mount.source)
            tree = mounts.clone(source)
            os.close(source)
            mounts.restrict(tree, access | (NO_SETUID | NO_EXEC if mount.kind == DEVICE else _INERT))
            if self.shift and mount.personal:
                with step(IDMAP_STEP):
                    mounts.restrict(tree, 0, owners=self.shift.owners(mount.source))
        elif mount.kind in (SCRATCH, LAYERED):
            tree = mounts.clone(self.scratch, self._scratch_folder(mount.target))
            mounts.restrict(tree, access)
        elif mount.kind == SKELETON:
            tree = mounts.clone(self.props, self.new_prop(None, 0o755))
        elif mount.kind == FILE:
            tree = mounts.clone(self.props, self.new_prop(mount.content, 0o644))
            mounts.restrict(tree, READ_ONLY)
        else:
            tree = mounts.create("devpts", NO_SETUID | NO_EXEC, ptmxmode="666", mode="620", max=512)
        return tree

    def _add_link(self, mount: Mount) -> None:
        names = _names(mount.target)
        parent = self._folder(names[:-1])
        try:
            os.symlink(mount.source, names[-1], dir_fd=parent)
        except FileExistsError:
            pass  # A kept home has it from an earlier run, or something that the sandbox preferred.

    def _mount_at(self, path: str, tree: int) -> None:
        names = _names(path)
        attach(tree, make_entry(self._folder(names[:-1]), names[-1], folder=stat.S_ISDIR(os.fstat(tree).st_mode)))
        self._forget_folders(names)

    def _folder(self, names: tuple[str, ...]) -> int:
        """Made if need be. The descriptor is only lent."""
        if not names:
            return self.descriptor
        if names not in self._folders:
            self._folders[names] = make_entry(self._folder(names[:-1]), names[-1], folder=True)
        return self._folders[names]

    def _forget_folders(self, top: tuple[str, ...] = ()) -> None:
        """Call once something has been mounted over them."""
        if not top or top in self._folders:
            for names in [names for names in self._folders if names[: len(top)] == top]:
                os.close(self._folders.pop(names))


def switch_to(*tops: int) -> None:
    """Called by the guest, since a procfs shows the PID namespace of whoever creates it."""
    with step(NAMESPACE_STEP):
        attach(mounts.create("proc", _INERT | NO_EXEC), mounts.open_beneath(tops[-1], "proc"))
        # Going straight to an image would drop its base in place of the host's root, and "/.." would lead there.
        for top in tops:
            mounts.switch_root(top)


def _names(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


def attach(tree: int, target: int) -> None:
    """Takes over `target`."""
    mounts.attach(tree, target)
    os.close(target)


def make_entry(parent: int, name: str, *, folder: bool) -> int:
    for _ in range(3):
        try:
            if folder:
                os.mkdir(name, 0o755, dir_fd=parent)
            else:
                os.mknod(name, stat.S_IFREG | 0o644, dir_fd=parent)
        except FileExistsError:
            pass
        handle = os.open(name, _ENTRY, dir_fd=parent)
        mode = os.fstat(handle).st_mode
        if stat.S_ISDIR(mode) if folder else stat.S_ISREG(mode):
            if folder and ~mode & stat.S_IRWXU and not os.fstatvfs(handle).f_flag & os.ST_RDONLY:
                os.chmod(f"/proc/self/fd/{handle}", 0o755)  # An earlier sandbox closed it, in its kept home.
            return handle
        # An earlier sandbox left something else, perhaps a link, in its kept home.
        os.close(handle)
        os.rename(name, f"{name}.{os.urandom(4).hex()}.displaced", src_dir_fd=parent, dst_dir_fd=parent)
    raise OSError(0, f"{name} keeps being replaced")
