"""Calls that change, make or remove one entry."""

from __future__ import annotations

import errno
import os
import stat
import time
from functools import partial

from kidglove.core import supervisor as calls
from kidglove.core.supervisor import Call, Verdict
from kidglove.host.untrusted_paths import follow
from kidglove.policy.paths import is_within
from kidglove.workspace import git_rules, host_files, secrets, withheld
from kidglove.workspace.file_rules import (
    EXECUTED,
    HIDDEN,
    RUNS_ON_HOST,
    SUSPECT,
    Restriction,
    write_protected,
)
from kidglove.workspace.live.folders import DONE, GO_ON, REMOVING, WAIT, LiveFolders, Refusal, is_suspect
from kidglove.workspace.live.git_calls import GitCalls
from kidglove.workspace.live.reads import SAVING, WRITING, Reads, channel_stamp, has_writer
from kidglove.workspace.live.roles import Role
from kidglove.workspace.records import OWN, PLACES
from kidglove.workspace.withheld import Content, Held

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_NONBLOCK | os.O_SYNC


class Writes:
    def __init__(self, live: LiveFolders, git: GitCalls, reads: Reads) -> None:
        self._live, self._git, self._reads = live, git, reads

    def require_changeable(self, call: Call, path: str, role: Role, held: Held | None) -> None:
        """For the entry that the call removes, or changes in place, or puts something at."""
        is_source = path == call.path
        is_removed = call.kind in REMOVING and is_source
        if role.hidden or role.locked:
            raise Refusal(errno.EACCES if role.hidden else errno.EROFS, path, role.hidden or role.locked)
        # Git writes a file under another name first, and keeps a branch's log when that is renamed.
        is_put_in_place = call.kind == calls.RENAME and (call.is_remembered or "/logs/refs/" in path)
        stays = is_put_in_place and role.git_folder is not None and is_within(call.other, role.git_folder)
        self._git.require_git_allows(call, path, role, is_removed=is_removed and not stays)
        if is_source and call.kind in (calls.WRITE, calls.CHANGE):
            self._reads.require_own_channel(call)
            self._reads.require_no_other_name(call, (HIDDEN, EXECUTED))
        if not held and role.part != git_rules.CONFIG:
            led_to = self._live.references.links.get(path) if os.path.islink(path) else None
            finding = (
                self._live.finding(call, role) if is_source else self._live.masks.at(path, is_skipped=role.is_skipped)
            )
            mask = finding.mask or (led_to and self._live.masks.at(led_to).mask)
            is_carried_off = is_source and call.kind == calls.RENAME
            if mask and (is_carried_off or not self._git.needs_shadow(call, path, role)):
                raise Refusal(errno.EROFS, path, write_protected(mask.reason, led_to or path))
        if not is_removed and not os.path.lexists(path):
            self._git.require_harmless_git_folder(path)

    def change(self, call: Call, role: Role) -> Verdict:
        path, status = call.path, call.status
        if call.kind == calls.MAKE_LINK:
            self.require_no_anchor(path)
            if not (call.other == "testing" and git_rules.is_link_probe(os.path.basename(path))):
                self.require_place_for_link(path)
            real = follow(os.path.join(os.path.dirname(path), call.other))[0]
            is_open = (
                self._live.roles.is_judged(real)
                and not self._live.roles.of(real).hidden
                and not self._live.masks.at(real).mask
            )
            return Verdict(then=partial(self._note_link, path, real)) if is_suspect(path) and is_open else GO_ON
        if call.kind == calls.MAKE and not stat.S_ISREG(call.mode):
            return Verdict(then=partial(self._note_channel, path))
        if call.kind == calls.REMOVE:
            return Verdict(then=partial(self._live.records.put, OWN, path, None))
        if call.kind != calls.WRITE or (status and not stat.S_ISREG(status.st_mode)):
            return GO_ON
        if status and self.is_hosts_to_finish(call, role):
            return WAIT
        if status and (waiting := self._reads.unless_being_saved(call, role)) is WAIT:
            return waiting
        if status and self._live.finding(call, role).copy is not None:
            return Verdict(then=partial(self._live.masks.note_written, path, status.st_ino, is_hosts=True))
        return self.noting(path, role, status and status.st_ino)

    def is_hosts_to_finish(self, call: Call, role: Role) -> bool:
        """A secret that is being saved in place is empty for an instant."""
        assert call.status
        if call.path in self._live.masks.written or self._live.finding(call, role).copy is None:
            return False
        age = time.time() - call.status.st_ctime
        return 0 <= age < SAVING or (0 <= age < WRITING and has_writer(call))

    def noting(self, path: str, role: Role, inode: int | None) -> Verdict:
        """What is written there is the sandbox's own."""
        may_be_secret = is_suspect(path) or secrets.is_worth_a_look(os.path.basename(path))
        if path in self._live.references.aliases or (may_be_secret and not role.is_skipped):
            return Verdict(then=partial(self._live.masks.note_written, path, inode))
        return GO_ON

    def _note_link(self, path: str, real: str) -> None:
        self._live.references.note_secret(path, SUSPECT)
        self._live.masks.note_written(real)

    def _note_channel(self, path: str) -> None:
        if entry := host_files.look(path):
            self._live.records.put(OWN, path, channel_stamp(path, entry.status))

    def require_place_for_link(self, path: str) -> None:
        """Git writes through a link in its folder, and follows one on the way to that or to a worktree."""
        places = self._live.records[PLACES]
        pointers = (each for each in places if any(is_within(place, path) for place in places[each]))
        cause = git_rules.enclosing_git_folder(path) or next(filter(os.path.lexists, pointers), None)
        if cause and cause not in self._live.rules.writable:
            raise Refusal(errno.EPERM, path, write_protected("the host's git would follow a link there", cause))

    def require_no_anchor(self, path: str) -> None:
        """For a link or a folder that arrives there, or leaves."""
        leading = self._live.references.links | {
            real: real for real in self._live.references.aliases if "/.git/" not in real
        }
        masked = (
            step for step, real in leading.items() if step.startswith(f"{path}/") and self._live.masks.at(real).mask
        )
        if anchor := self._live.roles.anchor_beneath(path) or next(masked, None):
            why = Restriction(f"it leads to {anchor}, which is protected", "make that change outside the sandbox")
            raise Refusal(errno.EBUSY, path, why)

    def change_withheld(self, call: Call, role: Role, held: Held | None) -> Verdict:
        path, kind, withholding = call.path, call.kind, self._live.withholding
        exists = held.file is not None if held else call.status is not None
        is_making = kind in (calls.MAKE, calls.MAKE_LINK) or (kind == calls.WRITE and call.flags & os.O_CREAT)
        if exists and is_making and (kind != calls.WRITE or call.flags & os.O_EXCL):
            raise Refusal(errno.EEXIST)
        if not exists and not is_making:
            raise Refusal(errno.ENOENT)
        if kind == calls.MAKE and not stat.S_ISREG(call.mode) and stat.S_IFMT(call.mode):
            raise Refusal(errno.EPERM, path, write_protected(role.reason or RUNS_ON_HOST, path))
        if kind == calls.REMOVE:
            self.hold(call, path, role, None, 0)
            return DONE
        if not exists:
            mode = "120000" if kind == calls.MAKE_LINK else "100644"
            content = Content(mode, os.fsencode(call.other) * (kind == calls.MAKE_LINK))
            held = self.hold(call, path, role, content, call.mode | stat.S_IWUSR * (kind == calls.WRITE))
            if kind != calls.WRITE:
                return DONE
            served = self._reads.serve_held(call, path, held, call.flags & _KEPT_FLAGS)
            os.chmod(withholding.file_of(held), call.mode & 0o777)
            return served
        if held:
            withholding.reopen(path, held)
        else:
            assert call.status
            held = self.hold(call, path, role, self.visible_content(call, role), call.status.st_mode)
        return self._reads.serve_held(
            call, path, held, call.flags & _KEPT_FLAGS if kind == calls.WRITE else os.O_RDONLY
        )

    def hold(self, call: Call, path: str, role: Role, content: Content | None, permissions: int) -> Held:
        is_shadow = self._live.withholding.is_shadow(path) or (
            not self._live.withholding.get(path) and self._git.needs_shadow(call, path, role)
        )
        return self._live.withholding.begin(path, role, content, permissions, shadow=is_shadow)

    def visible_content(self, call: Call, role: Role) -> Content:
        """Of the entry that the call names, which is the host's."""
        assert call.status
        if stat.S_ISLNK(call.status.st_mode):
            return Content("120000", os.readlink(b"", dir_fd=call.handle))
        if not stat.S_ISREG(call.status.st_mode) or not self._live.may_read(call.status):
            raise Refusal(errno.EACCES)
        if call.status.st_size > withheld.LARGEST:
            raise Refusal(errno.EFBIG)
        if mask := self._live.finding(call, role).mask:
            return Content("100644", mask.content or b"")
        with open(call.held, "rb") as file:
            return Content("100644", file.read(withheld.LARGEST))

    def make_folder(self, call: Call, role: Role, held: Held | None) -> Verdict:
        path, name = call.path, os.path.basename(call.path).casefold()
        if call.status or (held and held.file):
            raise Refusal(errno.EEXIST)
        if name == ".git" and role.top == path:
            return Verdict(then=partial(self._git.note_repository, path))
        is_a_files_name = name in self._live.rules.protected_names and ("." in name[1:] or name.endswith("rc"))
        if role.top == path and (is_a_files_name or role.part not in (None, git_rules.CODE)):
            raise Refusal(errno.EPERM, path, write_protected(role.reason or RUNS_ON_HOST, path))
        return (
            Verdict(then=partial(self._live.withholding.note_folder, path)) if role.reason and not role.part else GO_ON
        )

    def remove_folder(self, call: Call, role: Role) -> Verdict:
        entries = list(self._live.withholding.in_folder(call.path))
        if any(held.file for _, held in entries):
            raise Refusal(errno.ENOTEMPTY)
        if entries:
            self._live.withholding.remove_when_empty(call.path)
        return GO_ON
