"""What a desktop needs installed, by the name of the Debian package."""

from __future__ import annotations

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
_CJK_FONTS = ("/usr/share/fonts/truetype/wqy", "/usr/share/fonts/opentype/noto")


def missing() -> list[str]:
    """The packages that this host lacks."""
    return [
        *(package for program, package in PACKAGES.items() if not shutil.which(program, path=SEARCH_PATH)),
        *(package for path, package in _FILES.items() if not os.path.exists(path)),
        *["fonts-wqy-microhei"] * (not any(map(os.path.exists, _CJK_FONTS))),
    ]


def require_extra() -> None:
    if find_spec("PIL") is None or find_spec("websockets") is None:
        raise KidgloveError("a desktop needs Pillow and websockets: pip install 'kidglove[desktop]'")
