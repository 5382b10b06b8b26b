"""Two Ray nodes, each in its own network namespace, joined by a veth pair and with no route out.

Ray asks a cloud's metadata address and the resolver about itself, so it is never started anywhere else. Each node also
has its own home, state folder, host name and mounts. Everything ends when the process that made the `Lab` does.

Run as a program, this file is one of the processes inside: `head`, `worker` or `driver`.
"""

import importlib.util
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

ADDRESSES = {"head": "10.213.0.1", "worker": "10.213.0.2"}
CLUSTER = f"{ADDRESSES['head']}:6379"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_IS_ROOT = os.geteuid() == 0


class Lab:
    """Each node has one processor. `settings` are Ray's own, for the head."""

    def __init__(self, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="kg-", dir="/var/tmp"))  # short, for Ray's sockets
        self.token = secrets.token_hex(32)
        self._settings = {f"RAY_{name}": str(value) for name, value in settings.items()}
        self._driver = None
        self._has_worker = False
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        )
        for name in (*ADDRESSES, "driver"):
            (self.folder / name / ".ray").mkdir(0o700, parents=True)
            (self.folder / name / ".ray/auth_token").touch(0o600)
            (self.folder / name / ".ray/auth_token").write_text(self.token)
            (self.folder / name / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def __enter__(self):
        as_user = [] if _IS_ROOT else ["--map-current-user", "--keep-caps"]
        argv = ["unshare", *as_user, "--net", "--mount", "--uts", sys.executable, __file__, "head", self.folder]
        self._head = _talking(argv, self.variables("head") | self._settings)
        try:
            assert self._head.stdout.readline() == "ready\n", "the namespaces could not be made"
            self.start_worker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._head.stdin.close()
        self._head.wait()
        if self._driver:
            self._driver.wait()
        for name in (*ADDRESSES, "driver"):
            if self.state(name).exists():
                clear = "import sys; from kidglove.sandbox.garbage import collect_garbage; collect_garbage()\n"
                clear += "from kidglove.storage.layers.privileged import remove; remove(sys.argv[1])"
                subprocess.run([sys.executable, "-c", clear, self.state(name)], env=self.variables(name))
        shutil.rmtree(self.folder, ignore_errors=True)

    def variables(self, name):
        return _variables(self.folder / name)

    def state(self, name):
        return self.folder / name / "state/kidglove"

    def start_worker(self):
        if not self._has_worker:
            self._tell("start")
        self._has_worker = True

    def kill_worker(self):
        """All of its processes at one instant, as when a machine loses power."""
        self._tell("kill")
        self._has_worker = False

    def inside(self, *argv):
        """The command line that runs a program on the head node."""
        as_user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        enter = ["nsenter", "--target", str(self._head.pid), *as_user, "--net", "--mount", "--uts"]
        return [*enter, f"--wdns={self.folder / 'driver'}", *map(str, argv)]

    def popen(self, *argv, variables=(), **options):
        return subprocess.Popen(self.inside(*argv), env=self.variables("driver") | dict(variables), **options)

    def call(self, function, *arguments):
        """Run a module's function in one long-lived driver on the head node. JSON goes in and comes out."""
        if self._driver is None:
            self._driver = _talking(self.inside(sys.executable, __file__, "driver"), self.variables("driver"))
        request = [function.__code__.co_filename, function.__name__, arguments, sys.path]
        try:
            print(json.dumps(request, default=str), file=self._driver.stdin, flush=True)
            failure, value = json.loads(self._driver.stdout.readline())
        except BaseException:
            self._driver.kill()
            self._driver = None
            raise
        assert not failure, failure
        return value

    def _tell(self, order):
        print(order, file=self._head.stdin, flush=True)
        assert self._head.stdout.readline() == "ready\n"


def _variables(home):
    return {
        "PATH": f"{_PATH}:/usr/sbin:/sbin",
        "LANG": "C.UTF-8",
        "HOME": str(home),
        "XDG_STATE_HOME": f"{home}/state",
        "RAY_TMPDIR": str(home.parent),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        f"RAY_ONLY_ON_{home.name.upper()}": "1",  # for tests that need the nodes to differ
    } | {name: os.environ[name] for name in ("PYTHONDONTWRITEBYTECODE",) if name in os.environ}


def _talking(argv, variables):
    # In a session of its own, so that Ctrl-C leaves it alive to tidy up.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(argv, env=variables, text=True, start_new_session=True, **pipes)


def _shell(script):
    subprocess.run(["sh", "-ec", script], check=True, stdin=subprocess.DEVNULL)


def _ray_start(folder, name, *more):
    interfaces = {line.partition(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]}
    routes = [line.split()[1] for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    assert name in interfaces and len(routes) == 1 and routes != ["00000000"], "this network has a way out"
    plain = [] if _IS_ROOT else ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
    argv = [*plain, sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={ADDRESSES[name]}"]
    argv += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000", "--disable-usage-stats"]
    variables = os.environ if name == "head" else _variables(folder / name)
    with open(folder / f"{name}.log", "a") as log:
        quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        argv += ["--include-log-monitor=false", *more]
        return subprocess.Popen(argv, env=variables, cwd=folder / name, **quiet)


def _end(is_chosen):
    """Stop each process that is chosen, and only then kill them, so that none can report on another's death."""
    stopped = set()
    while found := {pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if is_chosen(pid)} - stopped:
        stopped |= found
        _signal(found, signal.SIGSTOP)
    _signal(stopped, signal.SIGKILL)


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _lives_here(pid):
    """Whether it, or a process above it, is in this node's network namespace."""
    if pid == os.getpid():
        return False
    with suppress(OSError):
        while pid > 1:
            with suppress(PermissionError):
                if os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                    return True
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def _serve(actions):
    """Do as told until the input ends."""
    print("ready", flush=True)
    for line in sys.stdin:
        actions[line.strip()]()
        print("ready", flush=True)


def _be_head(folder):
    worker = _talking(["unshare", "--net", "--mount", "--uts", sys.executable, __file__, "worker", folder], None)
    worker.stdout.readline()
    _shell(f"ip link add head type veth peer name worker netns {worker.pid}")
    _settle(folder, "head")

    def passed_on(order):
        print(order, file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "ready\n"

    try:
        passed_on("settle")
        _ray_start(folder, "head", "--head", "--port=6379", "--include-dashboard=false", "--no-monitor")
        _serve({"start": lambda: passed_on("start"), "kill": lambda: passed_on("kill")})
    finally:
        worker.stdin.close()
        worker.wait()
        _end(_lives_here)


def _be_worker(folder):
    def start():
        for _ in range(600):  # Ray's own retries are slow.
            with suppress(OSError), socket.create_connection(CLUSTER.split(":")):
                break
            time.sleep(0.1)
        for _ in range(3):  # Ray gives a node 30 seconds to start, which a busy machine can miss.
            if _ray_start(folder, "worker", f"--address={CLUSTER}").wait() == 0:
                return
            _end(_lives_here)
        sys.exit((folder / "worker.log").read_text() + (folder / "head.log").read_text())

    try:
        _serve({"settle": lambda: _settle(folder, "worker"), "start": start, "kill": lambda: _end(_lives_here)})
    finally:
        _end(_lives_here)


def _settle(folder, name):
    _shell(f"""ip link set lo up; ip address add {ADDRESSES[name]}/30 dev {name}; ip link set {name} up
        hostname {name}; mount --no-mtab -t tmpfs tmpfs /dev/shm
        mount --no-mtab --bind {folder}/resolv.conf /etc/resolv.conf
        mount --no-mtab --bind {folder}/hosts /etc/hosts""")


@cache
def _module(path):
    spec = importlib.util.spec_from_file_location(f"inside_{Path(path).stem}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _be_driver():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background ignores it.
    for line in sys.stdin:
        path, name, arguments, folders = json.loads(line)
        sys.path += [folder for folder in folders if folder not in sys.path]
        try:
            answer = None, getattr(_module(path), name)(*arguments)
        except BaseException:
            answer = traceback.format_exc(), None
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "driver":
        _be_driver()
    else:
        {"head": _be_head, "worker": _be_worker}[sys.argv[1]](Path(sys.argv[2]))
