"""Whether a sandbox would let a command use a path, for an agent whose file tools run on the host.

The answers come from the sandbox's own judge, and from the scan that placed its protective mounts.
"""

import os
from contextlib import nullcontext

from kidglove.errors import SandboxError
from kidglove.host import system
from kidglove.host.shares import share_holding
from kidglove.host.untrusted_paths import follow
from kidglove.policy.layering import READ_ONLY
from kidglove.policy.paths import is_within, nearest_existing
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.sandbox.results import Denial
from kidglove.text import shell_word
from kidglove.workspace import git_rules
from kidglove.workspace.file_rules import RUNS_IN_GIT, Restriction
from kidglove.workspace.live.judge import Judge
from kidglove.workspace.scan import Scan

READ, WRITE = "read", "write"
LIST, SEARCH = "list", "search"  # the names, or the contents, of everything beneath it


def refusal(handle: LocalHandle, path: str, use: str) -> Denial | None:
    """`path` is absolute, and the host's."""
    context = handle.runtime.context
    scan = context.view.scan
    if scan is None:  # danger-full-access
        return None
    real, links = follow(path)
    guard, supervision = context.view.guard, context.supervision
    context.before_command()
    if context.ended:
        raise SandboxError(context.ended)
    with guard.lock if guard else nullcontext():
        why = _unseen(scan, real, links, use)
        if use == WRITE:
            why = why or _unwritable(scan, real, is_read_only=context.policy.sandbox == READ_ONLY)
        elif use != READ:
            why = why or _masked_beneath(scan.masked, real, use)
    if supervision and not why:
        with supervision.lock:
            why = _judged(supervision.judge(), real, use)
    if not why and share_holding(real, scan.shares) is None:
        why = _closed_in_system(handle, real, use)
    return Denial(WRITE if use == WRITE else READ, real, why.reason, why.fix) if why else None


def _unseen(scan: Scan, real: str, links: list[str], use: str) -> Restriction | None:
    # A link such as /proc/self/cwd leads elsewhere for the agent than for us.
    if any(system.is_special(link) for link in links):
        return Restriction("it leads through /proc or /dev", "name the file itself")
    for step in (*links, real):
        if pattern := scan.rules.hides(step):
            return Restriction(f"the policy hides {pattern}", "remove it from `hide`")
    flag = "--write" if use == WRITE else "--read"
    if not scan.views(real):
        return Restriction("it is outside the sandbox", f"{flag} {shell_word(nearest_existing(real))}")
    for masked, why in scan.masked.items():
        if is_within(real, masked):
            return why._replace(fix=why.fix.replace("--read", flag, 1))
    return None


def _unwritable(scan: Scan, real: str, *, is_read_only: bool) -> Restriction | None:
    if not scan.is_writable(real):
        if is_read_only:
            return Restriction("the sandbox is read-only", "--sandbox workspace-write")
        return Restriction("it is outside the workspace", f"--write {shell_word(nearest_existing(real))}")
    lock = scan.locks.lock_above(real)
    return scan.locks.locked[lock] if lock else None


def _judged(judge: Judge, real: str, use: str) -> Restriction | None:
    """A file tool's write is the host's, so none of it would be withheld."""
    if why := judge.restriction(real, is_written=use == WRITE):
        return why
    if use == WRITE:
        folder, name = os.path.split(real)
        is_gits = judge.live.roles.of(real).git_folder or name in git_rules.SIGNS or git_rules.is_git_folder(folder)
        return Restriction(RUNS_IN_GIT, "use git itself") if is_gits else None
    if use == READ:
        return None
    references = judge.live.references
    beneath = (path for path in (*references.closed, *references.hidden, *references.suspects, *references.aliases))
    found = {path: judge.restriction(path, is_written=False) for path in beneath if is_within(path, real)}
    return _masked_beneath({path: why for path, why in found.items() if why}, real, use)


def _masked_beneath(masks: dict[str, Restriction], real: str, use: str) -> Restriction | None:
    for masked, why in sorted(masks.items()):
        if is_within(masked, real) and (use == SEARCH or os.path.isdir(masked)):
            fix = "name a narrower path, or search with a shell command, which runs in the sandbox"
            return Restriction(f"it holds {masked}, and {why.reason}", fix)
    return None


def _closed_in_system(handle: LocalHandle, real: str, use: str) -> Restriction | None:
    """Root's commands run as another user, to whom some of these files are closed."""
    if use != READ and os.path.isdir(real):
        return Restriction("it is a system folder", "search it with a shell command, which runs in the sandbox")
    try:
        handle.read_file(real)
    except OSError as error:
        if os.path.lexists(real):
            return Restriction(f"a command could not read it ({error.strerror})", "copy it into the workspace")
    return None
