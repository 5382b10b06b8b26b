"""What E2B's users expect to find in any template: the account `user`, and a quick login shell."""

from contextlib import suppress

from kidglove.sandbox.local import transfer
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.service.config import Template

USER, HOME = "user", "/home/user"


def furnish(handle: LocalHandle, template: Template) -> str:
    """For a sandbox with an image, before the template's setup. Returns the account's home."""
    home = _add_account(handle)
    if handle.runtime.policy.image == "host":
        _quicken_login(handle)
    return home


def _add_account(handle: LocalHandle) -> str:
    """By file calls alone, since an image may have no `adduser`. Returns the account's home."""
    passwd, group = (_lines(handle, path) for path in ("/etc/passwd", "/etc/group"))
    has_users = handle.runtime.has_users
    if not any(line.startswith(b"user:") for line in passwd):
        taken = {line.split(b":")[2] for line in passwd + group if line.count(b":") > 2}
        number = next(n for n in range(1000, 60000) if b"%d" % n not in taken) if has_users else 0
        passwd.append(b"user:x:%d:%d::%b:/bin/bash" % (number, number, HOME.encode()))
        if not any(line.startswith(b"user:") for line in group):
            group.append(b"user:x:%d:" % number)
        for path, lines in (("/etc/passwd", passwd), ("/etc/group", group)):
            handle.write_file(path, b"\n".join([*lines, b""]), "root")
    account = handle.runtime.account(USER) if has_users else None
    home = account.home if account else HOME
    transfer.make_home(handle.runtime.context, home, account.ids if account else None)
    return home


def _quicken_login(handle: LocalHandle) -> None:
    """The SDK runs each command in a login shell, where Debian's profile starts `id` to learn what bash knows."""
    with suppress(OSError):
        profile = handle.read_file("/etc/profile", "root")
        handle.write_file("/etc/profile", profile.replace(b'"$(id -u)"', b'"${EUID:-$(id -u)}"'), "root")


def _lines(handle: LocalHandle, path: str) -> list[bytes]:
    try:
        return handle.read_file(path, "root").splitlines()
    except FileNotFoundError:
        return []
