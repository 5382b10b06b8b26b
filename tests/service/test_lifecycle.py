"""Creating, listing, pausing, snapshots and forks, through E2B's SDK."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    Template,
    Volume,
)
from service.serving import said
from support import eventually, processes_with


def ids(**options):
    pages, found = Sandbox.list(**options), []
    while pages.has_next:
        found += [each.sandbox_id for each in pages.next_items()]
    return found


def is_paused(box):
    return box.get_info().state == SandboxState.PAUSED


def test_info_timeout_and_kill(sdk):
    box = Sandbox.create(timeout=500, metadata={"job": "7"})
    info = box.get_info()
    assert (info.template_id, info.metadata, info.state, info.memory_mb) == ("base", {"job": "7"}, "running", 2048)
    assert info.end_at.timestamp() - time.time() == pytest.approx(500, abs=60)
    Sandbox.connect(box.sandbox_id, timeout=10)
    assert box.get_info().end_at == info.end_at
    box.set_timeout(2000.0)
    assert box.get_info().end_at.timestamp() - time.time() == pytest.approx(2000, abs=60)
    waiting = box.commands.run("sleep 100", background=True)
    assert [box.is_running(), box.kill(), box.kill(), box.is_running()] == [True, True, False, False]
    for call in (box.get_info, box.connect, box.pause, box.get_metrics, box.fork, lambda: box.set_timeout(5)):
        with pytest.raises(SandboxNotFoundException):
            call()
    for call in (waiting.wait, lambda: box.commands.run("true"), lambda: box.files.read("f"), box.commands.list):
        with pytest.raises(SandboxNotRunningException):
            call()


def test_an_expired_sandbox_is_gone_with_its_processes(box):
    marker = f"78{id(box)}"
    box.commands.run(f"setsid sleep {marker} >/dev/null 2>&1 &")
    eventually(lambda: processes_with(marker))
    box.set_timeout(0)
    eventually(lambda: not box.is_running() and not processes_with(marker))
    assert ids() == []


def test_listing_with_filters_and_pages(sdk):
    odd = {"a b&=%41": "é/+ %20"}
    made = [Sandbox.create(metadata=odd | {"n": str(n % 2)}) for n in range(4)] + [Sandbox.create("online")]
    every = [box.sandbox_id for box in made]
    made[1].pause()
    assert ids(limit=2) == every[::-1]
    assert ids(limit=1, order="asc") == every
    assert ids(query=SandboxQuery(metadata=odd | {"n": "0"})) == [every[2], every[0]]
    assert ids(query=SandboxQuery(state=[SandboxState.PAUSED])) == [every[1]]
    assert ids(query=SandboxQuery(template="online")) == [every[4]]
    assert ids(query=SandboxQuery(started_after=made[3].get_info().started_at)) == [every[4], every[3]]
    pages = Sandbox.list(limit=2)
    Sandbox.kill(pages.next_items()[-1].sandbox_id)
    assert [each.sandbox_id for each in pages.next_items()] == [every[2], every[1]]


@pytest.mark.parametrize("by", ["request", "timeout"])
def test_every_write_survives_three_pauses(sdk, by):
    box = Sandbox.create(envs={"KEPT": "yes"}, lifecycle={"on_timeout": "pause"})
    for turn in range(3):
        box.files.write(f"file{turn}", str(turn))
        box.commands.run(f"echo {turn} | tee -a ~user/log /tmp/log /etc/log; rm -f ~user/file{turn - 2}", user="root")
        if by == "request":
            assert [box.pause(), box.pause()] == [True, False]
        else:
            box.set_timeout(0)
            eventually(lambda: is_paused(box))
        assert not box.is_running()
        with pytest.raises(SandboxNotRunningException):
            box.commands.run("true")
        box.connect()
    assert said(box, "cat file* log /tmp/log /etc/log; echo $KEPT") == "12" + "0\n1\n2\n" * 3 + "yes\n"
    eventually(lambda: len(sdk.stored()) == 1)
    box.kill()
    assert sdk.stored() == []


def test_no_write_is_acknowledged_that_a_pause_leaves_out(box):
    acknowledged, going = [], threading.Barrier(3)

    def keep_writing(kind, write):
        with suppress(SandboxNotRunningException):
            for number in range(10**6):
                write(f"{kind}{number}")
                acknowledged.append(f"{kind}{number}")
                if number == 2:
                    going.wait()

    with ThreadPoolExecutor() as threads:
        by_file = threads.submit(keep_writing, "f", lambda name: box.files.write(name, "x"))
        by_command = threads.submit(keep_writing, "c", lambda name: box.commands.run(f"echo x > {name}"))
        going.wait(60)
        box.pause()
        by_file.result(), by_command.result()
    assert set(acknowledged) <= {each.name for each in box.connect().files.list(".") if each.size}


def test_use_resumes_a_sandbox_that_asked_for_it(sdk):
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.files.write("f", "kept")
    box.pause()
    assert not box.is_running()
    assert said(box, "cat f") == "kept"
    assert box.get_info().lifecycle == {"on_timeout": "pause", "auto_resume": True, "paused_retention": None}


def test_a_paused_sandbox_goes_after_its_retention(sdk, box):
    box.set_paused_retention(3600)
    box.pause()
    assert box.get_info().paused_expires_at.timestamp() - time.time() == pytest.approx(3600, abs=100)
    box.set_paused_retention(1)
    eventually(lambda: ids() == [] and sdk.stored() == [])


def test_snapshots(sdk, box):
    box.files.write("f", "first")
    plain, named = box.create_snapshot(), box.create_snapshot("ready")
    box.files.write("f", "second")
    assert box.create_snapshot("Ready").snapshot_id == named.snapshot_id == "default/ready:default"
    assert len(sdk.stored()) == 2
    assert [each.snapshot_id for each in box.list_snapshots().next_items()] == [named.snapshot_id, plain.snapshot_id]
    assert Sandbox.list_snapshots(name="ready").next_items() == [named]
    assert Sandbox.list_snapshots(sandbox_id="another").next_items() == []
    box.kill()
    copies = [Sandbox.create(name) for name in (plain.snapshot_id, named.snapshot_id, "ready")]
    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (plain, named, named)] == [True, True, False]
    assert [copy.files.read("f") for copy in copies] == ["first", "second", "second"]
    assert sdk.stored() == []
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create("ready")


def test_forks_share_the_past_and_not_the_future(sdk):
    box = Sandbox.create(envs={"KEPT": "yes"})
    box.files.write("f", "shared")
    one, two = box.fork(count=2)
    one.files.write("f", "changed")
    assert [said(each, "cat f; echo $KEPT") for each in (box, one, two)] == [
        "sharedyes\n",
        "changedyes\n",
        "sharedyes\n",
    ]
    assert sdk.stored() == []


def test_metrics(box):
    box.commands.run("head -c 5M /dev/zero > f; python3 -c 'sum(range(3 * 10**6))'")
    hog = "import time; data = b'x' * (40 << 20); print(flush=True); time.sleep(100)"
    next(iter(box.commands.run(f'python3 -c "{hog}"', background=True)))
    [sample] = box.get_metrics()
    assert 40 << 20 < sample.mem_used < 200 << 20 < sample.mem_total == 2 << 30
    assert 5 << 20 <= sample.disk_used < 6 << 20
    assert 0 < sample.cpu_used_pct <= 100
    assert box.get_metrics(end=sample.timestamp.replace(year=2001)) == []


def test_fifty_claims_at_once_get_fifty_sandboxes(sdk):
    def claim(number):
        box = Sandbox.create()
        return box, said(box, f"echo {number} >> mine; cat mine")

    with ThreadPoolExecutor(50) as threads:
        claimed = list(threads.map(claim, range(50)))
        assert len({box.sandbox_id for box, _ in claimed}) == 50
        assert [output for _, output in claimed] == [f"{number}\n" for number in range(50)]
        assert all(threads.map(lambda each: each[0].kill(), claimed))


def test_a_repeated_create_makes_one_sandbox(sdk):
    first, second = (Sandbox.create(idempotency_key="once") for _ in range(2))
    assert ids() == [first.sandbox_id] == [second.sandbox_id]
    with pytest.raises(SandboxException, match="another request"):
        Sandbox.create(idempotency_key="once", timeout=9)


def test_a_template_brings_its_setup_and_policy(sdk):
    box = Sandbox.create("online")
    assert said(box, "echo more >> made; cat made /etc/made; echo $FROM_TEMPLATE") == "prepared\nmore\nprepared\nyes\n"
    with pytest.raises(SandboxException, match="denied running") as raised:
        box.commands.run("shred made")
    assert raised.value.exit_code == 126
    with pytest.raises(SandboxException, match=r"this server has base, .*online"):
        Sandbox.create("absent")


def test_a_request_can_lower_a_templates_limits_and_not_raise_them(sdk):
    box = Sandbox.create("online", memory_mb=100, cpu_count=1)
    assert (box.get_info().memory_mb, box.get_info().cpu_count) == (100, 1)
    assert box.connect(on_resume={"memory_mb": 200}).get_info().memory_mb == 100, "while it runs"
    box.pause()
    for widen in (
        lambda: Sandbox.create("online", memory_mb=257),
        lambda: Sandbox.create(cpu_count=10**5),
        lambda: box.connect(on_resume={"memory_mb": 257}),
    ):
        with pytest.raises(SandboxException, match="cannot widen"):
            widen()
    assert box.connect(on_resume={"memory_mb": 200}).get_info().memory_mb == 200


def test_what_is_not_supported_says_so(sdk):
    for call in (
        Volume.list,
        lambda: Template.get_tags("base"),
        lambda: Sandbox.create("base", mcp={"time": {}}),
        lambda: Sandbox.create(network={"rules": {"a.test": [{"transform": {"headers": {"A": "b"}}}]}}),
    ):
        with pytest.raises(Exception, match="kidglove does not support"):
            call()
    for path in ("/sandboxes/metrics", "/v2/sandboxes/any/logs"):
        assert sdk.request("GET", path, "default").status_code == 501
    assert ids() == []
