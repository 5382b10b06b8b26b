"""From a plan's mounts to the operations that build a root, and that protect single paths in it. Pure.

The root is an empty, read-only tmpfs or an image, with everything else mounted on it. The monitor's own mounts hang
under /proc, where the real procfs then hides them for good: the placeholders, which are the files and folders that
stand in for others, and the one tmpfs that all scratch folders are cut from. An overlay is mounted on its scratch
folder, and so goes wherever that folder does.
"""

from __future__ import annotations

import errno
from functools import lru_cache
from stat import S_IFDIR, S_IFREG

from kidglove.core.plan import (
    DEVICE,
    FILE,
    HOST,
    IDMAP_STEP,
    LAYERED,
    LINK,
    LOCK,
    MASK,
    NAMESPACE_STEP,
    OVERLAY_STEP,
    PIN,
    SCRATCH,
    SHIFTED_IDS,
    SKELETON,
    Mount,
    Overlay,
    ProtectiveMount,
)
from kidglove.core.wire import operation as op
from kidglove.record import keep_last

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 0x1, 0x2, 0x4, 0x8
INERT = NO_SETUID | NO_DEVICES
PRIVATE, FOLLOWING, SHARED = 0x40000, 0x80000, 0x100000
_PAGE = 4096
# The path has gone or changed since the client saw it. The client's watcher hears of that, and asks again.
_UNLESS_MOVED = op("try", 1, errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def scratch_name(target: str) -> str:
    """Of its folder in the scratch filesystem. It follows from the target, so that a borrower finds the same one."""
    return target.replace("%", "%%").replace("/", "%")[-255:]


def restrict(tree: str, attributes: int, owners: str = "", *, propagation: int = PRIVATE) -> bytes:
    """With `owners`, a user namespace, file owners are translated through its map."""
    return op("attributes", tree, attributes, propagation, 1, owners)


class Root:
    """`owners` names a user namespace for each personal source, and under "" one for kidglove's own files."""

    def __init__(self, mounts: tuple[Mount, ...], overlays: tuple[Overlay, ...], owners: dict[str, str]) -> None:
        self.top = "image" if any(overlay.target == "/" for overlay in overlays) else "base"
        self.mounts, self._overlays, self._owners = mounts, overlays, owners
        self._shares = {mount.target for mount in mounts if mount.kind in (HOST, LAYERED)}
        self._masks: dict[bytes | None, str] = {}
        self._shadowed: set[str] = set()
        self._parked = 0

    def build(self, scratch_size: int | None) -> Iterator[bytes]:
        """Without a size, the scratch filesystem is another sandbox's, with its overlays, and has that name already."""
        yield _foundation(scratch_size, bool(self._owners))
        for overlay in () if scratch_size is None else self._overlays:
            yield from self._overlay(overlay)
        if self.top == "image":
            yield _INTO_IMAGE
        yield _mounting(self.mounts, self.top, self._owners)

    def enter(self) -> bytes:
        """For the monitor's child, since a procfs shows the PID namespace of whoever creates it."""
        return _entering(self.top)

    def protect(self, wanted: Iterable[ProtectiveMount]) -> Iterator[bytes]:
        """At the start, and whenever the host has replaced a path. Those in place are left alone."""
        # Parents first, so that nothing is mounted over; and on one path a mask before a lock, which it implies.
        for each in sorted(wanted, key=lambda each: (each.path, each.kind != MASK)):
            yield op("step", f"protecting {each.path}")
            # Starting from the share itself, since a command may have renamed the folders that lead to it.
            share = each.path
            while share and share not in self._shares:
                share = share.rpartition("/")[0]
            tree, path = share or self.top, each.path[len(share) + 1 :]
            if not path:  # The share's own tree lies under whatever protects it already.
                tree, path = self.top, each.path[1:]
            elif each.kind == PIN:
                yield from self._shadow(tree)
                tree = f"shadow of {tree}"
            if each.kind == MASK:
                yield from self._placeholder(each.content)
                name = self._masks[each.content]
                yield _UNLESS_MOVED + op("mask", tree, path, "placeholders", name, f"{name} folder")
            else:
                yield _UNLESS_MOVED + (
                    op("pin", tree, path) if each.kind == PIN else op("lock", tree, path, each.kind == LOCK)
                )

    def attach_later(self, mount: Mount) -> bytes:
        """It is passed the tree, and gives it back unless that failed, which leaves the sandbox running."""
        holders = (
            each for each in self.mounts if each.kind != LINK and f"{mount.target}/".startswith(f"{each.target}/")
        )
        holder = max(holders, key=lambda each: len(each.target), default=Mount(SKELETON, ""))
        rest = mount.target[len(holder.target) + 1 :]
        is_hosts = holder.kind in (HOST, LAYERED) and not holder.writable  # The kept home is the sandbox's.
        self.mounts += (mount,)
        self._shares.add(mount.target)
        return b"".join(
            [
                op("step", f"mounting {mount.target}") + op("take", mount.target) + op("try", 3),
                op("open", "tree", self.top, holder.target[1:]),
                op("attach" if is_hosts or not rest else "attach_late", mount.target, "tree", rest),
                op("give", mount.target),
            ]
        )

    def _placeholder(self, content: bytes | None) -> Iterator[bytes]:
        if content not in self._masks:
            name = self._masks[content] = f"mask {len(self._masks)}"
            mode = 0 if content is None else 0o644
            yield op("make", "placeholders", name, S_IFREG | mode, content or b"")
            yield op("make", "placeholders", f"{name} folder", S_IFDIR | mode, b"")

    def _shadow(self, tree: str) -> Iterator[bytes]:
        """A second, unreachable mount of a share, to pin its folders in.

        The kernel will not rename a folder that is a mount point anywhere in the namespace. Mounting on the visible
        folder would do that too, but would also make `git mv` into and out of it fail with EXDEV.
        """
        if tree not in self._shadowed:
            self._shadowed.add(tree)
            yield op("clone", f"shadow of {tree}", tree, "") + self._park(f"shadow of {tree}")

    def _park(self, tree: str, owners: str = "") -> bytes:
        """Attach a tree where no command can reach it."""
        self._parked += 1
        return restrict(tree, 0, owners) + op("attach_new", tree, "placeholders", f"parked {self._parked}")

    def _overlay(self, overlay: Overlay) -> Iterator[bytes]:
        owners = self._owners.get(overlay.host_folder or "" if overlay.personal else "", "")
        folders = [overlay.folder, *overlay.layers, *filter(None, [overlay.host_folder])]
        names = [f"layer {number}" for number in range(len(folders))]
        for name, folder in zip(names, folders, strict=True):
            yield op("step", OVERLAY_STEP) + op("open", name, "", folder)
            if owners and (folder != overlay.host_folder or overlay.personal):
                # An overlay takes only attached mounts as layers.
                yield op("step", IDMAP_STEP) + op("clone", name, name, "") + self._park(name, owners)
        # Before Linux 5.19 an overlay refuses layers with translated owners.
        yield op("step", IDMAP_STEP if owners else OVERLAY_STEP) + _scratch_folder(overlay.target)
        yield op("open", "tree", "scratch", scratch_name(overlay.target)) + op("overlay", "tree", *names)
        yield from (op("close", name) for name in names)


@lru_cache(16)
def _foundation(scratch_size: int | None, is_shifted: bool) -> bytes:
    made = [op("step", NAMESPACE_STEP), op("create_as", SHIFTED_IDS.start) * is_shifted]
    made += [op("filesystem", "base", "tmpfs", INERT, "mode", "755"), op("attach", "base", "", "/")]
    made += [op("filesystem", "placeholders", "tmpfs", INERT, "mode", "700")]
    if scratch_size is not None:
        room = ("size", scratch_size, "nr_inodes", scratch_size // _PAGE + 1024)
        made += [op("filesystem", "scratch", "tmpfs", INERT, "mode", "700", *room)]
    return b"".join([*made, _own_mounts("base")])


def _own_mounts(top: str) -> bytes:
    return b"".join([op("attach_new", name, top, f"proc/{name}") for name in ("placeholders", "scratch")])


_INTO_IMAGE = b"".join(
    [
        op("step", "mounting the image"),
        op("clone", "image", "scratch", scratch_name("/")),
        op("attach_new", "image", "base", "image"),
        op("filesystem", "tree", "tmpfs", INERT, "mode", "700"),
        op("attach_new", "tree", "image", "proc"),
        _own_mounts("image"),
    ]
)


@lru_cache(2)
def _entering(top: str) -> bytes:
    made = [
        op("step", NAMESPACE_STEP),
        op("filesystem", "tree", "proc", INERT | NO_EXEC),
        op("attach", "tree", top, "proc"),
    ]
    # Going straight to an image would drop its base in place of the host's root, and "/.." would lead there.
    return b"".join([*made, *(op("switch_root", each) for each in dict.fromkeys(("base", top)))])


def _scratch_folder(target: str) -> bytes:
    mode = 0o1777 if target.endswith(("/tmp", "/shm")) else 0o755
    return op("make", "scratch", scratch_name(target), S_IFDIR | mode, b"")


@keep_last
def _mounting(mounts: tuple[Mount, ...], top: str, owners: dict[str, str]) -> bytes:
    made = [
        _mount(each, number, top, owners.get(each.source, "") * each.personal) for number, each in enumerate(mounts)
    ]
    made += [op("step", "making the root read-only")]
    skeletons = ("base", *(mount.target for mount in mounts if mount.kind == SKELETON))
    return b"".join(made + [op("attributes", tree, READ_ONLY, PRIVATE, 0, "") for tree in skeletons])


def _mount(mount: Mount, number: int, top: str, owners: str) -> bytes:
    """A share or a skeleton keeps its descriptor, under its target's name."""
    step = op("step", f"mounting {mount.target}")
    path = "/".join(filter(None, mount.target.split("/")))
    if mount.kind == LINK:
        return step + op("link", top, path, mount.source)
    tree = mount.target if mount.kind in (HOST, LAYERED, SKELETON) else "tree"
    access = 0 if mount.writable else READ_ONLY
    if mount.kind in (HOST, DEVICE):
        made = op("clone", tree, "", mount.source)
        made += restrict(tree, access | (NO_SETUID | NO_EXEC if mount.kind == DEVICE else INERT))
        made += op("step", IDMAP_STEP) + restrict(tree, 0, owners) + step if owners else b""
    elif mount.kind in (SCRATCH, LAYERED):
        made = _scratch_folder(mount.target) + op("clone", tree, "scratch", scratch_name(mount.target))
        made += restrict(tree, access) if access else b""
    elif mount.kind in (SKELETON, FILE):
        mode = S_IFREG | 0o644 if mount.kind == FILE else S_IFDIR | 0o755
        made = op("make", "placeholders", number, mode, mount.content) + op("clone", tree, "placeholders", number)
        made += restrict(tree, READ_ONLY) if mount.kind == FILE else b""
    else:
        made = op("filesystem", tree, "devpts", NO_SETUID | NO_EXEC, "ptmxmode", "666", "mode", "620", "max", 512)
    return step + made + op("attach_new" if mount.create else "attach", tree, top, path)
