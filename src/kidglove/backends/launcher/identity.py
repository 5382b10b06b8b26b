"""Making root nobody special.

Dropping capabilities is not enough for user 0, who owns /etc/shadow and the kernel's settings. So root's
commands run as an unused host id that is only called 0 inside. The user's own folders are mounted with their
owner translated to that id, so that they stay accessible and new files in them keep the right owner.
"""

from __future__ import annotations

import os

from kidglove.core.linux import namespaces
from kidglove.core.plan import IDMAP_STEP, SHIFTED_IDS, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.core.plan import Plan

_namespaces: dict[tuple[int, int], int] = {}  # Only a keeper fills this, so no two sandboxes share one.


def translating(user: int, group: int) -> int:
    """A user namespace in which this owner becomes the sandbox's user."""
    if (user, group) not in _namespaces:
        _namespaces[user, group] = namespaces.create_user_namespace(id_map(user), id_map(group))
    return _namespaces[user, group]


class Shift:
    def __init__(self, plan: Plan) -> None:
        self._by_source: dict[str, int] = {}
        personal = [
            mount.source for mount in plan.mounts + (plan.runtime.stage if plan.runtime else ()) if mount.personal
        ]
        personal += [each.host_folder for each in plan.overlays if each.personal and each.host_folder]
        for source in personal:
            with step(f"mounting {source}"):
                status = os.stat(source)
                self._by_source[source] = translating(status.st_uid, status.st_gid)

    def owners(self, source: str | None) -> int:
        """For one of the user's folders, or with None for kidglove's own."""
        return translating(0, 0) if source is None else self._by_source[source]


def of(plan: Plan) -> tuple[Shift | None, int | None]:
    """With a user namespace for the guest, which has no say over the other namespaces, unless one user is all there is.

    Each user namespace is born with a helper process, so call this while children are not born inside the sandbox.
    """
    if plan.shift:
        with step(IDMAP_STEP):
            guests_users = translating(0, 0)
        return Shift(plan), guests_users
    same = f"0 0 1\n1 1 {len(SHIFTED_IDS) - 1}\n"
    return None, namespaces.create_user_namespace(same, same) if plan.subordinate else None


def id_map(owner: int) -> str:
    """`owner` becomes the sandbox's user. Other ids are mapped too, or their files could not be deleted."""
    first, count = SHIFTED_IDS.start, len(SHIFTED_IDS)
    if 0 < owner < count:
        ranges = [(owner, 0, 1), (0, owner, 1), (1, 1, owner - 1), (owner + 1, owner + 1, count - owner - 1)]
    else:
        ranges = [(owner, 0, 1), (1, 1, count - 1)]
    return "".join(f"{on_disk} {first + inside} {size}\n" for on_disk, inside, size in ranges if size)
