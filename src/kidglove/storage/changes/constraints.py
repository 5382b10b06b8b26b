"""The rules under which a change was made, as stored with it."""

from __future__ import annotations

import time

from kidglove.workspace.rules import PROTECTED
from kidglove.workspace.view import view_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    from kidglove.policy.model import Policy


def initial(workspace: str) -> dict[str, Any]:
    return {
        "workspace": workspace,
        "since_ns": time.time_ns(),
        "protected_names": sorted(PROTECTED),
        **{key: [] for key in ("protect", "hide", "covered", "granted")},
    }


def extended(terms: dict[str, Any], policy: Policy, covered: Collection[str]) -> dict[str, Any]:
    """What any run hid or covered stays so. Only the latest run's grants lift anything."""
    rules = view_of(terms["workspace"], policy, can_protect=True).rules
    patterns = {
        key: sorted({*map(tuple, terms[key]), *((pattern.anchor, pattern.glob) for pattern in stated)})
        for key, stated in (("protect", rules.protect), ("hide", rules.hide))
    }
    return {
        **terms,
        **patterns,
        "protected_names": sorted(rules.protected_names),
        "covered": sorted({*terms["covered"], *covered, *rules.read_only}),
        "granted": sorted(rules.writable),
    }
