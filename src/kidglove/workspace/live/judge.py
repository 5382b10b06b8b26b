"""The verdict on each call that the supervisor asks about. One thread uses a judge at a time."""

from __future__ import annotations

import errno
import os
import stat
import time

from kidglove.core import supervisor as calls
from kidglove.core.supervisor import ANSWER, FOLLOW, Call, Verdict
from kidglove.host.shares import share_holding
from kidglove.record import Record
from kidglove.text import shell_word
from kidglove.workspace import repos
from kidglove.workspace.file_rules import APPLY, HISTORY, SUSPECT, Restriction, write_protected
from kidglove.workspace.live.folders import (
    GO_ON,
    READING,
    REMOVING,
    LiveFolders,
    Refusal,
    is_a_lookup,
    is_git,
    is_suspect,
)
from kidglove.workspace.live.git_calls import GitCalls
from kidglove.workspace.live.moves import Moves
from kidglove.workspace.live.reads import SAVING, Reads
from kidglove.workspace.live.writes import Writes
from kidglove.workspace.records import MARKS
from kidglove.workspace.withheld import Held

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from kidglove.workspace.filesystem_view import FilesystemView


class Notice(Record):
    """Something that was refused or withheld."""

    kind: str  # "read" or "write"
    path: str
    why: Restriction


