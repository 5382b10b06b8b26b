"""What sandboxes wrote to protected paths, as it is kept until a person accepts or discards it."""

from __future__ import annotations

import os
import stat
import time
from _blake2 import blake2b
from contextlib import suppress

from kidglove.errors import KidgloveError
from kidglove.policy.paths import is_within, parents_of
from kidglove.record import Record
from kidglove.text import printable
from kidglove.workspace import git_rules, host_files, records, secrets
from kidglove.workspace.file_rules import PROTECTED
from kidglove.workspace.records import FOLDERS, HAD, OWN, SHOWN, WITHHELD, Records

LARGEST = 64 << 20
_MOST_VERSIONS = 16
_LINK, _PROGRAM, _PLAIN = "120000", "100755", "100644"
_ORPHANED_AFTER = 7 * 24 * 3600  # A running sandbox has files here that no record names.


class Content(Record):
    """A file or a link, as git sees one."""

    mode: str
    data: bytes

    @property
    def is_link(self) -> bool:
        return self.mode == _LINK


class Held(Record):
    file: str | None  # its name in the store. None: it is the path's removal that is withheld.
    base: str  # the host's version at the time. Once the host has another, sandboxes see that one.
    reason: str
    workspace: str | None
    is_reported: bool = False
    settings: git_rules.Settings | None = None  # for a git config: the changes that did not go through


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=20).hexdigest()


def version(content: Content | None) -> str:
    return f"{content.mode}:{digest(content.data)}" if content else ""


def content_at(path: str) -> Content | None:
    """None if nothing is there. Raises OSError for what is neither a link nor a readable file of a sane size."""
    entry = host_files.look(path)
    if entry is None:
        return None
    if stat.S_ISLNK(entry.status.st_mode):
        return Content(_LINK, os.fsencode(os.readlink(path)))
    data = host_files.read_whole(path, LARGEST)
    if data is None:
        raise PermissionError(13, f"it is not a readable file of at most {LARGEST >> 20} MiB", path)
    return Content(_PROGRAM if entry.status.st_mode & stat.S_IXUSR else _PLAIN, data)


def version_at(path: str) -> str:
    try:
        return version(content_at(path))
    except OSError:
        return "unreadable"


def publish(path: str, content: Content | None) -> None:
    """Put it in place on the host, as a new file to which no sandbox holds a descriptor."""
    if content is None:
        host_files.remove(path)
    elif content.is_link:
        host_files.replace(path, link=content.data)
    else:
        host_files.replace(path, content.data, is_program=content.mode == _PROGRAM)


def shown_config(real: bytes) -> bytes:
    redacted = secrets.disguise_git_config(real)
    return real if redacted is None else redacted


class Store:
    def __init__(self, known: Records | None = None) -> None:
        self.records = known or Records()
        self.files = f"{self.records.folder}/files"

    def get(self, path: str) -> Held | None:
        fields = self.records[WITHHELD].get(path)
        return Held(**fields) if fields else None

    def put(self, path: str, held: Held | None) -> None:
        self.records.put(WITHHELD, path, held and held._asdict())

    def path_of(self, file: str) -> str:
        return f"{self.files}/{file}"

    def new_file(self, content: Content, permissions: int) -> str:
        os.makedirs(self.files, 0o700, exist_ok=True)
        file = os.urandom(8).hex()
        if content.is_link:
            os.symlink(content.data, os.fsencode(self.path_of(file)))
        else:
            with open(self.path_of(file), "xb") as new:
                new.write(content.data)
                os.fchmod(new.fileno(), permissions & 0o777)
        return file

    def content_of(self, held: Held) -> Content | None:
        return content_at(self.path_of(held.file)) if held.file else None

    def remove_file(self, held: Held) -> None:
        if held.file:
            host_files.remove(self.path_of(held.file))
            self.records.put(SHOWN, held.file, None)

    def note_had(self, path: str, had: str) -> None:
        known = self.records[HAD].get(path, [])
        if had and had not in known:
            self.records.put(HAD, path, [*known[1 - _MOST_VERSIONS :], had])

    # For a person

    def of_workspace(self, workspace: str, paths: list[str] | None = None) -> dict[str, Held]:
        """With `paths`, which are absolute, only what lies at or beneath those."""
        every = {path: Held(**fields) for path, fields in sorted(self.records[WITHHELD].items())}
        if paths:
            return {path: held for path, held in every.items() if any(is_within(path, top) for top in paths)}
        return {path: held for path, held in every.items() if is_within(path, workspace) or held.workspace == workspace}

    def compare(self, path: str, held: Held) -> tuple[Content | None, Content | None]:
        """The host's side and the sandbox's. `accept` will take no other content than this."""
        old, new = content_at(path), self.content_of(held)
        if held.settings is not None:
            from kidglove.workspace.committed import with_settings

            old = old and old._replace(data=shown_config(old.data))
            new = Content(old.mode if old else _PLAIN, with_settings(old.data if old else b"", held.settings))
        if held.file:
            self.records.put(SHOWN, held.file, self._fingerprint(held, new))
        return old, new

    def accept(self, path: str, held: Held) -> None:
        old, new = content_at(path), self.content_of(held)
        lost = [each for each in parents_of(path) if each not in self.records[FOLDERS] and not os.path.lexists(each)]
        if new and not held.base and any(os.path.basename(each).lower() not in PROTECTED for each in lost[-1:]):
            raise KidgloveError(
                f"{printable(lost[-1])} is no longer there: move it back, or `kidglove discard` what it held"
            )
        if self.records[SHOWN].get(held.file or "") not in (None, self._fingerprint(held, new)):
            raise KidgloveError(f"{printable(path)} has changed since `kidglove diff` showed it: look at it again")
        if held.settings is not None:
            from kidglove.workspace.committed import with_settings

            new = Content(_PLAIN, with_settings(old.data if old else b"", held.settings))
        elif version(old) not in (held.base, version(new)):
            raise KidgloveError(
                f"you have changed {printable(path)} since it was withheld, and accepting would overwrite that. Copy"
                " what you want from `kidglove diff`, then `kidglove discard` it"
            )
        publish(path, new)
        self.note_had(path, version(new))
        if new and secrets.is_suspect(*path.split("/")[-2:]):
            self.records.put(OWN, path, digest(new.data))
        self.discard(path, held)

    def discard(self, path: str, held: Held) -> None:
        self.put(path, None)
        self.remove_file(held)
        for folder in [each for each in self.records[FOLDERS] if is_within(path, each)]:
            if not self.records.beneath(WITHHELD, folder):
                self.records.put(FOLDERS, folder, None)

    @staticmethod
    def _fingerprint(held: Held, content: Content | None) -> str:
        return version(content) if held.settings is None else digest(repr(held.settings).encode())


def collect() -> int:
    """Remove what is withheld for workspaces that have long gone, and files that no record names. Returns how many."""
    if not os.path.isdir(f"{records.folder()}/files"):
        return 0
    store = Store()
    old = {
        name
        for name in os.listdir(store.files)
        if time.time() - os.lstat(store.path_of(name)).st_ctime > _ORPHANED_AFTER
    }
    for path, held in store.of_workspace("/").items():
        if held.workspace and not os.path.isdir(held.workspace) and (held.file is None or held.file in old):
            store.discard(path, held)
        else:
            old.discard(held.file or "")
    for name in old:
        host_files.remove(store.path_of(name))
    with suppress(OSError):  # On a full disk, the rest of the clearing up matters more.
        store.records.compact()
    return len(old)
