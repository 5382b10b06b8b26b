"""Whether a sandbox would let a command use a path, for an agent whose file tools run on the host.

The answers come from the live sandbox's own scan, which is what placed its masks and locks.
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
from kidglove.workspace.file_rules import EXECUTED, GIT, GIT_HEAD, Restriction
from kidglove.workspace.locks import RUNS_IN_GIT, RUNS_ON_HOST
from kidglove.workspace.repos import is_git_folder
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
    # The guard's thread rebuilds the scan in place.
    with context._guard._lock if context._guard else nullcontext():
        context.before_command()
        context.after_unreported_work()
        if context.ended:
            raise SandboxError(context.ended)
        why = _unseen(scan, real, links, use)
        if use == WRITE:
            why = why or _unwritable(scan, real, is_read_only=context.policy.sandbox == READ_ONLY)
        elif use != READ:
            why = why or _masked_beneath(scan, real, use)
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
    if lock := scan.locks.lock_above(real):
        return scan.locks.locked[lock]
    # What a command creates here is set aside or vetted afterwards. What the host creates is not.
    roots = {share.source for share in scan.shares} | scan.rules.writable
    step = real
    while step not in roots and step != "/":
        folder, name = os.path.split(step)
        kind = scan.rules.kind_by_name(folder, name)
        if kind == EXECUTED or step in scan.locks.reserved:
            return Restriction(RUNS_ON_HOST, f"create it on the host, and --write {shell_word(step)}")
        if kind in (GIT, GIT_HEAD) or is_git_folder(folder):
            return Restriction(RUNS_IN_GIT, "use git itself")
        step = folder
    return None


def _masked_beneath(scan: Scan, real: str, use: str) -> Restriction | None:
    for masked, why in sorted(scan.masked.items()):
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
