"""The image called `host`: when it is out of date, and making it."""

from __future__ import annotations

import os

from kidglove.host.sessions import name_for
from kidglove.images import shelf
from kidglove.images.model import HOST
from kidglove.images.owners import ONE_ID, ownership
from kidglove.policy.places import config_folder, real_home, state_folder

PACKAGE_DATABASES = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
    "/var/lib/pacman/local",
    "/lib/apk/db/installed",
    "/run/current-system",
)
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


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


def make(*, progress: bool, instead_of: str | None) -> shelf.Stored:
    from kidglove.images import removal
    from kidglove.images.host_copy import HostCopy
    from kidglove.images.progress import Progress
    from kidglove.images.workshop import Workshop

    with Progress(progress) as display, Workshop() as workshop, workshop.alone(HOST):
        current, now = shelf.named(HOST), stamp()
        stored = shelf.hold(current) if current and current != instead_of else None  # another process was quicker
        if stored is None or stored.host != now:
            display.say("copying the host's settings and package lists")
            draft = workshop.draft()
            copy = HostCopy(draft, _mount_points(), _hidden())
            copy.make(one_id=ownership() == ONE_ID)
            description = shelf.Stored(os.urandom(32).hex(), tuple(copy.targets), (("PATH", _PATH),), host=now)
            stored = workshop.publish(draft, description)
            shelf.set_name(HOST, stored.id)
    if instead_of:
        removal.collect_unused()
    return stored


def _hidden() -> list[str]:
    """These may lie beneath /opt or /usr. A home that is one of the system's own folders is nobody's."""
    home = os.path.realpath(real_home())
    is_personal = home.count("/") > 1 and home not in ("/usr/sbin", "/usr/bin", "/usr/games")
    return [state_folder(), os.path.realpath(config_folder()), *([home] if is_personal else [])]


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[4] for line in table]
    return [os.fsdecode(path.decode("unicode_escape").encode("latin-1")) for path in escaped]
