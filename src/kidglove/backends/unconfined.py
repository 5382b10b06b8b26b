"""`danger-full-access`: no boundary. Commands are still supervised, and the limits that were asked for hold."""

from __future__ import annotations

import os
import sys

from kidglove.backends import enforcement, features, launch
from kidglove.backends.base import Backend, Layout
from kidglove.core.plan import Plan
from kidglove.policy.places import real_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from kidglove.backends.base import Instance, Spec
    from kidglove.host.sessions import Session
    from kidglove.host.shares import Share


class Unconfined(Backend):
    name = "danger-full-access"
    isolates = False
    can_protect = False
    kernel = "none"
    enforces = features.LIMITS if sys.platform == "linux" else frozenset(("disk",))

    def lay_out(
        self, workspace: str | None, shares: Sequence[Share], kept_home: str | None, session: Session
    ) -> Layout:
        temp = os.environ.get("TMPDIR", "/tmp")
        return Layout(workspace or session.scratch("workspace"), real_home(), temp, settings="")

    def launch(self, spec: Spec, socket_channel: int | None) -> Instance:
        if sys.platform != "linux":
            return launch.Portable((), spec.largest_file)
        budget = enforcement.budget(spec.policy.limits, launch.cgroups(), spec.largest_file, own_user=False)
        return launch.launch(Plan(budget=budget))
