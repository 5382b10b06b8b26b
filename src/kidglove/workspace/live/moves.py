"""Renames and hard links, which must not carry a file out from under its rule, or past another."""

from __future__ import annotations

import errno
import os
import stat
from functools import partial

from kidglove.core import supervisor as calls
from kidglove.core.supervisor import ANSWER, Call, Verdict
from kidglove.policy.paths import is_within
from kidglove.workspace import git_rules, host_files, secrets, withheld
from kidglove.workspace.file_rules import EXECUTED, HIDDEN, RUNS_IN_GIT, Restriction, write_protected
from kidglove.workspace.live.folders import DONE, GO_ON, WAIT, LiveFolders, Refusal, is_git, is_suspect
from kidglove.workspace.live.git_calls import GitCalls
from kidglove.workspace.live.reads import Reads
from kidglove.workspace.live.roles import Role
from kidglove.workspace.live.writes import Writes
from kidglove.workspace.records import PLACES
from kidglove.workspace.withheld import Held

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


_MOST_WALKED = 1_000_000


class Moves:
    def __init__(self, live: LiveFolders, git: GitCalls, reads: Reads, writes: Writes) -> None:
        self._live, self._git, self._reads, self._writes = live, git, reads, writes

    def move(self, call: Call, role: Role, held: Held | None) -> Verdict:
        old, new, status = call.path, call.other, call.status
        target, is_rename = self._live.roles.of(new), call.kind == calls.RENAME
        is_judged = self._live.roles.is_judged(old) and self._live.roles.is_judged(new)
        if not (is_judged and role.is_writable and target.is_writable):  # They are on two mounts, or a read-only one.
            return Verdict(ANSWER, errno.EXDEV) if held else GO_ON
        if not (held.file if held else status):
            raise Refusal(errno.ENOENT)
        if old == new and is_rename:
            return DONE if held else GO_ON
        replaced = self._live.withholding.get(new)
        is_taken = replaced.file if replaced else (held or role.reason or target.reason) and os.path.lexists(new)
        if is_taken and (not is_rename or call.flags & calls.NO_REPLACE):
            raise Refusal(errno.EEXIST)
        if is_rename:
            self._writes.require_changeable(call, old, role, held)
        elif not held:
            self._require_linkable(call, role)
        self._writes.require_changeable(call, new, target, replaced)
        if call.flags & calls.EXCHANGE:
            return self._exchange(call, role, target)
        if status and stat.S_ISDIR(status.st_mode) and not held:
            return self._move_folder(call, role, target) if is_rename else GO_ON
        if status and stat.S_ISREG(status.st_mode) and not held:
            self._reads.require_no_other_name(call, (HIDDEN,))
            if self._writes.is_hosts_to_finish(call, role) or self._reads.unless_being_saved(call, role) is WAIT:
                return WAIT
        if held or replaced or role.reason or target.reason or self._git.needs_shadow(call, new, target):
            return self._move_withheld(call, role, target, held)
        assert status
        if stat.S_ISLNK(status.st_mode):
            self._require_place_for_link(new)
        if not stat.S_ISREG(status.st_mode):
            return GO_ON
        if target.git_folder and new.endswith("/index") and not self._git.before_new_index(call):
            return WAIT
        return self._writes.noting(new, target, status.st_ino)

    def _require_place_for_link(self, path: str) -> None:
        self._writes.require_no_anchor(path)
        self._writes.require_place_for_link(path)

    def _require_linkable(self, call: Call, role: Role) -> None:
        """Through a second name, a file could be read or changed without a word. Programs then make a copy."""
        if mask := self._live.finding(call, role).mask:
            raise Refusal(errno.EPERM, call.path, write_protected(mask.reason, call.path))
        self._reads.require_no_other_name(call, (HIDDEN, EXECUTED))
        is_history = (
            role.git_folder and not self._live.rules.git_commit and self._git.is_hosts_repository(role.git_folder)
        )
        if role.reason or role.locked or is_history or self._live.finding(call, role).copy is not None:
            raise Refusal(errno.EXDEV)

    def _exchange(self, call: Call, role: Role, target: Role) -> Verdict:
        """Programs do without where a filesystem cannot."""
        is_plain = all(os.path.isfile(path) and not os.path.islink(path) for path in (call.path, call.other))
        is_notable = any(self._live.roles.may_matter(*os.path.split(path)) for path in (call.path, call.other))
        if is_notable or any(each.reason or each.git_folder for each in (role, target)):
            raise Refusal(errno.EINVAL)
        for old, new in ((call.path, call.other), (call.other, call.path)) * (not is_plain):
            self._require_place_for_link(new)
            if os.path.isdir(old) and not os.path.islink(old) and next(self._notable_beneath(old, new), None):
                raise Refusal(errno.EINVAL)
        return GO_ON

    def _move_withheld(self, call: Call, role: Role, target: Role, held: Held | None) -> Verdict:
        old, new = call.path, call.other
        if os.path.isdir(new) and not os.path.islink(new):
            raise Refusal(errno.EISDIR)
        if held:
            content, mode = self._live.store.content_of(held), os.lstat(self._live.withholding.file_of(held)).st_mode
        else:
            assert call.status
            content, mode = self._writes.visible_content(call, role), call.status.st_mode
        assert content
        if target.reason or self._live.withholding.get(new) or self._git.needs_shadow(call, new, target):
            self._writes.hold(call, new, target, content, mode)
        elif content.is_link:
            self._require_place_for_link(new)
            self._live.recorder.before_replacing(new)
            withheld.publish(new, content)
        else:
            self._live.recorder.before_replacing(new)
            host_files.replace(new, content.data, is_program=bool(mode & stat.S_IXUSR))
            self._live.masks.note_written(new)
        self._live.withholding.settle()  # while git's lock on a config is still there
        if call.kind == calls.RENAME and (held or role.reason):
            self._writes.hold(call, old, role, None, 0)
        elif call.kind == calls.RENAME:
            self._live.recorder.before_replacing(old)
            host_files.remove(old)
        return DONE

    def _move_folder(self, call: Call, role: Role, target: Role) -> Verdict:
        old, new = call.path, call.other
        self._writes.require_no_anchor(old)
        self._writes.require_no_anchor(new)
        if any(held.file for _, held in self._live.withholding.in_folder(new)):
            raise Refusal(errno.ENOTEMPTY)

        def exists(path: str) -> bool:
            return os.path.lexists(old + path[len(new) :] if is_within(path, new) else path)

        by_git = self._live.rules.git_commit and is_git(call)  # as `git mv`
        places = (place for each in self._live.records[PLACES].values() for place in each)
        minds_links = bool(git_rules.enclosing_git_folder(new)) or any(is_within(place, new) for place in places)
        own, made, must_be_copied = [], [], False
        for path in (old, *self._notable_beneath(old, new, links=minds_links)):
            there = new + path[len(old) :]
            before, after = self._live.roles.of(path), self._live.roles.of(there, exists)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            if hidden := before.hidden or after.hidden:
                raise Refusal(errno.EBUSY, old, hidden)
            if is_folder:
                made += self._git.require_movable_repository(call, path, there, exists)
                must_be_copied |= bool(after.reason and not before.reason and not after.part)
                if before.part and not after.part and self._git.is_hosts_repository(before.git_folder or ""):
                    raise Refusal(errno.EBUSY, old, write_protected(RUNS_IN_GIT, path))
                continue
            mask = (
                None
                if before.part == git_rules.CONFIG
                else self._live.masks.at(path, is_skipped=before.is_skipped).mask
            )
            if os.path.islink(path) and not after.reason and minds_links:
                self._writes.require_place_for_link(there)
            is_hosts = before.reason and not before.part and not self._live.withholding.is_brought(path)
            if mask or (is_hosts and not (by_git and after.reason == before.reason)):
                reason = f"it holds {path[len(old) + 1 :]}, which is {'masked' if mask else 'protected'}"
                raise Refusal(errno.EBUSY, old, write_protected(reason, path))
            if after.part in (git_rules.POINTER, git_rules.COMMON):
                content = None if os.path.islink(path) else host_files.read_whole(path)
                if content is None or not git_rules.is_harmless(
                    after.part, there, content, self._live.roles.may_lead_to
                ):
                    raise Refusal(errno.EBUSY, old, write_protected(f"it holds {path}, and {RUNS_IN_GIT}", path))
            else:
                must_be_copied |= (bool(after.reason) and after.part != before.part) or bool(
                    after.reason and not before.reason
                )
            own += [there] * (not after.is_skipped and is_suspect(there))
        for path in self._live.withholding.paths():
            must_be_copied |= is_within(path, old) and not self._live.roles.of(new + path[len(old) :], exists).reason
        if must_be_copied:  # `mv` then does that, and each file is judged.
            raise Refusal(errno.EXDEV)
        return Verdict(then=partial(self._note_moved, old, new, own, made))

    def _notable_beneath(self, old: str, new: str, *, links: bool = False) -> Iterator[str]:
        """All in a folder that is protected, secret or of git's, where it is or where it is going."""
        is_deep = any(
            self._live.roles.of(f"{each}/-").reason or self._live.roles.may_matter(*os.path.split(each))
            for each in (old, new)
        )
        pending, count = [(old, is_deep)], 0
        while pending:
            folder, is_deep = pending.pop()
            there = new + folder[len(old) :]
            try:
                entries = list(os.scandir(folder))
            except PermissionError:
                entries = None
            count += len(entries or ())
            if entries is None or count > _MOST_WALKED:
                why = Restriction("it could not be searched for protected files", "move it outside the sandbox")
                raise Refusal(errno.EBUSY, old, why)
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                matters = self._live.roles.may_matter(folder, entry.name) or self._live.roles.may_matter(
                    there, entry.name
                )
                if (
                    matters
                    or is_deep
                    or (links and entry.is_symlink())
                    or (not is_folder and secrets.is_worth_a_look(entry.name))
                ):
                    yield entry.path
                if entry.name in ("HEAD", "worktrees") and folder != old:
                    yield folder
                if is_folder:
                    is_plain = entry.name in (".git", "objects", "worktrees")
                    pending.append((entry.path, (is_deep or matters) and not is_plain))

    def _note_moved(self, old: str, new: str, own: list[str], repositories: list[str]) -> None:
        self._live.withholding.move(old, new)
        self._live.masks.move(old, new)
        self._git.made_repositories.update(repositories)
        for path in own:
            if self._live.masks.at(path).mask:
                self._live.masks.note_written(path)
                self._live.masks.settle()
