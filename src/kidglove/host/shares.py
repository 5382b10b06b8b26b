"""From the workspace and the policy's grants to the host paths that a sandbox sees."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from kidglove.errors import PolicyError
from kidglove.host import system
from kidglove.host.untrusted_paths import follow
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within, normalise
from kidglove.record import Record
from kidglove.text import printable, shell_word

# By major number. Any of these would open the host's memory, the user's terminals or a whole disk.
_NEVER = {1: "memory", 7: "a console's screen", 21: "a raw disk"} | dict.fromkeys((2, 3, 4, 5, 136, 229), "a terminal")
# Other drivers' numbers differ from host to host, so these go by the kernel's class.
_NEVER_OF_CLASS = {"dax": "memory", "msr": "the processor's settings"} | dict.fromkeys(
    ("nvme", "nvme-generic", "bsg", "mtd", "ubi"), "a raw disk"
)
_CLASSES = "/sys/dev/char"
_HARMLESS_MEMORY = (3, 5, 7, 8, 9)  # null, zero, full, random, urandom


class Share(Record):
    """A file or folder of the host that is visible inside."""

    path: str  # inside
    source: str  # on the host, free of links
    writable: bool = False
    personal: bool = True  # the user's, rather than the machine's
    blanked: tuple[str, ...] = ()  # files in it, by relative path, that are shown empty


class Grants(Record):
    shares: tuple[Share, ...] = ()  # the workspace, if there is one, comes first
    links: tuple[tuple[str, str], ...] = ()
    # Naming a path exactly lifts kidglove's own masks and locks from it.
    readable: frozenset[str] = frozenset()
    writable: frozenset[str] = frozenset()
    sockets: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()  # granted for reading alone, though beneath a writable share


def real_workspace(workspace: str | os.PathLike[str]) -> str:
    given = os.fspath(workspace)
    try:
        real = os.path.realpath(given, strict=True) if given else ""
    except (OSError, ValueError):
        real = ""
    if not os.path.isdir(real):
        raise PolicyError(f"the workspace {shell_word(given)} is not a folder: create it, or name another")
    return real


def resolve(workspace: str | None, policy: Policy, named: str | None = None) -> Grants:
    """`named` is the workspace as the user gave it, before its links were followed."""
    files = policy.filesystem
    asked = [(path, True) for path in files.write] + [(path, False) for path in files.read]
    followed = {path: follow(path) for path, _ in asked}
    shares = [Share(workspace, workspace, policy.sandbox != "read-only")] if workspace else []
    if workspace and system.is_special(workspace):
        raise PolicyError(f"{printable(workspace)} cannot be a workspace: name a project's folder")
    # Even a read-only workspace was writable in an earlier run.
    written = frozenset(followed[path][0] for path in files.write)
    sandbox_writable = [workspace, *written]

    for path, writable in sorted(asked, key=lambda grant: (followed[grant[0]][0], not grant[1])):
        real, links = followed[path]
        flag = "--write" if writable else "--read"
        if any(is_within(link, folder) for link in links for folder in sandbox_writable if folder):
            raise PolicyError(
                f"{printable(path)} leads through a link that a sandbox could have planted. If you mean"
                f" {printable(real)}, name it: {flag} {shell_word(real)}"
            )
        if system.is_special(real):
            raise PolicyError(
                f"{printable(real)} cannot be granted: name something narrower, or use --sandbox danger-full-access"
            )
        outer = share_holding(real, shares)
        # A lock on a folder above the workspace would take in the workspace too. A share leaves it its own mount.
        holds_workspace = bool(workspace and real != workspace and is_within(workspace, real))
        narrows = not writable and holds_workspace and real not in written
        if outer is None or (writable and not outer.writable) or (narrows and outer.writable):
            if not os.path.exists(real):
                raise PolicyError(f"{flag} {shell_word(path)}: it does not exist. Create it, or grant its folder")
            # Root's commands own what is personal, which in /etc would include the password file.
            is_machines = system.is_system(real) or system.holds_system_folder(real)
            shares.append(Share(real, real, writable, personal=writable or not is_machines))

    readable = frozenset(real for real, _ in followed.values())
    writable_shares = [share for share in shares if share.writable]
    links_to_grants = [(path, real) for path, (real, _) in followed.items() if real != path]
    return Grants(
        shares=tuple(shares),
        links=(*_other_names(workspace, named), *links_to_grants),
        readable=readable,
        writable=written,
        read_only=tuple(sorted(p for p in readable - written - {workspace} if share_holding(p, writable_shares))),
        sockets=tuple(real for real, _ in followed.values() if _is_socket(real)),
    )


def _other_names(workspace: str | None, named: str | None) -> list[tuple[str, str]]:
    """The paths through links by which the user knows the workspace, and which scripts and PATH may hold."""
    if workspace is None:
        return []
    here = os.environ.get("PWD", "")
    names = [here]
    if named:
        names += [os.path.join(here, named), os.path.abspath(named) if os.path.exists(named) else ""]
    absolute = {normalise(name) for name in names if name.startswith("/")}
    real = {name: follow(name)[0] for name in sorted(absolute) if not system.is_special(name)}
    return [(name, path) for name, path in real.items() if name != path and is_within(path, workspace)]


def share_holding(path: str, shares: Iterable[Share]) -> Share | None:
    """The innermost share with this host path in it."""
    holding = [share for share in shares if is_within(path, share.source)]
    return max(holding, key=lambda share: len(share.source), default=None)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


# The device files behind a policy's `devices`.


def find_devices(stated: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """(path inside, path on the host) of each. A folder stands for the devices directly in it."""
    found = {}
    for path in stated:
        try:
            entries = [f"{path}/{name}" for name in sorted(os.listdir(path))] if os.path.isdir(path) else [path]
            statuses = {entry: os.stat(entry) for entry in entries if not os.path.isdir(entry)}
        except OSError as error:
            raise PolicyError(f"devices: {printable(path)}: {error.strerror}. Name one that this host has") from None
        if not statuses:
            raise PolicyError(f"devices: {printable(path)} has no device directly in it. Name the device itself")
        for entry, status in statuses.items():
            if why := _why_not(status):
                raise PolicyError(f"devices: {printable(entry)} is {why}, which no sandbox is given: remove it")
            found[entry] = os.path.realpath(entry)
    return tuple(found.items())


def _why_not(status: os.stat_result) -> str | None:
    if not stat.S_ISCHR(status.st_mode):
        return "a raw disk" if stat.S_ISBLK(status.st_mode) else "not a device"
    major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
    if major == 1 and minor in _HARMLESS_MEMORY:
        return None
    kind = os.path.basename(os.path.realpath(f"{_CLASSES}/{major}:{minor}/subsystem"))
    return _NEVER.get(major) or _NEVER_OF_CLASS.get(kind)
