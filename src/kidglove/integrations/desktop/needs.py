"""What a desktop needs installed, by the name of the Debian package."""

import os
import shutil
from importlib.util import find_spec

from kidglove.errors import KidgloveError

# Only the system's folders: the home and the workspace are the agent's to write.
SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin"
NOVNC = "/usr/share/novnc"
PACKAGES = {
    "Xvfb": "xvfb",
    "openbox": "openbox",
    "xterm": "xterm",
    "chromium": "chromium",
    "certutil": "libnss3-tools",
    "x11vnc": "x11vnc",
}
_FILES = {f"{NOVNC}/core/rfb.js": "novnc", "/usr/share/fonts/truetype/dejavu": "fonts-dejavu-core"}
_INSTALL_EXTRA = '`pip install ".[desktop]"` in a clone of kidglove'
_CJK_FONTS = ("/usr/share/fonts/truetype/wqy", "/usr/share/fonts/opentype/noto")


def missing() -> list[str]:
    """The packages that this host lacks."""
    return [
        *(package for program, package in PACKAGES.items() if not shutil.which(program, path=SEARCH_PATH)),
        *(package for path, package in _FILES.items() if not os.path.exists(path)),
        *["fonts-wqy-microhei"] * (not any(map(os.path.exists, _CJK_FONTS))),
    ]


def advice() -> str:
    """For `kidglove doctor`."""
    commands = [] if _has_extra() else [_INSTALL_EXTRA]
    if packages := missing():
        commands.append(f"apt-get install --no-install-recommends {' '.join(packages)}")
    return "\n  ".join(["to use it, run", *commands]) if commands else "all that it needs is installed"


def require_extra() -> None:
    if not _has_extra():
        raise KidgloveError(f"a desktop needs Pillow and websockets: run {_INSTALL_EXTRA}")


def _has_extra() -> bool:
    return bool(find_spec("PIL") and find_spec("websockets"))