class Judge:
    """`report` is told of each refusal at once, and of what is withheld when that has lasted a moment.

    With a `prefix`, the calls are a runtime's, whose paths start with that. `warn` is told of what undo cannot keep.
    """

    def __init__(
        self, view: FilesystemView, report: Callable[[Notice], None], prefix: str, warn: Callable[[str], None]
    ) -> None:
        self._report = report
        self._live = live = LiveFolders(view, prefix, warn)
        self._git = GitCalls(live)
        self._reads = Reads(live, self._git)
        self._writes = Writes(live, self._git, self._reads)
        self._moves = Moves(live, self._git, self._reads, self._writes)
        self.origin_of, self.is_own_channel = self._reads.origin_of, self._reads.is_own_channel
        self.note_failure = self._git.note_failure

    @property
    def live(self) -> LiveFolders:
        return self._live

    def close(self) -> None:
        try:
            self.settle(is_over=True)
        finally:
            self._reads.close()
            self._live.close()

    def refresh(self) -> None:
        self._live.recorder.settle()
        self._live.records.catch_up()
        self._live.references.refresh()
        self._live.withholding.restore_folders()
        self._release_marks()

    @property
    def is_busy(self) -> bool:
        """Whether `settle` has work left."""
        live = self._live
        return bool(
            live.masks.written or live.withholding.unsettled or live.withholding.changed_at or live.recorder.is_busy
        )

    def settle(self, *, is_quiet: bool = False, is_over: bool = False) -> None:
        """`is_quiet`: no call has come for a moment. `is_over`: a command has ended."""
        self._live.masks.settle(even_if_open=is_over)
        self._live.withholding.settle(even_if_open=is_over, removals=is_quiet or is_over)
        self._live.recorder.after_command() if is_over else self._live.recorder.settle()
        if is_quiet or is_over:
            self._release_marks()
            self._report_withheld(older_than=0 if is_over else 1)

    def _report_withheld(self, older_than: float) -> None:
        groups: dict[str, list[tuple[str, Held]]] = {}
        for path, held in self._live.withholding.take_news(older_than):
            groups.setdefault(self._live.roles.of(path).top or path, []).append((path, held))
        for top, group in groups.items():
            path, held = group[0] if len(group) == 1 else (top, group[0][1])
            what = " It would be removed." * (held.file is None and len(group) == 1)
            what = f" It sets {', '.join(sorted(held.settings)[:3])}." if held.settings else what
            named = path.removeprefix(f"{self._live.view.workspace}/")
            why = Restriction(f"{held.reason}.{what}".removesuffix("."), f"{APPLY} {shell_word(named)}")
            self._report(Notice("write", path, why))

    def _release_marks(self) -> None:
        if self._live.records[MARKS]:
            from kidglove.workspace import marks

            marks.release(self._live.records, self._live.withholding.is_withheld, self._live.roles.is_judged)

    def decide(self, call: Call) -> Verdict:
        """Its paths must be the host's."""
        try:
            if self._live.masks.written or self._live.withholding.unsettled:
                self.settle()
            # A link that makes a new file a secret may be as new as that.
            if call.age is not None and 0 <= call.age - SAVING < time.monotonic() - self._live.references.refreshed:
                self._live.references.refresh()
            return self._recorded(call, self._decide(call))
        except Refusal as refusal:
            if refusal.why:
                self._git.note_failure(call)
                if not self._is_a_mere_try(call):
                    self._report(Notice("read" if call.kind in READING else "write", refusal.path, refusal.why))
            return Verdict(ANSWER, refusal.error)
        except OSError as error:
            return Verdict(ANSWER, error.errno or errno.EIO)

    def _recorded(self, call: Call, verdict: Verdict) -> Verdict:
        is_passing = call.follows and call.status is not None and stat.S_ISLNK(call.status.st_mode)
        if verdict.code != calls.GO or call.kind in READING or is_passing:
            return verdict
        share = share_holding(call.path, self._live.view.shares)
        otherwise = self._live.recorder.before_call(call) if share and share.writable else None
        return Verdict(then=verdict.then, otherwise=otherwise) if otherwise else verdict

    def _is_a_mere_try(self, call: Call) -> bool:
        if not self._live.sees_callers:  # A file server opens a file to learn of it.
            return call.kind == calls.LOOK or call.path.endswith("/index.lock") or is_a_lookup(call)
        is_reader = is_git(call) and not repos.GIT_READERS.isdisjoint(call.words)
        return (
            call.kind == calls.LOOK or (is_reader and call.kind != calls.READ) or (is_reader and "status" in call.words)
        )

    def _decide(self, call: Call) -> Verdict:
        path, kind = call.path, call.kind
        role = self._live.roles.of(path)
        if role.hidden and not (kind == calls.LOOK and self._is_top_of_hidden(path)):
            raise Refusal(errno.EACCES, path, role.hidden)
        if kind == calls.LIST:
            return self._reads.list_folder(path)
        held = self._live.withholding.get(path)
        if held and held.file and call.follows and os.path.islink(stored := self._live.withholding.file_of(held)):
            return Verdict(FOLLOW, texts=[os.readlink(stored)])
        if call.status and stat.S_ISLNK(call.status.st_mode) and call.follows and not held:
            if not role.is_skipped and is_suspect(path):
                self._live.references.note_secret(path, SUSPECT)
            return GO_ON
        if held and (starting := self._reads.start_withheld(call, held)):
            return starting
        if kind == calls.WRITE and _only_reads(call) and (held.file if held else call.status):
            kind = call.kind = calls.READ
        if kind in READING:
            return self._reads.serve_held(call, path, held) if held else self._reads.read(call, role)
        if not role.is_writable and kind != calls.LINK:
            self._reads.require_own_channel(call)
            return GO_ON  # The mount refuses the rest.
        if kind in REMOVING and not (call.status or held):
            raise Refusal(errno.ENOENT)
        if kind in (calls.RENAME, calls.LINK):
            return self._moves.move(call, role, held)
        self._writes.require_changeable(call, path, role, held)
        if kind == calls.REMOVE_FOLDER:
            return self._writes.remove_folder(call, role)
        if kind == calls.MAKE_FOLDER:
            return self._writes.make_folder(call, role, held)
        is_folder = call.status is not None and stat.S_ISDIR(call.status.st_mode)
        if (role.reason or held or self._git.needs_shadow(call, path, role)) and not is_folder:
            return self._writes.change_withheld(call, role, held)
        return self._writes.change(call, role)

    def _is_top_of_hidden(self, path: str) -> bool:
        return not self._live.roles.of(os.path.dirname(path)).hidden

    def restriction(self, path: str, *, is_written: bool) -> Restriction | None:
        """Why a command could not read or write this as the host has it."""
        role = self._live.roles.of(path)
        if role.hidden:
            return role.hidden
        if not self._reads.is_in_reach(path):
            return Restriction("it is outside the sandbox", f"--read {shell_word(path)}")
        if mask := self._live.masks.at(path, is_skipped=role.is_skipped).mask:
            return write_protected(mask.reason, path) if is_written else mask
        if not (is_written and role.is_writable):
            return None
        if role.git_folder and not self._live.rules.git_commit and self._git.is_hosts_repository(role.git_folder):
            return HISTORY
        return role.locked or (write_protected(role.reason, path) if role.reason else None)


def _only_reads(call: Call) -> bool:
    """If the file is there. `flock` opens one so."""
    return not call.flags & (os.O_ACCMODE | os.O_TRUNC | os.O_EXCL)
