"""An image, as a back end needs it."""

from __future__ import annotations

from kidglove.record import Record

HOST = "host"  # the name of the image that is made of the host's own system folders


class Mounted(Record):
    """An overlay at `target`, over a folder of the host if one is given."""

    target: str
    layers: tuple[str, ...]  # folders in the state folder, topmost first, in overlayfs's `userxattr` form
    host_folder: str | None = None


class Image(Record):
    id: str
    mounts: tuple[Mounted, ...]  # the first has the target "/"
    env: tuple[tuple[str, str], ...] = ()
    user: str = ""  # as in an OCI configuration: empty, USER or USER:GROUP, by name or number
    workdir: str = ""


def part_name(target: str) -> str:
    """What the layer at this target is called, in an image and in a snapshot: "root", "root-usr"."""
    return "root" + target.rstrip("/").replace("/", "-")
