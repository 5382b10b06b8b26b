import os
import shlex
import stat
import subprocess

import pytest
from support import missing, on_host

from kidglove import Policy
from kidglove.host.sessions import remove_tree
from kidglove.storage.changes.pending import Pending


def _overlay(workspace, script, *, masked_or_locked=(), fresh=False, killed=False, meanwhile=None, **policy):
    """Run a script on a real overlay with no masks or locks, so that only the host side protects anything."""
    pending = Pending.open(str(workspace), fresh=fresh)
    pending.begin(Policy(**policy), [str(workspace / path) for path in masked_or_locked])
    os.mkdir(f"{pending.folder}/work")
    mount = "mount -t overlay -o userxattr,lowerdir=/proc/self/fd/7,upperdir=upper,workdir=work none {0} 7<{0}"
    place = shlex.quote(str(workspace))
    whole = f"{mount.format(place)} || exit 77\ncd {place}\nset -e\n{script}"
    done = subprocess.run(["unshare", "-Urm", "bash", "-c", whole], cwd=pending.folder, capture_output=True)
    if done.returncode == 77 or done.stderr.startswith(b"unshare"):
        missing(f"an unprivileged overlay: {done.stderr}")
    assert done.returncode == 0, done.stderr
    remove_tree(f"{pending.folder}/work")
    if meanwhile:
        on_host(meanwhile, workspace)
    if killed:
        os.close(pending._lock)
        return None
    return pending.end()


def _picture(folder, *, times=False):
    """Everything about a tree that must survive."""
    found, waiting = {}, [str(folder)]
    while waiting:
        path = waiting.pop()
        status = os.lstat(path)
        content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        if stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                content = file.read()
        if stat.S_ISDIR(status.st_mode) and os.access(path, os.R_OK | os.X_OK):
            waiting += [f"{path}/{name}" for name in os.listdir(path)]
        found[path[len(str(folder)) + 1 :]] = (status.st_mode, content, status.st_mtime_ns if times else None)
    return found


@pytest.fixture
def overlay():
    return _overlay


@pytest.fixture
def picture():
    return _picture


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "my wörk"
    folder.mkdir()
    on_host(
        r"""mkdir -p src/deep docs; echo one > a; echo two > b; echo c > src/c; echo d > src/deep/d; echo e > docs/e
        printf '\0\1\2' > blob; ln -s a link; chmod 640 b; find . -exec touch -h -d '2020-02-02 02:02:02.123' {} +""",
        folder,
    )
    return folder
