"""The layers of the `host` image.

An overlay cannot copy up what belongs to an owner that the sandbox does not know. So settings and package lists are
copied, and each large folder gets a skeleton of its subfolders, in which the sandbox's root can then make files.
Only what every user of the host may read is taken, whoever is asking.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections import Counter, deque
from collections.abc import Iterator

from kidglove.errors import KidgloveError
from kidglove.policy.paths import is_within
from kidglove.workspace import redact, secrets

_OVERLAID = ("/usr", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store")
_SETTINGS = ("/etc", "/var/cache/debconf", "/var/lib/ucf", "/var/lib/pam")
_PACKAGE_LISTS = (
    *("/var/lib/dpkg", "/var/lib/apt", "/var/lib/rpm", "/var/lib/alternatives", "/var/lib/pacman"),
    *("/var/lib/systemd/deb-systemd-helper-enabled", "/var/lib/shells.state", "/var/cache/fontconfig"),
)
_SETTINGS_IN_OVERLAID = ("/usr/etc/npmrc", "/usr/local/etc/npmrc")
# Left out even where they are readable by mistake. Each also stands for its backups and its ".d" folder.
_NEVER = ("/etc/shadow", "/etc/gshadow", "/etc/passwd-", "/etc/group-", "/etc/security/opasswd", "/etc/apt/auth.conf")
_EMPTY = {
    0o755: "dev proc sys home mnt media srv run var/log/apt var/lib/misc var/cache/apt/archives var/mail var/spool",
    0o700: "root",
    0o1777: "tmp var/tmp run/lock",
}
_LINKS = {"var/run": "../run", "var/lock": "../run/lock"}
_LARGEST_SETTINGS = 16 << 20
_MOST_MOUNTS = 128
# One large program, such as /usr/lib/NAME, can hold most of a host's folders. Its deepest ones stay read-only.
_TREE_DEPTH, _MOST_FOLDERS = 3, 1000
_MOST_COPIED = 4 << 30
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH
_PROXY_LOGIN = re.compile(r"""(proxy["']?[ \t=:]{1,8}["']?)[^\s"'@/:]{1,256}:[^\s"'@/]{1,256}@""", re.IGNORECASE)
_PROXY_PASSWORD = re.compile(r"^.{0,80}proxy[-_]?(?:pass(?:word|wd)?|user)[ \t]*[=:].*$", re.IGNORECASE | re.MULTILINE)


class HostCopy:
    """Fills `folder` with one numbered layer for each of `targets`. `host` is where the host's "/" is found."""

    def __init__(self, folder: str, mount_points: list[str], hidden: list[str], host: str = "") -> None:
        self._folder, self._host = folder, host
        self._mount_points, self._hidden = mount_points, hidden
        self._root = f"{folder}/0"
        self._copied = 0
        self.targets = ["/"]
        self.opened: list[str] = []  # the host's folders that have a skeleton

    def make(self) -> None:
        _make_folder(self._root)
        for mode, names in _EMPTY.items():
            for name in names.split():
                _make_folder(f"{self._root}/{name}", mode)
        for name, target in _LINKS.items():
            os.symlink(target, f"{self._root}/{name}")
        for path in filter(self._is_reachable, _OVERLAID):
            self._overlay(path)
        for path in filter(self._is_reachable, _SETTINGS + _PACKAGE_LISTS):
            self._copy_tree(path, scrub=path in _SETTINGS)
        for path in filter(self._is_reachable, _SETTINGS_IN_OVERLAID):
            self._lay_over(path)
        self._lock_accounts()

    @property
    def size(self) -> int:
        return self._copied

    def _overlay(self, path: str) -> None:
        mode = self._public_mode(path)
        if not stat.S_ISDIR(mode):
            self._copy(path, mode, scrub=False)
            return
        _make_folder(self._root + path)
        if any(other != path and is_within(other, path) for other in self._mount_points + self._hidden):
            # An overlay cannot lie on a folder with mounts in it, and must not show what is hidden.
            for child in self._children(path):
                self._overlay(child)
            return
        if len(self.targets) > _MOST_MOUNTS:
            raise KidgloveError(f"the host has too many mounts near {path} for the `host` image: use another image")
        layer = f"{self._folder}/{len(self.targets)}"
        self.targets.append(path)
        pending, made = deque([path]), Counter[str]()
        while pending:
            folder = pending.popleft()
            tree = "/".join(folder.split("/", _TREE_DEPTH + 1)[: _TREE_DEPTH + 1])
            if made[tree] < _MOST_FOLDERS and stat.S_ISDIR(self._public_mode(folder)):
                made[tree] += 1
                self.opened.append(folder)
                _make_folder(layer + folder.removeprefix(path))
                pending += sorted(self._children(folder, only_folders=True))

    def _copy_tree(self, top: str, *, scrub: bool) -> None:
        pending = [top]
        while pending:
            path = pending.pop()
            if stat.S_ISDIR(mode := self._public_mode(path)):
                _make_folder(self._root + path)
                pending += self._children(path)
            else:
                self._copy(path, mode, scrub=scrub)

    def _copy(self, path: str, mode: int, *, scrub: bool, copy: str = "") -> None:
        copy = copy or self._root + path
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(self._host + path), copy)
        elif stat.S_ISREG(mode):
            try:
                descriptor = os.open(self._host + path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError:
                return
            with open(descriptor, "rb") as source:
                status = os.fstat(descriptor)
                if status.st_mode != mode or (scrub and status.st_size > _LARGEST_SETTINGS):
                    return  # It was replaced meanwhile, or is too large to be searched for secrets.
                self._copied += status.st_size
                if self._copied > _MOST_COPIED:
                    raise KidgloveError(f"the `host` image would copy over {_MOST_COPIED >> 30} GiB: use another image")
                with open(copy, "xb") as target:
                    if scrub:
                        target.write(without_secrets(path, source.read()))
                    else:
                        shutil.copyfileobj(source, target)
            os.chmod(copy, mode & 0o755)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _lay_over(self, path: str) -> None:
        """Lay a copy without its secrets over a file that an overlay would show."""
        for number, target in enumerate(self.targets[1:], 1):
            if is_within(path, target):
                copy = f"{self._folder}/{number}{path.removeprefix(target)}"
                self._copy(path, self._public_mode(path), scrub=True, copy=copy)
                return
        if os.path.lexists(self._root + path):
            os.unlink(self._root + path)
            self._copy(path, self._public_mode(path), scrub=True)

    def _lock_accounts(self) -> None:
        _make_folder(f"{self._root}/etc")
        for public, private, first, rest in (
            ("passwd", "shadow", b"root:x:0:0:root:/root:/bin/sh", b":!:::::::"),
            ("group", "gshadow", b"root:x:0:", b":!::"),
        ):
            path, lines = f"{self._root}/etc/{public}", [first]
            if os.path.isfile(path) and not os.path.islink(path):
                with open(path, "rb") as file:
                    lines = file.read().splitlines()
            entries = [line.split(b":", 2) for line in lines if line.count(b":") > 2]
            _write(path, b"".join(b"%s:x:%s\n" % (name, fields) for name, _, fields in entries), 0o644)
            _write(f"{self._root}/etc/{private}", b"".join(entry[0] + rest + b"\n" for entry in entries), 0o600)

    def _is_reachable(self, path: str) -> bool:
        """Whether everyone can get to it through real folders. Those are made in the copy."""
        above = os.path.dirname(path)
        if above != "/" and not (self._is_reachable(above) and stat.S_ISDIR(self._public_mode(above))):
            return False
        if not self._public_mode(path):
            return False
        _make_folder(self._root + above)
        return True

    def _public_mode(self, path: str) -> int:
        """Zero for what is absent, or not for everyone."""
        if path.startswith(_NEVER) or path in self._hidden:
            return 0
        try:
            mode = os.lstat(self._host + path).st_mode
        except OSError:
            return 0
        needed = _OPEN_TO_ALL if stat.S_ISDIR(mode) else stat.S_IROTH
        return mode if mode & needed == needed else 0

    def _children(self, folder: str, *, only_folders: bool = False) -> Iterator[str]:
        try:
            entries = list(os.scandir(self._host + folder))
        except OSError:
            return
        for entry in entries:
            if not only_folders or entry.is_dir(follow_symlinks=False):
                yield f"{folder}/{entry.name}"


def without_secrets(path: str, content: bytes) -> bytes:
    folder_name, name = path.split("/")[-2:]
    if secrets.is_suspect(folder_name, name) and (disguise := secrets.disguise(folder_name, name, content)):
        content = disguise.content or b""
    if secrets.holds_private_key(content):
        return b""
    if b"\0" in content:
        return content
    text = redact.without_url_secrets(content.decode(errors="surrogateescape"))
    return redact.encode(_PROXY_PASSWORD.sub("", _PROXY_LOGIN.sub(r"\1", text)))


def _make_folder(path: str, mode: int = 0o755) -> None:
    """Whatever the umask is."""
    try:
        os.mkdir(path)
    except FileNotFoundError:
        _make_folder(os.path.dirname(path))
        os.mkdir(path)
    except FileExistsError:
        return
    os.chmod(path, mode)


def _write(path: str, content: bytes, mode: int) -> None:
    if os.path.lexists(path):
        os.unlink(path)  # It may be a link to the host's own.
    with open(path, "xb") as file:
        file.write(content)
    os.chmod(path, mode)
