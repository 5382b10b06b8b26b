"""Why a host refuses user namespaces, and the commands that mend it."""

from __future__ import annotations

import os

from kidglove.core import monitor
from kidglove.core.linux.settings import read_setting
from kidglove.text import shell_word

_APPARMOR = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_CLONE = "/proc/sys/kernel/unprivileged_userns_clone"
_COUNT = "/proc/sys/user/max_user_namespaces"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_FALLBACK = "Until then, sandboxes use the landlock back end, which needs no namespaces."


def is_suspect() -> bool:
    """Whether there is a filter, another user namespace or a setting that could refuse them."""
    settings = {path: read_setting(path).strip() for path in (_APPARMOR, _CLONE, _COUNT) if os.path.exists(path)}
    return (
        settings.get(_APPARMOR) == "1"
        or "0" in (settings.get(_CLONE), settings.get(_COUNT, "0"))
        or "\nSeccomp:\t0" not in read_setting("/proc/self/status")
        or read_setting("/proc/self/uid_map").split() != ["0", "0", "4294967295"]
        or any(map(os.path.exists, _CONTAINER_MARKS))
    )


def for_this_host() -> str:
    settings = {path: read_setting(path).strip() for path in (_APPARMOR, _CLONE, _COUNT) if os.path.exists(path)}
    return remedy(settings, in_container=any(map(os.path.exists, _CONTAINER_MARKS)))


def remedy(settings: dict[str, str], *, in_container: bool) -> str:
    if in_container:
        fix = (
            "A container's default profile forbids namespaces. Start it with:\n"
            "  --security-opt seccomp=unconfined --security-opt apparmor=unconfined"
            " --security-opt systempaths=unconfined\n"
            "which weakens the container itself."
        )
    elif settings.get(_APPARMOR) == "1":
        fix = _apparmor_commands()
    elif settings.get(_CLONE) == "0":
        fix = _sysctl_commands("kernel.unprivileged_userns_clone=1")
    elif settings.get(_COUNT) == "0":
        fix = _sysctl_commands("user.max_user_namespaces=15000")
    else:
        fix = "No known setting is the cause. A seccomp filter, a chroot or another sandbox around this one may be."
    return f"{fix}\n{_FALLBACK}"


def _sysctl_commands(setting: str) -> str:
    return (
        "User namespaces are switched off. To switch them on:\n"
        f"  echo {setting} | sudo tee /etc/sysctl.d/60-kidglove.conf\n"
        "  sudo sysctl --system"
    )


def _apparmor_commands() -> str:
    copy = monitor.granted_path()
    name = os.path.basename(copy)
    profile = f"abi <abi/4.0>, profile {name} {copy} flags=(unconfined) {{ userns, }}"
    return (
        "AppArmor grants user namespaces by program. These commands grant them to a copy of kidglove's core that\n"
        "only your group can run (not yet tried on an AppArmor host):\n"
        f"  sudo install -D -o root -g {os.getegid()} -m 750 {shell_word(monitor.PROGRAM)} {copy}\n"
        f"  echo {shell_word(profile)} | sudo tee /etc/apparmor.d/{name}\n"
        f"  sudo apparmor_parser -r /etc/apparmor.d/{name}\n"
        "Repeat them after upgrading kidglove."
    )
