"""Every call that a client can make, and those on the life of sandboxes and snapshots."""

from __future__ import annotations

import errno
import math
import stat
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from kidglove import PolicyError, SandboxError
from kidglove.sandbox.remote.transport import Ended, Message
from kidglove.sandbox.remote.upload import FOLDER
from kidglove.service import network
from kidglove.service.config import BASE
from kidglove.service.own import terms, work
from kidglove.service.own.call import Call, Reply
from kidglove.service.problems import Problem, explained
from kidglove.service.records import SandboxRecord, SnapshotRecord, new_id
from kidglove.service.runner import NoSuchUser
from kidglove.service.sandboxes import Held
from kidglove.service.web import orders

_LEASE = 120
_KINDS = {400: "value", 403: "policy", 501: "policy", 502: "ended"}
_REFUSALS = {403: "forbidden", 429: "quota"}


async def perform(operation: str, call: Call) -> Reply:
    """A failure is an answer too, from which `Transport.call` raises what a local sandbox would."""
    try:
        if operation not in _OPERATIONS:
            raise SandboxError("the server does not know this call: upgrade it")
        return await _OPERATIONS[operation](call)
    except Exception as error:
        if isinstance(error, Problem) and (kind := _REFUSALS.get(error.status)):
            call.service.telemetry.refused(kind, error.message, call.tenant.name)
        return _failure(error), b""


def _failure(error: Exception) -> Message:
    match error:
        case OSError() if error.errno or isinstance(error, BrokenPipeError):
            return {"error": "os", "errno": error.errno or errno.EPIPE, "path": error.filename and str(error.filename)}
        case Ended():
            return {"error": "ended", "message": str(error)}
        case PolicyError():
            return {"error": "policy", "message": str(error)}
        case NoSuchUser():
            return {"error": "sandbox", "message": str(error)}
        case ValueError():
            return {"error": "value", "message": str(error)}
    problem = explained(error)
    return {"error": _KINDS.get(problem.status, "sandbox"), "message": problem.message}


async def _create(call: Call) -> Reply:
    service, asked = call.service, call.asked
    snapshot = _snapshot_named(call)
    template = snapshot.template if snapshot else (asked.text("template") or BASE).strip().lower()
    facts = service.template(call.tenant, template)
    settings = terms.settings(asked.table("terms"), facts) if asked.has("terms") else {}
    record = SandboxRecord(new_id(), call.tenant.name, template, snapshot.id if snapshot else template, **settings)
    network.check(record, facts.allowed)
    held = await service.create(record, _lease(call), snapshot.stored if snapshot else None)
    return {
        "sandbox": record.id,
        "lease": _lease(call),
        "workspace": await _workspace(call, held, snapshot),
        "output": facts.output,
        "has_snapshots": facts.has_snapshots,
    }, b""


async def _workspace(call: Call, held: Held, snapshot: SnapshotRecord | None) -> str:
    """The home, unless the snapshot holds a workspace that was sent."""
    home = await call.service.runner.home(held.record.id)
    if snapshot:
        with suppress(OSError):
            found = await call.service.runner.act(held.record.id, "stat", FOLDER, None)
            if any(stat.S_ISDIR(entry.mode) for entry in found):
                return f"{home}/{FOLDER}"
    return home


async def _renew_sandbox(call: Call) -> Reply:
    record = call.held().record
    record.ends = max(record.ends, time.time() + _lease(call))
    return {}, b""


async def _end_sandbox(call: Call) -> Reply:
    return {"denials": [each._asdict() for each in await call.service.kill(call.held(), "asked")]}, b""


async def _reset(call: Call) -> Reply:
    held, snapshot = (await call.run()).held, _snapshot_named(call)
    if snapshot and snapshot.template != held.record.template:
        raise PolicyError("the snapshot was taken on another template: start it with Sandbox(snapshot=...)")
    await call.service.reset(held, snapshot.stored if snapshot else None)
    return {"workspace": await _workspace(call, held, snapshot)}, b""


async def _snapshot(call: Call) -> Reply:
    service, held, name = call.service, (await call.run()).held, None
    facts, memory = service.templates[held.record.template], bool(call.asked.truth("memory"))
    if memory and not facts.keeps_memory:
        raise PolicyError(f"the {facts.backend} back end keeps only files: gvisor and microvm keep memory")
    if (written := call.asked.text("name")) is not None:
        name = orders.snapshot_id(written, call.tenant)
        if name is None or name.partition(":")[0] in service.templates:
            raise SandboxError("on a server a snapshot's name is of letters, digits and ._-, and no template's")
        if (call.tenant.name, name) in service.snapshots:
            raise SandboxError(f"there is a snapshot {written} already: remove it, or choose another name")
    record = await service.snapshot(held, name, memory=memory, lease=None if name else _lease(call))
    return {"snapshot": record.id, "created": record.started, "lease": _lease(call)}, b""


async def _renew_snapshot(call: Call) -> Reply:
    if (record := _snapshot_named(call)) and record.ends:
        record.ends = time.time() + _lease(call)
    return {}, b""


async def _end_snapshot(call: Call) -> Reply:
    if record := _snapshot_named(call):
        await call.service.delete_snapshot(call.tenant, record.id)
    return {}, b""


def _snapshot_named(call: Call) -> SnapshotRecord | None:
    if (written := call.asked.text("snapshot")) is None:
        return None
    record = call.service.snapshots.get((call.tenant.name, orders.snapshot_id(written, call.tenant) or ""))
    if record is None:
        raise Ended("the server has no such snapshot: one without a name lasts only while a process holds it")
    return record


def _lease(call: Call) -> int:
    return min(_LEASE, math.floor(call.tenant.timeout))


_OPERATIONS: dict[str, Callable[[Call], Awaitable[Reply]]] = {
    "create": _create,
    "renew_sandbox": _renew_sandbox,
    "end_sandbox": _end_sandbox,
    "reset": _reset,
    "snapshot": _snapshot,
    "renew_snapshot": _renew_snapshot,
    "end_snapshot": _end_snapshot,
    "start": work.start,
    "output": work.output,
    "input": work.send_input,
    "end_input": work.end_input,
    "resize": work.resize,
    "signal": work.send_signal,
    "kill": work.send_signal,
    "abandon": work.abandon,
    "read": work.read,
    "write": work.write,
}
