"""Reading a client's policy. Only what takes away is read, so nothing in it can widen a template's. Pure."""

from __future__ import annotations

from typing import Any

from kidglove import Policy, PolicyError
from kidglove.sandbox.remote.terms import SERVERS_LIMITS
from kidglove.service.problems import Problem
from kidglove.service.runner import TemplateFacts
from kidglove.service.web.fields import Fields


def settings(terms: Fields, facts: TemplateFacts) -> dict[str, Any]:
    """The fields of a new sandbox's record."""
    if terms.text("backend") not in (None, facts.backend):
        raise PolicyError(f"the template runs on the {facts.backend} back end: choose another template")
    if terms.text("isolation") == "own-kernel" and facts.shares_kernel:
        raise PolicyError("the template's sandboxes share the server's kernel: choose another template")
    asked = Policy(limits={name: terms.table("limits").values.get(name) for name in SERVERS_LIMITS}).limits
    limits = {name: value for name in SERVERS_LIMITS if (value := getattr(asked, name))}
    for name, value in limits.items():
        if value > (most := getattr(facts, name)):
            raise Problem(403, f"the template's limits.{name} is {most}, and a policy cannot widen it")
    tables = {
        "limits": limits,
        "network": {"deny": hosts} if (hosts := terms.texts("deny_hosts")) else {},
        "commands": {"deny": rules} if (rules := terms.texts("deny_commands")) else {},
    }
    policy = {name: table for name, table in tables.items() if table}
    Policy(**policy)  # which checks it
    allowed = terms.texts("allow_hosts") or []
    return {"policy": policy, "allow_out": allowed, "deny_out": ["0.0.0.0/0"]}
