"""The baseline: commands are supervised and limited, and there is no boundary."""

from __future__ import annotations

import sys

from kidglove.backends import enforcement, launch
from kidglove.backends.unconfined import Unconfined
from kidglove.core.plan import Plan
from kidglove.errors import PolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Instance, Spec
    from kidglove.policy.model import Policy


class Process(Unconfined):
    """It needs nothing of the host, not even a cgroup: rlimits and the guest's watchdog hold the limits."""

    name = "process"
    kernel = "none"
    # Not `cpus`: with no filter on system calls, a command can take back the other processors.
    enforces = Unconfined.enforces - {"cpus"}
    warning = "the process back end is no boundary: commands can reach all your files, variables and the network"

    def check(self, policy: Policy) -> None:
        super().check(policy)
        # These ask for nothing beyond what other back ends give anyway, but they do promise a boundary.
        for key, is_stated in (
            (f'sandbox = "{policy.sandbox}"', policy._layer.sandbox),
            ("env.pass", policy.env.passed),
            ("filesystem.unprotect", policy.filesystem.unprotect),
            *((f"network.{name}", value) for name, value in policy.network._asdict().items()),
        ):
            if is_stated:
                raise PolicyError(
                    f"the process back end cannot enforce {key}, since it is no boundary: remove that, or use another"
                    " back end"
                )

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        if sys.platform != "linux":
            return super().launch(spec, socket_channel)
        limits = spec.policy.limits.or_defaults()
        return launch.launch(Plan(budget=enforcement.budget(limits, {}, spec.largest_file, own_user=False)))
