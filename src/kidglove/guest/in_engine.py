"""The guest under Docker or Podman, which mounted its files by name and so must be checked."""

from __future__ import annotations

import os

from kidglove.guest import nested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def main() -> NoReturn:
    nested.main(on_start=_check_mounts)


def _check_mounts(settings: dict[str, Any]) -> None:
    for target, device, inode, writable in settings["expected"]:
        status = os.stat(target)
        is_read_only = os.statvfs(target).f_flag & os.ST_RDONLY
        if (status.st_dev, status.st_ino) != (device, inode) or not (writable or is_read_only):
            raise OSError(f"{os.fsdecode(target)} is not what was to be mounted there")
