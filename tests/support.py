"""What the tests that start real sandboxes have in common."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.backends import registry

KIDGLOVE = [sys.executable, "-m", "kidglove"]
IS_ROOT = os.geteuid() == 0
PEERS = Path(os.environ.get("KIDGLOVE_PEERS") or Path(__file__).parents[1] / ".peers")


def missing(what):
    """On a developer's machine something may be absent. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


@functools.cache
def _why_unusable(backend):
    try:
        Sandbox(policy=Policy(backend=backend)).close()
    except KidgloveError as error:
        return str(error)
    return None


def require(backend=None):
    """Without a name, the one that this host gets by default."""
    backend = backend or registry.default()
    if reason := _why_unusable(backend):
        missing(f"{backend}: {reason}")


def unsandboxed(script, cwd, **options):
    """The control: the same script with no sandbox, to show that the harm is real."""
    return subprocess.run(["bash", "-c", script], cwd=cwd, capture_output=True, text=True, timeout=60, **options)


def attempted(box, script, **options):
    """Runs a script whose harm a test will look for, and shows that it got its chance.

    A command that never starts does no harm either. So the sandbox's own shell must have come to the script, and
    neither a limit nor a missing program may have ended it.
    """
    result = box.run(f'echo "inside: $KIDGLOVE" >&2\n{script}', **options)
    assert result.stderr.startswith("inside: 1\n"), f"it did not start: {result}"
    assert result.limit is None and result.exit_code not in (124, 125, 126, 127), f"it did not get to try: {result}"
    return result


def fails_inside(box, script, **options):
    """As `attempted`, for a script that must fail by itself and say why."""
    result = attempted(box, script, **options)
    assert result.exit_code != 0 and result.stderr != "inside: 1\n", f"{script}: {result}"
    return result


def fail_only_inside(box, scripts, folder):
    """Each fails in the sandbox, which is then closed. As the control, they succeed one after another without it."""
    for script in scripts:
        fails_inside(box, script)
    box.close()
    on_host("\n".join(scripts), folder)


def on_host(script, cwd):
    """Set-up or a check, which must succeed. Returns its output."""
    done = unsandboxed(f"set -e\n{script}", cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kidglove(*arguments, cwd, **options):
    options.setdefault("input", "")
    argv = [*KIDGLOVE, *map(str, arguments)]
    return subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=90, **options)


def make_repository(folder):
    folder.mkdir(parents=True, exist_ok=True)
    on_host(
        """git init -q -b main . && git config user.name Dev && git config user.email dev@example.test
        echo hello > a.txt && git add a.txt && git commit -qm first""",
        folder,
    )
    return folder


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def eventually(condition, timeout=20):
    """Wait for something that happens in the background. Not a measure of speed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def processes_in(box, marker):
    """As `processes_with`, but asking the sandbox where it has a kernel of its own, whose processes the host lacks."""
    if box._handle.runtime.backend.kernel != "own" or box._handle.runtime.has_ended:
        return processes_with(marker)
    return box.run("cat /proc/[0-9]*/cmdline").stdout.split(marker)[1:]


def processes_with(marker):
    """The host's ids of live processes that have this text in their arguments."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return found
