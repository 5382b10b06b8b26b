"""An account whose home is at the same path on every machine, since much that kidglove stores is keyed by paths.

Each command runs in a private mount namespace, where a folder of the test's is bound over `TOP`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TOP = "/var/local"
HOME = f"{TOP}/dev"
BUSYBOX = f"{TOP}/tools/busybox"  # The stored images link to it, so that they need hold no program.
USER_ID = 54321
KINDS = ("root", "user")
TAR = ["tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", "--xz"]

_BIND = ["--mount", "--propagation=private", "sh", "-c", f'mount --bind "$0" {TOP} && cd "$1" && shift && exec "$@"']
_ENVIRONMENT = {"HOME": HOME, "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TZ": "UTC"}


def archive_of(kind):
    return Path(__file__).with_name(f"9110e05-{kind}.tar.xz")


class Account:
    """`home` is where `HOME` lies outside. The kind "user" has no capabilities, and an id that is not 0."""

    def __init__(self, kind, folder):
        self.kind, self.folder, self.home = kind, folder, folder / "dev"
        self.home.mkdir(parents=True)
        (folder / "tools").mkdir()
        shutil.copy(shutil.which("busybox"), folder / "tools")

    def start(self, *argv, cwd="", env=(), **options):
        bind = [*_BIND, self.folder, f"{HOME}/{cwd}"]
        if self.kind == "user":
            bind = ["--map-root-user", *bind, "unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
        variables = _ENVIRONMENT | dict(env)
        return subprocess.Popen(["unshare", *bind, *argv], env=variables, stdin=subprocess.DEVNULL, **options)

    def run(self, *argv, status=0, **options):
        with self.start(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=100)
            finally:
                process.kill()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(argv, status, stdout, stderr)

    def kidglove(self, *arguments, **options):
        return self.run(sys.executable, "-m", "kidglove", *arguments, **options)

    def python(self, code, *arguments, **options):
        """`if 1:` lets the code be indented as it stands in a test."""
        return self.run(sys.executable, "-c", f"import sys\nfrom kidglove import *\nif 1:{code}", *arguments, **options)

    def remove(self):
        """Whatever the modes that an overlay left."""
        if os.geteuid() != 0:
            subprocess.run(["chmod", "-R", "u+rwX", self.folder], check=True)
        shutil.rmtree(self.folder)
