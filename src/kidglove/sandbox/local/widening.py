"""`kidglove allow`: giving more to a sandbox that is running."""

from __future__ import annotations

from kidglove.approval import grants
from kidglove.approval.questions import Access
from kidglove.errors import PolicyError
from kidglove.personal.indexes import with_mirrors
from kidglove.policy.paths import is_within
from kidglove.sandbox.local.guarded_view import GuardedView
from kidglove.sandbox.local.runtime import Runtime


def widen(
    runtime: Runtime,
    *,
    read: list[str],
    write: list[str],
    hosts: list[str],
    git_commit: bool,
    ports: list[tuple[int, int]],
    is_named: bool,
) -> list[str]:
    """Returns what the person should know. Paths are absolute."""
    runtime.require_running()
    context, folder = runtime.context, runtime.origin.folder
    if not context.backend.isolates:
        raise PolicyError("that sandbox confines nothing, so there is nothing to allow")
    lacking = grants.wanted(Access(read, write, hosts, git_commit), context.policy, folder, "/")
    context.backend.check(grants.widened(context.policy, lacking, folder))
    rules = tuple(rule for host in lacking.hosts for rule in grants.host_rules(host))
    rules = with_mirrors(runtime.additions, rules)
    if runtime.egress:
        runtime.egress.check_grant(rules)
    notes = []
    if lacking.read or lacking.write or lacking.git:
        if runtime.origin.review and not all(is_within(path, runtime.workspace) for path in lacking.write):
            raise PolicyError("review mode leaves the host's files untouched")
        if runtime.broker and lacking.write:
            runtime.broker.check_grant(lacking.write)
        notes += _grant_paths(runtime, lacking._replace(hosts=()), is_named=is_named)
    for rule in rules:
        assert runtime.egress
        runtime.egress.grant(rule)
    runtime.audit.log.write("allow", grants=grants.as_flags(lacking))
    for port, host_port in ports:
        known = (at for at, each in runtime.published.items() if each == port and host_port in (0, at))
        notes.append(f"port {port} is published at 127.0.0.1:{next(known, 0) or runtime.publish(port, host_port)}")
    return notes


def _grant_paths(runtime: Runtime, lacking: grants.Saved, *, is_named: bool) -> list[str]:
    context = runtime.context
    policy = grants.widened(context.policy, lacking, runtime.origin.folder)
    with runtime.changing:
        obstacle = context.widen(
            policy, GuardedView(context.backend, policy, runtime.origin, runtime.session), runtime.stop
        )
    if obstacle is None:
        return []
    if not (is_named and "grants" in context.backend.enforces):
        raise PolicyError(f"running processes cannot be given that, since {obstacle}. Start the sandbox again with it")
    runtime.context = runtime.add_context(policy)
    return [f"only commands that start from now on get those paths, since {obstacle}"]
