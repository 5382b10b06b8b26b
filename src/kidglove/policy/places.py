"""Where kidglove keeps the user's settings and its own state. Both lie outside every workspace."""

import os
import stat

from kidglove.errors import KidgloveError


def real_home() -> str:
    home = os.environ.get("HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~") if not home else "/"
    return os.path.normpath(home) if os.path.isabs(home) else "/"


def xdg_folder(variable: str, default: str) -> str:
    value = os.environ.get(variable, "")
    return value if os.path.isabs(value) else os.path.join(real_home(), default)


def config_folder() -> str:
    return os.path.join(xdg_folder("XDG_CONFIG_HOME", ".config"), "kidglove")


def state_folder(*parts: str) -> str:
    """Return a folder that only this user can enter, creating it if need be."""
    preferred = os.path.join(xdg_folder("XDG_STATE_HOME", ".local/state"), "kidglove")
    # Service accounts often have no home to write to, and sudo may keep someone else's.
    for root in (preferred, f"/var/tmp/kidglove-{os.geteuid()}"):
        try:
            _ensure_folder(root)
            status = os.stat(root) if root == preferred else os.lstat(root)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                if status.st_mode & 0o077:
                    os.chmod(root, 0o700)
                folder = os.path.join(os.path.realpath(root), *parts)
                _ensure_folder(folder)
                return folder
        except OSError:
            continue
    raise KidgloveError(f"cannot keep state in {preferred}: set XDG_STATE_HOME to a folder that you own")


def _ensure_folder(path: str) -> None:
    if not os.path.isdir(path):
        os.makedirs(path, 0o700, exist_ok=True)


def write_atomically(path: str, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    draft = f"{path}.{os.urandom(6).hex()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise
