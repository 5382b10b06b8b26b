"""Pools: who gets which sandbox, what it holds, and what is left afterwards."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from sandbox.pools import output
from support import eventually, require

from kidglove import AsyncPool, KidgloveError, Policy, PolicyError, Pool, Sandbox, SandboxError, Snapshot
from kidglove.backends import launch
from kidglove.sandbox import local_pool
from kidglove.sandbox.pool_template import Template
from kidglove.storage.layers import snapshots


@pytest.fixture(autouse=True)
def _native(home):
    require("native")


def inits():
    """This process's living ones: its grandchildren that lead a PID namespace."""
    parents, leaders = {}, []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            status = dict(line.partition(":")[::2] for line in (entry / "status").read_text().splitlines())
            parents[int(entry.name)] = int(status["PPid"])
            if status["NSpid"].endswith("\t1") and "zombie" not in status["State"] and int(status["NoNewPrivs"]):
                leaders.append(int(entry.name))
    return {leader for leader in leaders if parents.get(parents[leader]) == os.getpid()}


def queue_up(threads, pool, work):
    before = len(pool._pool._waiting)
    future = threads.submit(work)
    eventually(lambda: len(pool._pool._waiting) > before)
    return future


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_sandbox_is_claimed_once_and_the_bound_holds(backend):
    require(backend)
    held, counts = set(), []

    def use(number):
        with pool.claim(30) as box:
            held.add(number)
            counts.append(len(held))
            seen = box.run(f"ls -A; touch by{number}").stdout
            held.remove(number)
        return seen

    with Pool(policy=Policy(backend=backend), size=2, max_size=3) as pool, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(24))) == [""] * 24
    assert max(counts) <= 3


def test_a_full_pool_serves_callers_in_order_and_times_out():
    served = []

    def use(number):
        with pool.claim():
            served.append(number)

    with ThreadPoolExecutor(5) as threads, Pool(size=1) as pool:
        with pool.claim():
            for timeout in (0, "20ms"):
                with pytest.raises(TimeoutError, match="max_size"):
                    pool.claim(timeout)
            eventually(lambda: not pool._pool._waiting)
            waiting = [queue_up(threads, pool, lambda number=number: use(number)) for number in range(5)]
        for future in waiting:
            future.result(20)
    assert served == [0, 1, 2, 3, 4]


def test_dropping_a_sandbox_frees_its_slot_and_closing_twice_frees_only_one():
    with Pool(size=1) as pool:
        pool.claim()
        box = pool.claim(20)
        box.close()
        with pool.claim(20):
            box.close()
            with pytest.raises(TimeoutError):
                pool.claim(0.2)


def test_it_grows_with_claims_and_shrinks_again(monkeypatch):
    with Pool(size=1, max_size=4) as pool:
        for box in [pool.claim(20) for _ in range(4)]:
            box.close()
        eventually(lambda: pool.ready == 4)
        monkeypatch.setattr(local_pool, "MEMORY", 0)
        eventually(lambda: pool.ready == 1)


def test_a_peak_is_remembered_for_a_while():
    wishes, wanted = local_pool.Sizing(2, 10), []
    for in_use, now in ((0, 100), (3, 101), (50, 102), (0, 103), (0, 120), (1, 140), (0, 160)):
        wishes.note(in_use, now)
        wanted.append(wishes.wanted)
    assert wanted == [2, 5, 10, 10, 10, 3, 2]


@pytest.mark.parametrize("is_claimed_at_once", [True, False])
def test_dead_sandboxes_are_replaced_and_never_handed_out(is_claimed_at_once):
    others = inits()
    with Pool(size=3) as pool:
        eventually(lambda: pool.ready == 3)
        victims = inits() - others
        for init in victims:
            os.kill(init, signal.SIGKILL)
        eventually(lambda: not inits() & victims)
        if not is_claimed_at_once:
            eventually(lambda: len(inits() - others) == 3)
        assert [output(pool, "echo alive") for _ in range(4)] == ["alive\n"] * 4


def test_a_stopped_template_is_started_again():
    with Pool(setup="echo kept > f", size=0, max_size=1) as pool:
        pool._pool._template._anchor.runtime.stop("its guard failed")
        assert output(pool, "cat f") == "kept\n"


