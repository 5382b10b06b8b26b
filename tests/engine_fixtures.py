"""A Docker daemon and a Podman of the tests' own, which share nothing with any that the machine has."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support import missing

from kidglove.backends.container import engines
from kidglove.backends.nested import installed
from kidglove.host.sessions import remove_tree

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Whatever they make outside their folder lands in memory that ends with the namespace.
PRIVATE = "mount -t tmpfs none /run"
CONTAINERD = """version = 2
root = "{0}/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]
"""


class Unavailable(Exception):
    pass


@pytest.fixture(scope="session")
def engine():
    """`engine("container:docker")` starts it once for the whole run, and returns its client."""
    with ExitStack() as stack:
        clients = {}

        def start(backend):
            name = backend.partition(":")[2]
            if name == "docker" and os.geteuid() != 0:
                pytest.skip("only root can start a Docker daemon")
            try:
                clients[name] = clients.get(name) or stack.enter_context(private(name))
            except Unavailable as error:
                missing(str(error))
            return clients[name]

        yield start


@contextmanager
def private(name):
    """Yields the path of a client that reaches only this engine. Until the end, it is the one that kidglove finds."""
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="kidglove-engine-", dir="/var/tmp"))
        stack.callback(remove_tree, str(folder))
        stack.callback(_remove_cgroups, folder.name)
        client = {"docker": _docker, "podman": _podman}[name](folder, stack)
        found = engines.installed
        stack.callback(setattr, engines, "installed", found)
        engines.installed = lambda program: client if program == name else found(program)
        yield client


def _docker(folder, stack):
    if os.geteuid() != 0 or not installed("runc"):
        raise Unavailable("a Docker daemon needs root and runc")
    programs = _unpacked_docker()
    host = f"unix://{folder}/docker.sock"
    (folder / "containerd.toml").write_text(CONTAINERD.format(folder))
    (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": f"{folder}/key.json"}))
    script = f"""{PRIVATE}
        containerd --config containerd.toml &
        until test -S /run/containerd/containerd.sock; do sleep 0.05; done
        dockerd --config-file daemon.json --containerd /run/containerd/containerd.sock --host {host} \\
            --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \\
            --data-root {folder}/data --cgroup-parent {folder.name} --exec-opt native.cgroupdriver=cgroupfs &
        read _"""
    path = f"{programs}/usr/bin:{programs}/usr/sbin:{SYSTEM_PATH}"
    _unshare(stack, folder, ["--net", "--pid", "--fork", "--mount-proc"], script, path)
    client = _script(folder / "docker", f"DOCKER_HOST={host} exec {programs}/usr/bin/docker")
    deadline = time.monotonic() + 90
    while subprocess.run([client, "version"], capture_output=True, env={}).returncode:
        if time.monotonic() > deadline:
            raise Unavailable(f"dockerd did not start: {(folder / 'log').read_text()[-1000:]}")
        time.sleep(0.2)
    before = os.environ.get("DOCKER_HOST")
    stack.callback(lambda: os.environ.update(DOCKER_HOST=before) if before else os.environ.pop("DOCKER_HOST", None))
    os.environ["DOCKER_HOST"] = host
    return client


def _podman(folder, stack):
    if not (installed("podman") and installed("runc")):
        raise Unavailable("podman and runc")
    settings = folder / "containers.conf"
    parent = ""
    settings.write_text('[containers]\ncgroups = "no-conmon"\n[engine]\nlock_type = "file"\n')
    words = f"""{installed("podman")} --root {folder}/root --runroot {folder}/run --tmpdir {folder}/tmp \\
        --network-config-dir {folder}/networks --storage-driver vfs --runtime runc --cgroup-manager cgroupfs \\
        --events-backend none"""
    if os.geteuid() == 0:
        process = _unshare(stack, folder, [], f"{PRIVATE}; touch ready; read _", SYSTEM_PATH)
        while not (folder / "ready").exists() and process.poll() is None:
            time.sleep(0.01)
        words = f"nsenter --target {process.pid} --mount {words}"
        parent = f"--cgroups=no-conmon --cgroup-parent={folder.name}"
    else:
        stack.callback(_end_pause, folder)
    with_parent = f"""for word; do
        shift; set -- "$@" "$word"; if [ "$word" = run ] && [ -z "$seen" ]; then seen=1; set -- "$@" {parent}; fi
    done"""
    variables = f"HOME={folder} XDG_RUNTIME_DIR={folder} CONTAINERS_CONF={settings} PATH={SYSTEM_PATH}"
    return _script(folder / "podman", f"{with_parent}\n{variables} exec {words}")


def _unshare(stack, folder, namespaces, script, path):
    """The script ends when its input does, and so when this process does."""
    with open(folder / "log", "wb") as log:
        argv = ["unshare", "--mount", *namespaces, "sh", "-ec", script]
        process = subprocess.Popen(argv, cwd=folder, env={"PATH": path}, stdin=subprocess.PIPE, stdout=log, stderr=log)
    stack.callback(process.communicate)
    return process


def _script(path, start):
    path.write_text(f'#!/bin/sh\n{start} "$@"\n')
    path.chmod(0o755)
    return str(path)


def _end_pause(folder):
    """Without root, Podman leaves a process that holds its namespaces."""
    for file in (*folder.glob("libpod/tmp/pause.pid"), *folder.glob("tmp/pause.pid")):
        with suppress(ProcessLookupError):
            os.kill(int(file.read_text()), signal.SIGKILL)


def _remove_cgroups(name):
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for top in (controllers.removeprefix("name="), "unified"):
            for group, _, _ in os.walk(f"/sys/fs/cgroup/{top}{own}/{name}", topdown=False):
                with suppress(OSError):
                    os.rmdir(group)


def _unpacked_docker():
    """Installing Debian's packages would start a daemon on the machine."""
    cache = Path(os.environ.get("KIDGLOVE_TEST_CACHE") or Path(__file__).parents[1] / "build" / "test-cache")
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "docker.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "docker").exists():
            if not shutil.which("apt-get"):
                raise Unavailable("Docker is unpacked from Debian's packages")
            with tempfile.TemporaryDirectory(dir=cache) as draft:
                script = "apt-get download docker.io containerd; for each in *.deb; do dpkg -x $each all; done"
                done = subprocess.run(["sh", "-ec", script], cwd=draft, capture_output=True, text=True)
                if done.returncode:
                    raise Unavailable(f"Docker could not be unpacked: {done.stderr[-500:]}")
                Path(draft, "all").rename(cache / "docker")
    return cache / "docker"
