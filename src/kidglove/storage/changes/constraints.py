"""The rules under which a change was made, as stored with it."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from kidglove.policy.model import Policy
from kidglove.workspace.file_rules import PROTECTED
from kidglove.workspace.filesystem_view import view_of


def initial(workspace: str) -> dict[str, Any]:
    return {
        "workspace": workspace,
        "since_ns": time.time_ns(),
        "protected_names": sorted(PROTECTED),
        **{key: [] for key in ("protect", "hide", "covered", "granted")},
    }


def extended(constraints: dict[str, Any], policy: Policy, masked_or_locked: Collection[str]) -> dict[str, Any]:
    """What any run hid, masked or locked stays so. Only the latest run's grants lift anything."""
    rules = view_of(constraints["workspace"], policy, can_protect=True).rules
    patterns = {
        key: sorted({*map(tuple, constraints[key]), *((pattern.anchor, pattern.glob) for pattern in stated)})
        for key, stated in (("protect", rules.protect), ("hide", rules.hide))
    }
    return {
        **constraints,
        **patterns,
        "protected_names": sorted(rules.protected_names),
        "covered": sorted({*constraints["covered"], *masked_or_locked, *rules.read_only}),
        "granted": sorted(rules.writable),
        "commits": constraints.get("commits", False) or rules.git_commit,
    }
