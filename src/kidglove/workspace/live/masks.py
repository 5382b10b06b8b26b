"""Whether a file in a live folder is a secret of the host's, at the moment when a sandbox reaches for it."""

from __future__ import annotations

import os
import stat
import time

from kidglove.core.linux.stamps import UNSETTLED, settled_stamp
from kidglove.host.shares import share_holding
from kidglove.host.untrusted_paths import read_regular
from kidglove.record import Record
from kidglove.text import shell_word
from kidglove.workspace import host_files, masks, repos, secrets, withheld
from kidglove.workspace.file_rules import SUSPECT, Restriction
from kidglove.workspace.masks import GIT_CONFIG
from kidglove.workspace.records import OWN, Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.workspace.filesystem_view import FilesystemView
    from kidglove.workspace.live.references import References

_HEAD_HOLDS_FOR = 5.0  # seconds
_MOST_KNOWN = 20_000
_TEMPORARY = ("tmp", "temp", "new", "bak", "old", "orig", "part", "save", "swp", "swx", "lock")
_LONGEST_EDIT = 1.0  # seconds for which a file of the host's that a sandbox holds open is taken to be the sandbox's


class Finding(Record):
    mask: Restriction | None = None
    # For a file that is harmless now: a copy to serve, since a descriptor would show what the host writes next.
    copy: bytes | None = None
    is_tracked: bool = False  # The mask shows its version in HEAD.


_OPEN = Finding()


