"""Running something as an ordinary user who has subordinate ids, without changing the machine's settings.

Root makes a private mount namespace, binds its own /etc/passwd, /etc/subuid and /etc/subgid over the real ones
there, and becomes the user.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import IS_ROOT, missing

from kidglove.core.helpers import PACKAGE_PARENT
from kidglove.host.sessions import remove_tree

USER = 54321
FIRST_ID = 3_000_000
RANGES = f"tester:{FIRST_ID}:65536\n"
_ENTER = f"""set -e
for name in passwd subuid subgid; do mount --bind "$0/$name" "/etc/$name"; done
exec setpriv --reuid {USER} --regid {USER} --clear-groups env "$@"
"""


class SubordinateUser:
    def __init__(self, folder):
        self._folder = folder
        self.home = folder / "home"
        self.project = folder / "project"
        self.executable = sys.executable

    def run(self, *argv, **options):
        env = {"HOME": str(self.home), "PATH": "/usr/bin:/bin:/usr/sbin", "LANG": "C.UTF-8"}
        env |= {"PYTHONPATH": f"{PACKAGE_PARENT}:{sysconfig.get_path('purelib')}", "PYTHONDONTWRITEBYTECODE": "1"}
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", _ENTER, self._folder, *argv]
        return subprocess.run(command, cwd=self.project, env=env, capture_output=True, text=True, timeout=90, **options)

    def python(self, code):
        """It must succeed. Returns its output."""
        done = self.run(self.executable, "-c", code)
        assert done.returncode == 0, done.stderr
        return done.stdout


@contextmanager
def subordinate_user(ranges=RANGES):
    """The user is called "tester", and has an empty home and project folder. Only root can set one up."""
    if not IS_ROOT:
        pytest.skip("only root can lend ids to a user")
    if not shutil.which("newuidmap", path="/usr/bin:/bin"):
        missing("newuidmap, from the package uidmap")
    folder = Path(tempfile.mkdtemp(prefix="kidglove-test-"))  # pytest's folders are closed to other users
    try:
        folder.chmod(0o755)
        user = SubordinateUser(folder)
        for own in (user.home, user.project):
            own.mkdir()
            os.chown(own, USER, USER)
        entry = f"tester:x:{USER}:{USER}::{user.home}:/bin/sh\n"
        for name, text in {"passwd": f"root:x:0:0::/root:/bin/sh\n{entry}", "subuid": ranges, "subgid": ranges}.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        if user.run(sys.executable, "-c", "").returncode:  # Root's own Python may lie in root's home.
            user.executable = "python3"
        if (tried := user.run(user.executable, "-c", "import kidglove.errors")).returncode:
            missing(f"another user cannot run this Python: {tried.stderr}")
        yield user
    finally:
        remove_tree(str(folder))
