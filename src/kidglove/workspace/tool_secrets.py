"""Credentials in toolchains and system folders, which are too large to scan and keep them in few places."""

from __future__ import annotations

import os

from kidglove.core.linux.stamps import change_stamps, settled_stamp
from kidglove.host.shares import share_holding
from kidglove.policy.paths import is_within
from kidglove.workspace import host_files, secrets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.host.shares import Share

_SYSTEM_CREDENTIALS = (
    "/etc/pip.conf",
    "/etc/npmrc",
    "/etc/gitconfig",
    "/usr/etc/npmrc",
    "/usr/local/etc/npmrc",
)
_TOOLCHAIN_CREDENTIALS = ("etc/npmrc", "etc/pip.conf", "etc/gitconfig")
# Where a manager keeps its installations, and how many levels down they lie.
_INSTALLATIONS = (("versions", 1), ("versions/node", 1), ("envs", 1), ("installs", 2))

_last: list[_Search] = []


def find(tools: tuple[Share, ...]) -> list[str]:
    search_path = os.environ.get("PATH", "")
    for search in _last:
        if search.question == (tools, search_path) and search.still_holds():
            return search.found
    search = _Search(tools, search_path)
    _last[:] = [search]
    return search.found


class _Search:
    """It notes the state of all that it looks at, so that asking again is only a matter of comparing those."""

    def __init__(self, tools: tuple[Share, ...], search_path: str) -> None:
        self.question = tools, search_path
        self._stamps: dict[str, int | None] = {}
        prefixes = {prefix for share in tools for prefix in self._installations(share.source)}
        for entry in search_path.split(":"):
            if any(is_within(entry, share.path) for share in tools):
                prefixes.add(os.path.realpath(os.path.dirname(entry)))
        places = list(_SYSTEM_CREDENTIALS)
        for prefix in prefixes:
            if share_holding(prefix, tools):
                places += [prefix, *(f"{prefix}/{name}" for name in (*self._list(prefix), *_TOOLCHAIN_CREDENTIALS))]
        self.found = [path for path in places if self._is_secret(path)]

    def still_holds(self) -> bool:
        return change_stamps(-1, list(map(os.fsencode, self._stamps))) == list(self._stamps.values())

    def _note(self, path: str) -> bool:
        """False if nothing is there."""
        try:
            self._stamps[path] = settled_stamp(os.lstat(path))
        except OSError as error:
            self._stamps[path] = None
            return not isinstance(error, FileNotFoundError)
        return True

    def _list(self, folder: str) -> list[str]:
        return host_files.names_in(folder) if self._note(folder) else []

    def _installations(self, root: str) -> list[str]:
        found = [root]
        for name, depth in _INSTALLATIONS:
            level = [f"{root}/{name}"]
            for _ in range(depth):
                level = [f"{folder}/{child}" for folder in level for child in self._list(folder)]
                found += level
        return found

    def _is_secret(self, path: str) -> bool:
        folder_name, name = path.split("/")[-2:]
        if not secrets.is_suspect(folder_name, name) or not self._note(path):
            return False
        real = os.path.realpath(path)
        self._note(real)
        content = host_files.read(real)
        return bool(content and secrets.disguise(folder_name, name, content))
