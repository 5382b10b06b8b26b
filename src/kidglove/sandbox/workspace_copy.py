"""A copy of a workspace that never changes, and holds only what a sandbox on the real folder could read."""

import os

from kidglove.errors import SandboxError
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within
from kidglove.storage.layers import snapshots
from kidglove.text import printable
from kidglove.workspace.filesystem_view import view_of
from kidglove.workspace.repos import Repository
from kidglove.workspace.scan import Scan

_TRIES = 3


def take(folder: str, policy: Policy) -> snapshots.Snapshot:
    """The folder is searched again afterwards, since a secret saved meanwhile would stay in the copy for good.

    The policy's image must be an id.
    """
    try:
        masks = masks_in(folder, policy)
        for _ in range(_TRIES):
            copy = snapshots.import_folder(folder, masks, keep_owners=bool(policy.image))  # Only it has users.
            used, masks = masks, masks_in(folder, policy)
            if masks == used:
                return snapshots.take({}, copy, workspace=None, image=policy.image) if policy.image else copy
    except OSError as error:
        raise SandboxError(f"the workspace could not be copied: {printable(str(error))}") from None
    raise SandboxError(f"the secrets in {printable(folder)} kept changing while it was copied: try again")


def anchored(policy: Policy, folder: str) -> Policy:
    """Patterns that start at the workspace must still apply to the real one, should a grant show it."""
    stated = policy.filesystem
    hide, protect = (tuple(pattern.at(folder) for pattern in patterns) for patterns in (stated.hide, stated.protect))
    return Policy._of(policy._layer._replace(filesystem=stated._replace(hide=hide, protect=protect)))


def masks_in(folder: str, policy: Policy) -> dict[str, bytes | None]:
    """What stands in for each secret, by its path. None leaves it out."""
    visible = view_of(folder, policy, can_protect=True, with_tools=False)
    # Nothing will be written there, so nothing is to be locked.
    shares = [share._replace(writable=False) for share in visible.shares]
    scan = Scan(visible.rules, shares, visible.scanned, visible.fixed)
    try:
        scan.take()
    finally:
        scan.close()
    masks = {path: why.content for path, why in scan.masked.items() if is_within(path, folder)}
    dot_git = os.path.join(folder, ".git")
    if not is_within(Repository.at(dot_git).common, folder):
        masks[dot_git] = None  # In the copy it would point at nothing, and even `git init` would fail.
    return masks
