"""Reading what a client asks of a sandbox, and holding it to its tenant's and its template's limits. Pure."""

import math
import re
from typing import Any

from kidglove.service.config import Tenant
from kidglove.service.problems import Problem, unsupported
from kidglove.service.records import SnapshotRecord
from kidglove.service.runner import TemplateFacts
from kidglove.service.service import DEFAULT_TIMEOUT, Service
from kidglove.service.web.fields import Fields

_LEAST_MEMORY = 64  # MiB
_LARGEST = 2**31
_CENTURY = 100 * 366 * 86400
_LARGEST_TABLES = {"metadata": 64 << 10, "envVars": 256 << 10}  # The server holds these while it keeps the sandbox.
_HOST_MASK = re.compile(r"(?:[A-Za-z0-9._:\[\]-]|\$\{PORT\}){1,260}")
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,127}")
_TAG = re.compile(r"[a-z0-9._-]{1,63}")


def timeout(asked: Fields, tenant: Tenant) -> float:
    seconds = asked.whole("timeout", 0, _LARGEST)
    if seconds is not None and seconds > tenant.timeout:
        raise Problem(400, f"the timeout can be at most {tenant.timeout:.0f} seconds")
    return min(DEFAULT_TIMEOUT, tenant.timeout) if seconds is None else seconds


def sizes(asked: Fields, facts: TemplateFacts) -> dict[str, Any]:
    memory, cpus = asked.whole("memoryMB", _LEAST_MEMORY, _LARGEST), asked.whole("cpuCount", 1, _LARGEST)
    for name, value, most in (("memoryMB", memory, facts.memory >> 20), ("cpuCount", cpus, math.ceil(facts.cpus))):
        if value and value > most:
            raise Problem(403, f"the template allows a {name} of {most}, and a request cannot widen it")
    return ({"memory": memory << 20} if memory else {}) | ({"cpus": cpus} if cpus else {})


def retention(asked: Fields) -> int | None:
    return asked.whole("pausedRetentionSeconds", 1, _CENTURY)


def egress(rules: Fields) -> dict[str, Any]:
    _refuse(rules, "rules", "egressProxy", "dnsServers")
    return {"allow_out": rules.texts("allowOut"), "deny_out": rules.texts("denyOut")}


def settings(asked: Fields, facts: TemplateFacts, *, public_by_default: bool) -> dict[str, Any]:
    """The fields of a new sandbox's record."""
    network = asked.table("network")
    _refuse(asked, "mcp", "iam", "volumeMounts")
    _refuse(network, "httpsPorts")
    if network.truth("exposeLocalhostPorts") is False:
        raise unsupported("exposeLocalhostPorts = false")
    if asked.truth("autoPause") and not facts.has_snapshots:
        raise unsupported(f"pausing on the {facts.backend} back end")
    mask, is_public = network.text("maskRequestHost"), network.truth("allowPublicTraffic")
    if mask and not _HOST_MASK.fullmatch(mask):
        raise Problem(400, "maskRequestHost must be a host, as in localhost:${PORT}")
    metadata, env = asked.names("metadata"), asked.variables("envVars")
    for name, table in (("metadata", metadata), ("envVars", env)):
        if len("".join((*table, *table.values())).encode()) > _LARGEST_TABLES[name]:
            raise Problem(400, f"{name} can hold at most {_LARGEST_TABLES[name] >> 10} KiB")
    return {
        "metadata": metadata,
        "env": env,
        "has_internet": asked.truth("allow_internet_access"),
        "is_public": public_by_default if is_public is None else is_public,
        "host_mask": mask or None,
        "pauses_on_timeout": bool(asked.truth("autoPause")),
        "timeout_keeps_memory": asked.truth("autoPauseMemory") is not False,
        "resumes_on_use": bool(asked.table("autoResume").truth("enabled")),
        "retention": retention(asked),
        **sizes(asked, facts),
        **egress(network),
    }


def snapshot_id(written: str, tenant: Tenant) -> str | None:
    """NAME:TAG from [TENANT/]NAME[:TAG], or None if it has another form."""
    name, _, tag = written.strip().lower().removeprefix(f"{tenant.name}/").partition(":")
    return f"{name}:{tag or 'default'}" if _NAME.fullmatch(name) and _TAG.fullmatch(tag or "default") else None


def source(service: Service, tenant: Tenant, alias: str) -> tuple[str, SnapshotRecord | None]:
    """The operator's template that a name leads to, and the tenant's own snapshot or built template on the way."""
    template = alias.strip().lower().removesuffix(":default")
    own = service.snapshots.get((tenant.name, snapshot_id(alias, tenant) or ""))
    return (own.template, own) if own and template not in service.templates else (template, None)


def _refuse(asked: Fields, *names: str) -> None:
    for name in names:
        if asked.values.get(name):
            raise unsupported(f"the option {name}")