class LiveMasks:
    def __init__(self, view: FilesystemView, references: References, known: Records) -> None:
        self._view, self._references, self._records = view, references, known
        self._found: dict[str, tuple[object, Finding]] = {}
        self._once_masked: dict[str, secrets.Disguise] = {}
        self._in_head: dict[str, tuple[float, str | None]] = {}
        self._edited: dict[str, float] = {}
        self.written: dict[str, int] = {}  # what a sandbox is writing: a descriptor, which keeps its inode's number

    def names_of(self, path: str, status: os.stat_result, *, is_skipped: bool) -> dict[str, str]:
        """The paths by which it may be a secret, and their kinds."""
        names = dict(self._references.aliases.get(path, ()))
        if status.st_nlink > 1:
            others = self._references.hard_links.get((status.st_dev, status.st_ino), ())
            names |= {other: kind for other, kind in others if kind in (SUSPECT, GIT_CONFIG)}
        folder, name = os.path.split(path)
        is_config = name.casefold() in repos.CONFIG_FILES
        # A git folder that has lost its HEAD still has its credentials.
        if is_config and (repos.is_git_folder(folder) or b"repositoryformatversion" in (host_files.read(path) or b"")):
            names[path] = GIT_CONFIG
        elif not is_skipped and (secrets.is_suspect(os.path.basename(folder), name) or secrets.is_worth_a_look(name)):
            names.setdefault(path, SUSPECT)
        return names

    def find(self, path: str, held: str, status: os.stat_result, *, is_skipped: bool, is_own: bool = False) -> Finding:
        """`held` leads to the regular file that `status` describes. `is_own` if this sandbox made it."""
        names = self.names_of(path, status, is_skipped=is_skipped)
        if not names or path in self._view.rules.readable:
            return _OPEN
        if path in self.written and os.fstat(self.written[path]).st_ino == status.st_ino:
            return _OPEN
        own = self._records[OWN].get(path)
        key = settled_stamp(status), own, names
        known, finding = self._found.get(path, (None, _OPEN))
        if key != known or key[0] == UNSETTLED:
            content = read_regular(held)
            is_key_alone = list(names) == [path] and not secrets.is_suspect(*path.split("/")[-2:])
            if is_own and is_key_alone and own is None and content:
                self._keep_as_own(path, content, names)
            finding = self._examine(path, status, content, names)
            if len(self._found) > _MOST_KNOWN:
                self._found.clear()
            self._found[path] = key, finding
        return finding

    def at(self, path: str, *, is_skipped: bool = False) -> Finding:
        descriptor = host_files.open_file(path)
        if descriptor is None:
            entry = host_files.look(path)
            is_file = entry is not None and stat.S_ISREG(entry.status.st_mode)
            return self.find(path, "", entry.status, is_skipped=is_skipped) if entry and is_file else _OPEN
        try:
            return self.find(path, f"/proc/self/fd/{descriptor}", os.fstat(descriptor), is_skipped=is_skipped)
        finally:
            os.close(descriptor)

    def _examine(self, path: str, status: os.stat_result, content: bytes | None, names: dict[str, str]) -> Finding:
        if content is not None and self._records[OWN].get(path) == withheld.digest(content):
            return _OPEN
        if content is None and not any(secrets.is_suspect(*name.split("/")[-2:]) for name in names):
            return _OPEN if GIT_CONFIG not in names.values() else Finding(_masked(path, masks.UNSEARCHABLE))
        disguise = masks.disguise_of(names, status.st_mode, content, self._view.rules.revealed)
        is_config = GIT_CONFIG in names.values()
        known = self._once_masked.get(path)
        if known and not disguise and not is_config:
            # Half-way through being rewritten it may look harmless, so once masked it stays masked.
            disguise = known if known.content is None else known._replace(content=content)
        blob = self._blob_in_head(path, status) if disguise and content is not None and not is_config else None
        if disguise is None or (content is not None and blob and _is_blob(content, blob)):
            may_gain = any(secrets.may_gain_secrets(*name.split("/")[-2:]) for name in names)
            is_suspect = any(secrets.is_suspect(*name.split("/")[-2:]) for name in names)
            is_empty = not content and status.st_nlink == 1
            is_whole = content is not None and len(content) == status.st_size and not status.st_mode & stat.S_IXUSR
            return Finding(copy=content) if (may_gain and is_whole) or (is_suspect and is_empty) else _OPEN
        self._once_masked[path] = disguise
        if blob and self._view.rules.git_commit:
            from kidglove.workspace import committed

            # Git would take any other mask for an edit, and `git commit -a` would commit it.
            if (shown := committed.versions([path], self._is_shown).get(path)) is not None:
                return Finding(_masked(path, disguise._replace(content=shown)), is_tracked=True)
        return Finding(_masked(path, disguise))

    def _blob_in_head(self, path: str, status: os.stat_result) -> str | None:
        """One run of git answers for all the files that may be asked about next."""
        now = time.time()
        asked, blob = self._in_head.get(path, (0.0, None))
        if now - asked > _HEAD_HOLDS_FOR or status.st_ctime + 0.02 > asked:
            if not repos.worktree_of(path):
                return None
            from kidglove.workspace import committed

            paths = {path, *(each for each in self._references.suspects if each not in self._in_head)}
            blobs = committed.in_head(paths)
            self._in_head |= {each: (now, blobs.get(each)) for each in paths}
            blob = blobs.get(path)
        return blob

    def forget_heads(self) -> None:
        """A commit or a checkout changes what is a fixture."""
        self._in_head.clear()
        self._found = {path: row for path, row in self._found.items() if not row[1].mask}

    def _is_shown(self, path: str) -> bool:
        return share_holding(path, self._view.shares) is not None and not self._view.rules.hides(path)

    def resembled(self, path: str, content: bytes) -> Restriction | None:
        """The mask of a secret beside it, if this looks like the next version of that, as an editor writes one."""
        folder = os.path.dirname(path)
        stem, _, extension = os.path.basename(path).lower().rpartition(".")
        is_a_document = stem and extension.isalpha() and len(extension) <= 5 and extension not in _TEMPORARY
        lines = set() if is_a_document else _line_starts(content)
        for name in host_files.names_in(folder) if lines else ():
            other = f"{folder}/{name}"
            is_suspect = secrets.is_suspect(os.path.basename(folder), name) or other in self._references.aliases
            if other != path and is_suspect and self.at(other).mask:
                theirs = _line_starts(host_files.read(other) or b"")
                if 2 * len(lines & theirs) >= min(len(lines), 2 * len(theirs)) > 0 and len(lines) <= 4 * len(theirs):
                    return Restriction(f"it looks like a copy of {name}", f"--read {shell_word(path)}")
        return None

    # A sandbox's own secrets

    def note_written(self, path: str, inode: int | None = None, *, is_hosts: bool = False) -> None:
        descriptor = host_files.open_file(path)
        if descriptor is None:
            return
        if inode not in (None, os.fstat(descriptor).st_ino):
            os.close(descriptor)  # The host has replaced it meanwhile.
            return
        if path in self.written:
            os.close(self.written[path])
        self.written[path] = descriptor
        self._edited.pop(path, None)
        self._edited |= {path: time.monotonic()} if is_hosts else {}

    def settle(self, *, even_if_open: bool = False) -> None:
        """Record what the sandbox has finished writing, so that any later change shows as the host's."""
        for path, descriptor in list(self.written.items()):
            is_open = host_files.has_writer(descriptor)
            if is_open and path in self._edited:  # The host may write to it as well.
                if even_if_open or time.monotonic() > self._edited[path] + _LONGEST_EDIT:
                    os.close(self.written.pop(path))
                continue
            if even_if_open or not is_open:
                content = read_regular(f"/proc/self/fd/{descriptor}") or b""
                status = os.fstat(descriptor)
                if status.st_nlink:
                    self._keep_as_own(path, content, self.names_of(path, status, is_skipped=False))
            if not is_open:
                os.close(self.written.pop(path))

    def _keep_as_own(self, path: str, content: bytes, names: dict[str, str]) -> None:
        is_suspect = any(secrets.is_suspect(*name.split("/")[-2:]) for name in names)
        matters = (
            is_suspect and (not content or secrets.may_gain_secrets(*path.split("/")[-2:]))
        ) or path in self._once_masked
        if matters or masks.disguise_of(names, stat.S_IFREG, content):
            self._records.put(OWN, path, withheld.digest(content))

    def move(self, old: str, new: str) -> None:
        for path in [each for each in self.written if each.startswith(f"{old}/")]:
            self.written[new + path[len(old) :]] = self.written.pop(path)

    def close(self) -> None:
        self.settle(even_if_open=True)
        while self.written:
            os.close(self.written.popitem()[1])


def _masked(path: str, disguise: secrets.Disguise) -> Restriction:
    return Restriction(f"it is {disguise.what}", f"--read {shell_word(path)}", disguise.content)


def _is_blob(content: bytes, blob: str) -> bool:
    from kidglove.workspace import committed

    return blob in committed.blob_names(content)


def _line_starts(content: bytes) -> set[bytes]:
    """Each line, less the value that it assigns."""
    return {line.partition(b"=")[0].strip() for line in content.splitlines()} - {b""}
