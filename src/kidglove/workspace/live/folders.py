"""What the parts of a judge share: all that is known of one sandbox's live folders."""

from __future__ import annotations

import os
import stat
from functools import cached_property

from kidglove.core import supervisor as calls
from kidglove.core.supervisor import ANSWER, LATER, Call, Verdict
from kidglove.workspace import secrets
from kidglove.workspace.file_rules import Restriction
from kidglove.workspace.live.masks import Finding, LiveMasks
from kidglove.workspace.live.recorder import Recorder
from kidglove.workspace.live.references import References
from kidglove.workspace.live.roles import Role, Roles
from kidglove.workspace.live.withholding import Withholding
from kidglove.workspace.withheld import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.workspace.filesystem_view import FilesystemView
    from kidglove.workspace.live.history import History


GO_ON, DONE, WAIT = Verdict(), Verdict(ANSWER), Verdict(LATER)
READING = (calls.READ, calls.LOOK, calls.RUN, calls.LIST, calls.CONNECT)
REMOVING = (calls.REMOVE, calls.REMOVE_FOLDER, calls.RENAME)


class Refusal(Exception):
    """The call fails with that errno. With `why`, it is the policy's doing, and is reported."""

    def __init__(self, error: int, path: str = "", why: Restriction | None = None) -> None:
        self.error, self.path, self.why = error, path, why


class LiveFolders:
    def __init__(self, view: FilesystemView, prefix: str, warn: Callable[[str], None]) -> None:
        self.view, self.rules = view, view.rules
        self.recorder = Recorder(view.steps_are_under, *view.undo, prefix, warn)
        self.store = Store()
        self.records = self.store.records
        self.references = References(view)
        self.roles = Roles(view, self.references)
        self.masks = LiveMasks(view, self.references, self.records)
        self.withholding = Withholding(
            self.store, self.roles, lambda: self.history, view.workspace, self.recorder.before_replacing
        )
        self.owner = -1  # the host's id of the sandbox's user, where that is not ours
        self.sees_callers = not prefix  # False: all calls are a runtime's, on behalf of commands that it does not name.

    @cached_property
    def history(self) -> History:
        from kidglove.workspace.live.history import History

        return History(self.records, self._is_protected)

    def _is_protected(self, worktree: str, name: str) -> bool:
        """Another worktree of the repository may lie anywhere, so its name alone counts too."""
        return any(self.roles.of(f"{top}/{name}").reason for top in (worktree, *self.view.live))

    def finding(self, call: Call, role: Role) -> Finding:
        if call.status is None or not stat.S_ISREG(call.status.st_mode):
            return Finding()
        return self.masks.find(call.path, call.held, call.status, is_skipped=role.is_skipped, is_own=call.is_remembered)

    def may_read(self, status: os.stat_result) -> bool:
        """Root can read what its sandbox cannot, and must not do that on the sandbox's behalf."""
        return os.geteuid() != 0 or status.st_uid == max(self.owner, 0) or bool(status.st_mode & stat.S_IROTH)

    def close(self) -> None:
        try:
            if "history" in vars(self):
                self.history.close()
            self.withholding.close()
            self.recorder.close()
        finally:
            self.masks.close()
            self.references.close()


def is_git(call: Call) -> bool:
    """A command can feign this. It guards against accidents, and nothing that could run on the host rests on it."""
    name = os.path.basename(call.words[0])
    return name == "git" or name.startswith("git-")


def is_a_lookup(call: Call) -> bool:
    """gVisor's file server opens a file in order to learn of it."""
    return call.kind == calls.READ and bool(call.flags & os.O_NONBLOCK and call.flags & os.O_NOFOLLOW)


def is_suspect(path: str) -> bool:
    return secrets.is_suspect(*path.split("/")[-2:])
