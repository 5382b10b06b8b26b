"""Clients that fork, die or use asyncio, and what is left afterwards."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from subordinate import USER, subordinate_user
from support import KIDGLOVE, eventually, processes_with, require, write
from support import kidglove as cli

from kidglove import AsyncSandbox, Sandbox, SandboxError
from kidglove.backends import launch
from kidglove.core.helpers import PACKAGE_PARENT


@pytest.fixture
def nap():
    require("native")
    return f"30.{uuid.uuid4().int % 10**12}"


def sleepers(nap):
    return processes_with(f"sleep\0{nap}")


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def cgroups_of(client):
    return [group for parent in launch.cgroups().values() for group in Path(parent.path).glob(f"kidglove-{client}-*")]


def in_new_client(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "arguments",
    [{"command": bad} for bad in ([], "a\0b", b"true", [1])]
    + [{"timeout": bad} for bad in (0, -1, "soon", float("nan"))]
    + [{"env": {"A=B": ""}}, {"env": {"A": 1}}, {"stdin": 1}, {"cwd": 1}],
    ids=str,
)
def test_bad_arguments_are_refused_and_do_no_harm(sandbox, arguments):
    box = sandbox()
    with pytest.raises((TypeError, ValueError)):
        box.run(**{"command": "true"} | arguments)
    assert box.run("true").exit_code == 0


def test_a_sandbox_outlives_the_thread_that_made_it(nap):
    program = """import kidglove, threading
made = []
thread = threading.Thread(target=lambda: made.append(kidglove.Sandbox()))
thread.start(); thread.join()
print(made[0].run("sleep 0.1; echo alive").stdout)"""
    assert in_new_client(program) == "alive\n\n"


def test_a_forked_child_makes_its_own_sandbox_and_leaves_its_parents_alone(nap):
    program = """import kidglove, os, sys, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12, for this program's own fork
with kidglove.Sandbox() as box, box.start("cat") as process:
    if (child := os.fork()) == 0:
        try:
            box.run("true")
        except kidglove.SandboxError:
            print(kidglove.Sandbox().run("printf child").stdout)
        sys.exit()
    os.waitpid(child, 0)
    process.write("parent"); process.close_stdin()
    print(process.wait().stdout)"""
    assert in_new_client(program) == "child\nparent\n"


def test_commands_do_not_inherit_the_clients_ignored_or_blocked_signals(nap):
    program = """import kidglove, signal as s
for number in (s.SIGINT, s.SIGHUP, s.SIGQUIT, s.SIGTERM, s.SIGTSTP): s.signal(number, s.SIG_IGN)
s.pthread_sigmask(s.SIG_BLOCK, [s.SIGUSR1, s.SIGCHLD])
print(kidglove.Sandbox().run(["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"], timeout=5).stdout)"""
    # The C library keeps signals 32 and 33 for itself.
    assert [int(mask, 16) & 0x7FFFFFFF for mask in in_new_client(program).split()[1::2]] == [0, 0]


def test_a_sandbox_survives_more_daemons_than_it_has_descriptors(nap):
    program = """import kidglove, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