def test_no_old_sandbox_is_handed_out_after_an_update():
    current, is_done = [0], threading.Event()

    def keep_claiming():
        while not is_done.is_set():
            at_least = current[0]
            assert int(output(pool, "echo ${V:-0}")) >= at_least

    with Pool(size=5) as pool, pool.claim() as old, ThreadPoolExecutor(2) as threads:
        claimers = [threads.submit(keep_claiming) for _ in range(2)]
        try:
            for version in range(1, 6):
                pool.update(policy=Policy(env={"set": {"V": str(version)}}))
                current[0] = version
                assert output(pool, "echo $V") == f"{version}\n"
            with pytest.raises(SandboxError, match="exit code 1"):
                pool.update(policy=None, setup="false")
        finally:
            is_done.set()
        for claimer in claimers:
            claimer.result()
        assert (output(pool, "echo $V"), old.run("echo ${V:-0}").stdout) == ("5\n", "0\n")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"size": 0}, ValueError, "max_size"),
        ({"size": 3, "max_size": 2}, ValueError, "max_size"),
        ({"size": 10**6}, ValueError, "10,000"),
        ({"size": True}, TypeError, "whole number"),
        ({"policy": {}}, TypeError, "must be a Policy"),
        ({"setup": [1]}, TypeError, "a command"),
        ({"setup": ["true", r"printf 'no \033[2J luck' >&2; exit 3"]}, SandboxError, "2 ended with exit code 3\n  no "),
        ({"workspace": "/no/such/folder"}, PolicyError, "not a folder"),
        ({"snapshot": "absent"}, KidgloveError, "no snapshot"),
        ({"setup": "true", "policy": Policy(sandbox="danger-full-access")}, PolicyError, "gvisor or microvm"),
    ],
)
def test_a_bad_template_fails_in_the_constructor(arguments, error, words):
    before = inits()
    with pytest.raises(error, match=words) as raised:
        Pool(**arguments)
    assert "\033" not in str(raised.value)
    assert inits() <= before


def test_a_lasting_failure_reaches_callers_and_the_pool_recovers(outside):
    with Pool(policy=Policy(filesystem={"write": [str(outside)]}), size=0, max_size=2) as pool:
        moved = outside.rename(outside.with_name("moved"))
        with pytest.raises(PolicyError, match=r"cannot start a sandbox.*does not exist"):
            pool.claim(20)
        moved.rename(outside)
        assert output(pool, f"cat {outside}/f") == "keep"


def test_a_passing_failure_reaches_nobody(monkeypatch):
    failures = [OSError("out of memory")] * 2

    def start(template, real=Template.start):
        if failures:
            raise failures.pop()
        return real(template)

    monkeypatch.setattr(Template, "start", start)
    with Pool(size=1) as pool:
        assert output(pool, "echo served") == "served\n"


def test_failures_are_tried_again_ever_more_slowly():
    backoff, pauses = local_pool.Backoff(), []
    for _ in range(8):
        now = backoff.until
        told = [backoff.note_failure(now) for _ in range(4)]
        pauses.append((round(backoff.until - now, 2), any(told)))
    assert pauses == [(0.05, False), (0.1, False), *((pause, True) for pause in (0.2, 0.4, 0.8, 1.6, 2, 2))]


def test_closing_wakes_waiters_and_leaves_claimed_sandboxes_running():
    with ThreadPoolExecutor(1) as threads, Pool(setup="echo kept > f", size=1) as pool, pool.claim() as box:
        waiting = queue_up(threads, pool, pool.claim)
        pool.close()
        for late in (lambda: waiting.result(20), pool.claim, pool.update):
            with pytest.raises(SandboxError, match="the pool is closed"):
                late()
        box.reset()
        assert box.read_file("f") == b"kept\n"


def test_a_forked_child_is_refused_and_an_unclosed_pool_ends_with_its_client(home):
    program = """import kidglove, os, sys
pool = kidglove.Pool(setup="echo parent > f", size=8)
box = pool.claim()
if (child := os.fork()) == 0:
    try:
        pool.claim()
    except kidglove.SandboxError as error:
        print("after forking" in str(error))
    sys.exit()
os.waitpid(child, 0)
print(pool.claim().run("cat f").stdout)"""
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("True\nparent\n\n", "")
    assert not list(home.glob(".local/state/kidglove/run/*"))


def test_cancelled_claims_take_no_slot():
    async def main():
        async with AsyncPool(size=2) as pool:
            for steps in range(24):  # so that they are cancelled at every stage
                task = asyncio.create_task(pool.claim())
                for _ in range(steps % 8):
                    await asyncio.sleep(steps // 8 / 1000)
                task.cancel()
                (outcome,) = await asyncio.gather(task, return_exceptions=True)
                if not isinstance(outcome, asyncio.CancelledError):
                    await outcome.close()
            await pool.update(setup="echo new > f")
            await asyncio.to_thread(eventually, lambda: pool.ready == 2)
            async with pool.claim(0) as one, await pool.claim(0):
                assert await one.read_file("f") == b"new\n"
                with pytest.raises(TimeoutError, match="max_size"):
                    await pool.claim(0.02)
                waiting = asyncio.gather(pool.claim(), return_exceptions=True)
                await pool.close()
                assert [str(error) for error in await waiting] == ["the pool is closed"]

    asyncio.run(main())


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_pool_leaves_nothing_behind(project, home, is_closed):
    def use(claims):
        pool = Pool(project, setup="touch f", size=4)
        for _ in range(claims):
            output(pool, "touch g")
        pool.update()
        if is_closed:
            pool.close()

    def held():
        gc.collect()
        snapshots.collect()
        groups = [
            each for top in launch.cgroups().values() for each in Path(top.path).glob(f"kidglove-{os.getpid()}-*")
        ]
        kept = [*home.glob(".local/state/kidglove/run/*"), *snapshots.Store().identities(), *Snapshot.list()]
        return len(os.listdir("/proc/self/fd")), threading.active_count(), len(groups), len(inits()), len(kept)

    with Sandbox(project, review=True) as box:  # starts what a process keeps for all its sandboxes
        box.snapshot()
    del box
    before = held()
    use(30)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
