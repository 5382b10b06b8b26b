"""`kidglove serve`, through E2B's own SDK on loopback."""

import hashlib
import io
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness import GB, KIDGLOVE, field, medians, ms, report, tree_memory

import kidglove

KEY = "e2b_" + os.urandom(20).hex()
MIB = 1 << 20


def sdk(url):
    """The SDK's Sandbox, and the options for a server. Without them all it would turn to E2B's own address."""
    os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_DOMAIN="localhost", E2B_API_KEY=KEY)
    from e2b import Sandbox

    return Sandbox, {"api_url": url, "sandbox_url": url, "domain": "localhost", "api_key": KEY}


@contextmanager
def serving(scratch):
    log = scratch / "service.log"
    variables = os.environ | {"KIDGLOVE_API_KEY": KEY}
    with (
        log.open("w") as file,
        subprocess.Popen([KIDGLOVE, "serve", "--port", "0"], env=variables, stderr=file) as server,
    ):
        try:
            while not (lines := [line for line in log.read_text().split("\n")[:-1] if '"listening"' in line]):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield json.loads(lines[0])["url"], server.pid
        finally:
            server.terminate()


@contextmanager
def doing_nothing():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("idle_service.py")], stdout=subprocess.PIPE
    ) as idle:
        try:
            yield f"http://127.0.0.1:{int(idle.stdout.readline())}"
        finally:
            idle.terminate()


def first_result(url):
    sandbox, options = sdk(url)

    def work():
        box = sandbox.create(**options)
        assert box.commands.run("printf hello").stdout == "hello"
        return lambda: (box.kill(), time.sleep(0.1))  # for the pool to fill again

    return work


def own_first_result(url):
    os.environ["KIDGLOVE_API_KEY"] = KEY

    def work():
        box = kidglove.Sandbox(server=url)
        assert box.run("printf hello").stdout == "hello"
        return lambda: (box.close(), time.sleep(0.1))

    return work


def service_start(scratch):
    with serving(scratch) as (url, _), doing_nothing() as idle:
        took = medians(40, ours=first_result(url), idle=first_result(idle), own=own_first_result(url))
    peer = f"{ms(took['idle'])}, a server that does nothing"
    report("E2B's SDK: create to first result", ms(took["ours"]), peer, took["ours"] / took["idle"], at_most=3)
    report("the same", ms(took["ours"]), "about 150 ms, E2B's published start, not run", took["ours"] / 0.15)
    report("Sandbox(server=): create to first result", ms(took["own"]), peer, took["own"] / took["idle"])


def service_crowd(scratch, count=300, clients=50):
    """Any error ends the measure."""
    with serving(scratch) as (url, _), ThreadPoolExecutor(clients) as crowd:
        sandbox, options = sdk(url)
        before = tree_memory()

        def create(number):
            box = sandbox.create(timeout=3600, **options)
            box.files.write("number", str(number))
            return box

        def ask(box):
            started = time.perf_counter()
            return box.commands.run("cat number").stdout, time.perf_counter() - started

        started = time.perf_counter()
        boxes = list(crowd.map(create, range(count)))
        answers, waits = zip(*crowd.map(ask, boxes), strict=True)
        took = time.perf_counter() - started
        live = sum(crowd.map(lambda box: box.is_running(), boxes))
        each = (tree_memory() - before) / count
        assert all(crowd.map(lambda box: box.kill(), boxes))
    right = sum(answer == str(number) for number, answer in enumerate(answers))
    ours = f"{live} live, {right} right answers, no error, in {took:.1f} s"
    ours += f"; {ms(statistics.median(waits))} a command, {each / MIB:.1f} MiB each"
    report(
        f"{clients} clients create and use sandboxes", ours, f"{count} asked for", min(live, right) / count, at_least=1
    )


class Noise(io.RawIOBase):
    """A file that is made as it is read."""

    def __init__(self, size):
        self._left, self._block, self.digest = size, os.urandom(MIB), hashlib.sha256()

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = self._block[: min(len(buffer), self._left)]
        buffer[: len(piece)] = piece
        self._left -= len(piece)
        self.digest.update(piece)
        return len(piece)


def service_transfer(scratch):
    with serving(scratch) as (url, pid):
        sandbox, options = sdk(url)
        box = sandbox.create(timeout=3600, **options)

        def there_and_back(size):
            sent, received, started = Noise(size), hashlib.sha256(), time.perf_counter()
            box.files.write("file", sent, request_timeout=0)
            half_way = time.perf_counter()
            for piece in box.files.read("file", format="stream", request_timeout=0):
                received.update(piece)
            assert received.digest() == sent.digest.digest()
            speeds = (
                f"{size / (half_way - started) / 1e6:.0f} MB/s up, {size / (time.perf_counter() - half_way) / 1e6:.0f}"
            )
            return field(pid, "status", "VmHWM:") * 1024, f"{speeds} down"

        (small, _), (large, speeds) = there_and_back(GB // 100), there_and_back(GB)
        box.kill()
    ours, peer = f"{large / MIB:.0f} MiB; {speeds}", f"{small / MIB:.0f} MiB for 10 MB"
    report("the server's peak memory, 1 GB up and down", ours, peer, large / small, at_most=1.2)


MEASURES = [service_start, service_crowd, service_transfer]