with kidglove.Sandbox() as box:
    running = []
    try:
        while len(running) < 60:
            running.append(box.start("sleep 30", pty=len(running) % 3 == 0))
    except kidglove.SandboxError as error:
        print("too many" in str(error).lower())
    for process in running:
        process.kill()
    print(box.run("printf alive").stdout)"""
    assert in_new_client(program) == "True\nalive\n"


def test_a_hundred_sandboxes_leave_nothing_behind(nap, tmp_path):
    def cycle():
        with Sandbox(tmp_path) as box:
            box.write_file("f", "x")
            box.run(["true"])
            box.start(["sleep", nap], pty=True)

    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count(), len(cgroups_of(os.getpid()))

    cycle()
    before = held()
    for _ in range(100):
        cycle()
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert not sleepers(nap)


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_killing_the_client_leaves_no_process_mount_or_cgroup(nap, project, home, backend):
    require(backend)
    script = f"(setsid sleep {nap} &); sleep {nap}"
    with subprocess.Popen([*KIDGLOVE, "run", "--backend", backend, "-c", script], cwd=project) as client:
        eventually(lambda: len(sleepers(nap)) >= 2)
        client.kill()
    eventually(lambda: not processes_with(nap) and not cgroups_of(client.pid))
    assert str(project.parent) not in Path("/proc/self/mountinfo").read_text()
    assert cli("gc", cwd=project).returncode == 0
    assert not list(home.glob(".local/state/kidglove/run/*"))


@pytest.mark.parametrize("backend", ["native", "landlock"])
@pytest.mark.parametrize("victim", ["init", "monitor"])
def test_killing_the_core_leaves_nothing_running_after_close(sandbox, nap, victim):
    box = sandbox()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, ["sleep", nap])
        init = parent_of(*eventually(lambda: sleepers(nap)))
        monitor = parent_of(init)
        os.kill(init if victim == "init" else monitor, signal.SIGKILL)
        assert sandbox().run("true").exit_code == 0
        box.close()
        with pytest.raises(SandboxError):
            running.result(20)
    eventually(lambda: not sleepers(nap))
    for group in cgroups_of(os.getpid()) if victim == "monitor" else ():
        # Without its monitor, a group waits for the `gc` that follows its client's end.
        with suppress(OSError):
            group.rmdir()


def test_fifty_async_commands_run_at_once(nap):
    async def main():
        async with AsyncSandbox() as box:
            await box.run("mkfifo gate")
            waiting = [box.run(f"exec 3<>gate; touch in{n}; read -n1 -u3; echo {n}") for n in range(50)]
            opener = box.run("until set -- in*; [ $# = 50 ]; do sleep 0.02; done; printf %50s > gate", timeout=30)
            return await asyncio.gather(*waiting, opener)

    assert [result.stdout for result in asyncio.run(main())[:50]] == [f"{n}\n" for n in range(50)]


def test_cancelling_kills_a_run_and_loses_no_streamed_output(nap):
    async def main():
        async with AsyncSandbox() as box:
            task = asyncio.create_task(box.run(f"(setsid sleep {nap} &); sleep {nap}"))
            await asyncio.to_thread(eventually, lambda: len(sleepers(nap)) == 2)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not sleepers(nap)

            process = await box.start(["cat"])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(process.output()), 0.05)
            await process.write("kept")
            await process.close_stdin()
            assert [piece async for piece in process.output()] == [("stdout", b"kept")]
            assert (await process.wait()).exit_code == 0

    asyncio.run(main())


_GIVING_UP_ROOT = """
import os, sys
from kidglove import Sandbox
home, project, user = sys.argv[1], sys.argv[2], int(sys.argv[3])
def attempt():
    with Sandbox(project) as box:
        print(box.run("touch made && cat roots").stdout or "refused")
attempt()
os.unlink(f"{project}/made")
os.setgroups([]), os.setgid(user), os.setuid(user)
os.environ["HOME"] = home
attempt()
"""


def test_a_client_that_gives_up_root_starts_nothing_more_as_root(nap):
    with subordinate_user() as user, tempfile.TemporaryDirectory() as roots_home:
        os.chown(user.project, 0, 0)
        user.project.chmod(0o777)
        write(user.project / "roots", "private").chmod(0o600)
        argv = [user.executable, "-B", "-c", _GIVING_UP_ROOT, user.home, user.project, str(USER)]
        env = {"HOME": roots_home, "PATH": "/usr/bin:/bin", "PYTHONPATH": PACKAGE_PARENT}
        assert subprocess.check_output(argv, cwd="/", env=env, text=True).split() == ["private", "refused"]
        assert (user.project / "made").stat().st_uid == USER
