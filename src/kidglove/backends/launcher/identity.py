"""Making root nobody special.

Dropping capabilities is not enough for user 0, who owns /etc/shadow and the kernel's settings. So root's
commands run as an unused host id that is only called 0 inside. The user's own folders are mounted with their
owner translated to that id, so that they stay accessible and new files in them keep the right owner.
"""

from __future__ import annotations

import os

from kidglove.backends.launcher.plan import IDMAP_STEP, SHIFTED_IDS, step
from kidglove.linux import namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.launcher.plan import Mount


class Shift:
    """Must be made before the PID namespace, whose first process has to be the guest."""

    def __init__(self, mounts: tuple[Mount, ...]) -> None:
        self._namespaces: dict[tuple[int, int], int] = {}
        self._by_source: dict[str, int] = {}
        with step(IDMAP_STEP):
            self.user_namespace = self._translating(0, 0)
        for mount in mounts:
            if mount.personal:
                with step(f"mounting {mount.target}"):
                    status = os.stat(mount.source)
                    self._by_source[mount.source] = self._translating(status.st_uid, status.st_gid)

    def owners(self, mount: Mount) -> int | None:
        return self._by_source[mount.source] if mount.personal else None

    def _translating(self, user: int, group: int) -> int:
        if (user, group) not in self._namespaces:
            self._namespaces[user, group] = namespaces.create_user_namespace(id_map(user), id_map(group))
        return self._namespaces[user, group]


def id_map(owner: int) -> str:
    """`owner` becomes the sandbox's user. Other ids are mapped too, or their files could not be deleted."""
    first, count = SHIFTED_IDS.start, len(SHIFTED_IDS)
    if 0 < owner < count:
        ranges = [(owner, 0, 1), (0, owner, 1), (1, 1, owner - 1), (owner + 1, owner + 1, count - owner - 1)]
    else:
        ranges = [(owner, 0, 1), (1, 1, count - 1)]
    return "".join(f"{on_disk} {first + inside} {size}\n" for on_disk, inside, size in ranges if size)
