"""Each back end with a runtime, beside that runtime alone: a start, and a further command."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import command, medians, ms, not_run, report, workspace

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.backends.container.engines import Docker
from kidglove.backends.nested import installed
from kidglove.host import system

ROUNDS = 9
TRUE, WAIT = ["/usr/bin/true"], ["/usr/bin/sleep", "600"]
QUIET = {"check": True, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def _bundle(folder, argv):
    """The least that runs the host's programs."""
    for name in ("usr", "proc", "dev"):
        (folder / "root" / name).mkdir(parents=True)
    for path, target in system.describe().links:
        with suppress(OSError):
            (folder / f"root{path}").symlink_to(target)
    configuration = {
        "ociVersion": "1.0.2",
        "root": {"path": str(folder / "root"), "readonly": True},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"]},
        ],
        "process": {"args": argv, "env": ["PATH=/usr/bin"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }
    (folder / "config.json").write_text(json.dumps(configuration))
    return folder


@contextmanager
def _bare_runtime(scratch, name, *flags):
    """Yields the command lines that start `true` afresh, and in a container that is running."""
    runtime = [installed(name), "--root", scratch / f"{name}-state", *flags]
    once, lasting = (f"bare-{os.getpid()}-{each}" for each in ("once", "lasting"))
    subprocess.run([*runtime, "run", "--detach", "--bundle", _bundle(scratch / f"{name}-wait", WAIT), lasting], **QUIET)
    try:
        start = [*runtime, "run", "--bundle", _bundle(scratch / f"{name}-true", TRUE), once]
        yield start, [*runtime, "exec", lasting, *TRUE]
    finally:
        subprocess.run([*runtime, "delete", "--force", lasting], **QUIET)


@contextmanager
def _bare_docker():
    docker = Docker()
    [image] = docker.root("", system.describe().links)
    run = [*docker.client(), "run", "--rm", "--pull=never", "--network=none", "--volume=/usr:/usr:ro"]
    lasting = subprocess.run([*run, "--detach", image, *WAIT], check=True, capture_output=True, text=True).stdout
    try:
        yield [*run, image, *TRUE], [*docker.client(), "exec", lasting.strip(), *TRUE]
    finally:
        docker.call("rm", "--force", lasting.strip())


def _compare(scratch, backend, runtime, bare):
    if os.geteuid() != 0:
        return not_run(backend, "the bare runtime is started as root")
    folder, policy = workspace(scratch, "runtimes"), Policy(backend=backend)

    def first_result():
        fresh = Sandbox(folder, policy)
        assert fresh.run(TRUE).exit_code == 0
        return fresh.close

    try:
        box = Sandbox(folder, policy)
    except KidgloveError as error:
        return not_run(backend, error)

    with box, bare as (start, further):
        starts = medians(ROUNDS, ours=first_result, bare=command(start))
        runs = medians(3 * ROUNDS, ours=lambda: box.run(TRUE), bare=command(further))
    allowed, ratio = f"`{runtime} run`: {ms(starts['bare'])}", starts["ours"] / starts["bare"]
    report(f"{backend}: start to first result", ms(starts["ours"]), allowed, ratio, at_most=1)
    beside = f"`{runtime} exec`: {ms(runs['bare'])}"
    return report(f"{backend}: a further command", ms(runs["ours"]), beside, runs["ours"] / runs["bare"], at_most=1)


def runtime_runc(scratch):
    _compare(scratch, "container:runc", "runc", _bare_runtime(scratch, "runc"))


def runtime_gvisor(scratch):
    _compare(scratch, "gvisor", "runsc", _bare_runtime(scratch, "runsc", "--network=none", "--ignore-cgroups"))


def runtime_docker(scratch):
    """On a daemon of its own, so that nothing is left in the machine's."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import engine_fixtures

    try:
        with engine_fixtures.private("docker"):
            _compare(scratch, "container:docker", "docker", _bare_docker())
    except engine_fixtures.Unavailable as error:
        not_run("container:docker", error)


MEASURES = (runtime_runc, runtime_docker, runtime_gvisor)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        os.environ.setdefault("XDG_STATE_HOME", f"{temporary}/state")
        for measure in MEASURES:
            measure(Path(temporary))
