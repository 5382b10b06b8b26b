"""The image called `host`: when it is out of date, and making it."""

from __future__ import annotations

import os
import stat
import time

from kidglove.host.sessions import name_for
from kidglove.policy.paths import config_folder, real_home, state_folder
from kidglove.storage.images import layout
from kidglove.storage.images.layout import HOST

PACKAGE_DATABASES = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
    "/var/lib/pacman/local",
    "/lib/apk/db/installed",
    "/run/current-system",
)
_TAKEN_FROM = ("/usr/", "/opt/", "/etc/", "/bin/", "/sbin/", "/lib", "/nix/", "/gnu/", "/var/lib/", "/var/cache/")
OPENED = "opened"  # a file beside the layers, which lists the host's folders that have a skeleton
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH
_SECONDS_BETWEEN_CHECKS = 5

_checked: dict[str, float] = {}


def is_outdated(stored: layout.Stored) -> bool:
    return bool(stored.host) and (stored.host != stamp() or opens_a_closed_folder(stored))


def opens_a_closed_folder(stored: layout.Stored) -> bool:
    """A skeleton's mode counts in place of the host's. Only root's overlay could then look where others cannot."""
    now = time.monotonic()
    if not stored.host or os.geteuid() != 0 or now < _checked.get(stored.id, 0):
        return False
    try:
        with open(f"{stored.folder}/{OPENED}", "rb") as file:
            folders = file.read().split(b"\0")
    except FileNotFoundError:
        return True
    for folder in folders:
        try:
            if os.lstat(folder).st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL:
                return True
        except OSError:
            continue
    _checked[stored.id] = now + _SECONDS_BETWEEN_CHECKS
    return False


def stamp() -> str:
    """It changes when the host's packages do, or what has to be kept out of the image."""
    facts: list[object] = [_hidden()]
    for path in PACKAGE_DATABASES:
        try:
            status = os.stat(path)
            facts.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
        except OSError:
            continue
    return name_for(repr(facts))


def make(*, progress: bool, instead_of: str | None) -> layout.Stored:
    from kidglove.core.linux import mount_table
    from kidglove.storage.images.host_copy import HostCopy
    from kidglove.storage.images.progress import Progress
    from kidglove.storage.images.staging import StagingArea, retire

    with Progress(progress) as display, StagingArea() as staging, staging.alone(HOST):
        current, now = layout.named(HOST), stamp()
        stored = layout.acquire(current) if current and current != instead_of else None  # another process was quicker
        if stored is None or is_outdated(stored):
            display.say("copying the host's settings and package lists")
            draft = staging.draft()
            copy = HostCopy(draft, mount_table.own_points(), _hidden())
            copy.make()
            with open(f"{draft}/{OPENED}", "xb") as file:
                file.write(os.fsencode("\0".join(copy.opened)))
            description = layout.Stored(os.urandom(32).hex(), tuple(copy.targets), host=now)
            stored = staging.publish(draft, description, size=copy.size)
            layout.set_name(HOST, stored.id)
    if instead_of:
        retire(instead_of)
    return stored


def _hidden() -> list[str]:
    """These may lie beneath /opt or /usr. A home that is one of the system's own folders is nobody's."""
    home = os.path.realpath(real_home())
    is_personal = home.count("/") > 1 and home not in ("/usr/sbin", "/usr/bin", "/usr/games")
    linked = map(os.path.realpath, (config_folder(), state_folder("images")))  # A link may lead to a larger disk.
    paths = [state_folder(), *linked, *([home] if is_personal else [])]
    return [path for path in paths if path.startswith(_TAKEN_FROM)]
