"""From a policy to the back end that it names."""

from __future__ import annotations

import sys

from kidglove.errors import SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Backend
    from kidglove.policy.model import Policy


def backend_for(policy: Policy) -> Backend:
    if sys.platform != "linux":
        raise SandboxError(f"kidglove needs Linux, and this is {sys.platform}: run it in a Linux VM")
    backend: Backend
    if policy.sandbox == "danger-full-access":
        from kidglove.backends.unconfined import Unconfined

        backend = Unconfined()
    elif policy.backend == "landlock":
        from kidglove.backends.landlock import Landlock

        backend = Landlock()
    else:
        from kidglove.backends.native import Native

        backend = Native()
    backend.check(policy)
    return backend
