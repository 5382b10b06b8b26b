"""`make soak`: one client does mixed work for ten minutes, and fails if anything hangs, goes wrong or keeps growing."""

import argparse
import asyncio
import faulthandler
import os
import random
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from faults import census
from faults.workload import SECRET, Scene, finish, unique
from network.servers import Server, Site
from support import attempted

from kidglove import AsyncSandbox, BashTool, Pool, Sandbox, Snapshot
from kidglove.policy.paths import state_folder
from kidglove.storage.layers import privileged

_HANG = 120  # seconds for one piece of work
_SAMPLES = 40
_SLACK = {"client's KiB": 2048, "helpers' KiB": 4096}  # allocators keep some of what is freed


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024


def measure(lasting):
    helpers, memory, descriptors = census.descendants(os.getpid()), 0, 0
    for pid in helpers:
        with suppress(OSError):
            memory += resident(pid)
            descriptors += os.stat(f"/proc/{pid}/fd").st_size  # their number, from Linux 6.2 on
    return {
        "client's descriptors": census.descriptors(),
        "client's threads": threading.active_count(),
        "client's KiB": resident(os.getpid()),
        "processes": len(helpers),
        "helpers' descriptors": descriptors,
        "helpers' KiB": memory,
        "cgroups": len(census.cgroups_of(os.getpid())),
        "mounts inside": len(lasting.read_file("/proc/self/mountinfo").splitlines()),
        "stored files": sum(len(folders + files) for _, folders, files in os.walk(state_folder())),
    }


def growth(samples):
    """The first quarter warms up. What is always higher in the last quarter than ever in the second has grown."""
    quarter = len(samples) // 4
    early = {name: max(each[name] for each in samples[quarter : 2 * quarter]) for name in samples[0]}
    late = {name: min(each[name] for each in samples[-quarter:]) for name in samples[0]}
    return {name: (early[name], late[name]) for name in early if late[name] > early[name] + _SLACK.get(name, 0)}


class Work:
    def __init__(self, scene, lasting_scene, lasting, pool, tool, url):
        self._scene, self._lasting_scene, self._lasting = scene, lasting_scene, lasting
        self._pool, self._tool, self._url = pool, tool, url
        self.kinds = [getattr(self, name) for name in dir(self) if name.startswith("do_")]

    def do_a_fresh_sandbox(self):
        assert finish(self._scene.directly())

    def do_snapshots(self):
        name = unique()
        assert finish(self._scene.in_review(name, str))
        Snapshot.get(name).remove()

    def do_a_claim(self):
        with self._pool.claim(_HANG) as box:
            assert box.run("ls; touch used; ls").stdout == "used\n"

    def do_a_shell_call(self):
        word = unique()
        assert self._tool.run(f"x={word}; (echo $x)").stdout == f"{word}\n"

    def do_a_request(self):
        assert self._lasting.run(["curl", "-s", self._url]).stdout == "hello"

    def do_a_timeout(self):
        assert self._lasting.run("(setsid sleep 60 &); sleep 60", timeout=0.02).limit == "timeout"

    def do_a_terminal(self):
        assert self._lasting.start("seq 2000", pty=True).wait().stdout.endswith("2000\r\n")

    def do_a_save_by_rename(self):
        secret = self._lasting_scene.work / "deep/er/.env"
        secret.with_name("draft").write_text(secret.read_text())
        secret.with_name("draft").replace(secret)
        shown = attempted(self._lasting, "cat deep/er/.env").stdout
        assert "=" in shown and SECRET not in shown

    def do_async_commands(self):
        async def several():
            async with AsyncSandbox() as box:
                return await asyncio.gather(*(box.run(["echo", str(number)]) for number in range(4)))

        assert [int(result.stdout) for result in asyncio.run(several())] == [0, 1, 2, 3]


def soak(top, seconds, share):
    allowed, forbidden = Server(Site), Server(Site)
    scene, lasting_scene = (Scene(top / name, allowed.port, forbidden.port).furnish() for name in ("fresh", "lasting"))
    chance, samples, count = random.Random(1), [], 0
    with (
        Sandbox(lasting_scene.work, lasting_scene.policy) as lasting,
        Pool(size=2) as pool,
        Sandbox() as shell,
        BashTool(shell) as tool,
    ):
        work = Work(scene, lasting_scene, lasting, pool, tool, allowed.url("127.0.0.1"))
        began = time.monotonic()
        while len(samples) < _SAMPLES:
            faulthandler.dump_traceback_later(_HANG, exit=True)
            started = time.monotonic()
            chance.choice(work.kinds)()
            count += 1
            allowed.seen.clear()
            faulthandler.dump_traceback_later(
                _HANG + (rest := (time.monotonic() - started) * (1 / share - 1)), exit=True
            )
            time.sleep(rest)
            if time.monotonic() - began > seconds * (len(samples) + 1) / _SAMPLES:
                samples.append(measure(lasting))
                print(f"{count} done: {samples[-1]}", flush=True)
    for each in (scene, lasting_scene):
        each.assert_unharmed()
    assert forbidden.accepted == 0 and census.sessions() == census.cgroups_of(os.getpid()) == []
    return growth(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--share", type=float, default=0.2, help="of the time in which it works rather than rests")
    options = parser.parse_args()
    top = Path(tempfile.mkdtemp(prefix="kidglove-soak-"))
    (top / "home").mkdir()
    os.environ.update(HOME=str(top / "home"), XDG_STATE_HOME=str(top / "state"), PATH="/usr/local/bin:/usr/bin:/bin")
    grown = soak(top, options.seconds, options.share)
    privileged.remove(str(top))
    sys.exit(f"grown, from and to: {grown}" if grown else print("nothing grew"))


if __name__ == "__main__":
    main()
