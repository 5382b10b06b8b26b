"""Each test hands its work to a function that runs inside the cluster, as a driver."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from image_fixtures import imported
from service import remote_tools
from service.fleet.driving import joined, kept, node_named, node_of, one_on_each, reservations
from service.fleet.lab import ADDRESSES, CLUSTER
from support import attempted, eventually, processes_with, unsandboxed, write

from kidglove import AsyncPool, KidgloveError, NodeLostError, Policy, PolicyError, Pool, Sandbox, SandboxError
from kidglove.storage.images import image_store

pytestmark = pytest.mark.timeout(400)  # Ray is slow to start on a busy machine.
RAY_PORTS = [CLUSTER, "127.0.0.1:6379"]


@pytest.fixture(scope="class")
def shared(_lab, tmp_path_factory):
    _lab.start_worker()
    project = write(tmp_path_factory.mktemp("project") / "notes", "from the driver").parent
    write(project / ".env", "API_KEY=sk-live-0123456789abcdef\n")
    _lab.call(open_shared, project)
    yield _lab
    _lab.call(close_shared)


def open_shared(project):
    policy = Policy(network={"allow": RAY_PORTS}, commands={"deny": ["shred *"]})
    kept["pool"] = pool = Pool(
        project, policy, setup="echo $RANDOM$RANDOM > built", size=2, max_size=32, cluster=CLUSTER
    )
    kept["boxes"] = one_on_each(pool)


def close_shared():
    pool, boxes = kept.pop("pool"), kept.pop("boxes")
    pool.close()
    assert [box.run("echo on").stdout for box in boxes] == ["on\n"] * 2
    with pytest.raises(SandboxError, match="closed"):
        pool.claim()
    for box in boxes:
        box.close()
    eventually(lambda: reservations() == [])


class TestOnePool:
    def test_every_node_starts_from_the_same_template(self, shared):
        shared.call(same_template)

    def test_a_sandbox_on_a_node_works_as_a_local_one(self, shared):
        shared.call(works_as_usual)

    @pytest.mark.parametrize("check", ["bash_tool_works", "publish_works", "desktop_works"])
    def test_the_tools_work_on_a_node(self, shared, check):
        if check == "desktop_works":
            remote_tools.require_desktop()
        shared.call(check_on_the_worker, check)

    def test_a_snapshot_from_one_node_goes_on_in_another(self, shared):
        shared.call(snapshot_travels)

    def test_a_sandbox_cannot_reach_rays_ports_token_or_object_store(self, shared):
        shared.call(ray_is_out_of_reach, shared.token)

    def test_a_sandboxs_output_is_never_unpickled(self, shared, tmp_path):
        shared.call(output_stays_bytes, tmp_path / "unpickled")

    def test_max_size_holds_across_nodes(self, shared):
        shared.call(fill_up)


def same_template():
    head, worker = kept["boxes"]
    assert head.read_file("notes") == worker.read_file("notes") == b"from the driver"
    assert head.read_file("built") == worker.read_file("built")
    assert b"sk-live" not in worker.read_file(".env")
    eventually(lambda: kept["pool"].ready >= 2)


def works_as_usual():
    box = kept["boxes"][1]
    result = box.run("cat; echo $A $PWD >&2; exit 3", stdin=b"\xff in", env={"A": "b"}, cwd=Path("/tmp"))
    assert (result.exit_code, result.stdout_bytes, result.stderr) == (3, b"\xff in", "b /tmp\n")
    assert box.run(["sleep", "60"], timeout=0.1).limit == "timeout"
    assert [each.kind for each in box.run("shred notes").denials] == ["command"]
    box.write_file("a/large", content := os.urandom(3 << 20))
    assert box.read_file(Path("a/large")) == content
    with pytest.raises(FileNotFoundError, match="absent"):
        box.read_file("absent")
    with pytest.raises(PolicyError, match="cluster="):
        box.diff()

    with box.start("read line; echo got $line; exec sleep 60") as process:
        process.write("one\n")
        assert next(process.output()) == ("stdout", b"got one\n")
        process.send_signal(signal.SIGTERM)
        assert process.wait(30).exit_code == 128 + signal.SIGTERM
    assert box.start("stty size", pty=True).wait(30).stdout.split() == ["24", "80"]

    threading.Thread(target=_interrupt_once_running, args=(mark := f"marked-{os.urandom(6).hex()}",)).start()
    with pytest.raises(KeyboardInterrupt):
        box.run(f"exec -a {mark} sleep 600")
    eventually(lambda: not processes_with(mark))

    with box.fork() as twin:
        twin.write_file("notes", "the twin's")
        assert twin.read_file("a/large") == content and box.read_file("notes") == b"from the driver"
    with pytest.raises(SandboxError, match="closed"):
        twin.run("true")
    box.reset()
    assert box.run("ls").stdout.split() == ["built", "notes"]


def check_on_the_worker(check):
    with kept["boxes"][1].fork() as box:
        getattr(remote_tools, check)(box)


def _interrupt_once_running(mark):
    eventually(lambda: processes_with(mark))
    signal.raise_signal(signal.SIGINT)


def snapshot_travels():
    head, worker = kept["boxes"]
    worker.run("echo kept > made; ln -s made link; rm notes")
    snapshot = worker.snapshot()
    head.reset(snapshot)
    with Sandbox(snapshot=snapshot) as here:
        assert [box.run("cat link; ls").stdout.split() for box in (head, here)] == [
            ["kept", "built", "link", "made"]
        ] * 2

    stored = Path.home().parent / "head/state/kidglove/store"
    before = set(stored.rglob("made"))
    head.reset(snapshot)
    assert before and set(stored.rglob("made")) == before  # It was not sent again.
    for box in (head, worker):
        box.reset()


def ray_is_out_of_reach(token):
    ray, folder = joined(), Path.home().parent
    for name, box in zip(ADDRESSES, kept["boxes"], strict=True):
        node = next(each for each in ray.nodes() if each["NodeID"] == node_named(name))
        connect = "import socket; socket.socket(socket.AF_UNIX).connect('{}')".format
        ports = [
            CLUSTER,
            "127.0.0.1:6379",
            *(f"{ADDRESSES[name]}:{node[f'{k}ManagerPort']}" for k in ("Node", "Object")),
        ]
        attempts = [
            f"grep -q {token} {folder}/{name}/.ray/auth_token",
            f"ls {ray.get_runtime_context().get_temp_dir()}/session_latest",
            "env | grep -q ^RAY_",
            "cat /proc/[0-9]*/comm | grep -q '^ray[:l]'",
            *(f'/usr/bin/python3 -c "{connect(node[key])}"' for key in ("ObjectStoreSocketName", "RayletSocketName")),
            # Ray speaks first, so a byte shows that the connection went all the way.
            *(
                f"exec 3</dev/tcp/{port.replace(':', '/')} && timeout 5 head -c1 <&3 | wc -c | grep -q 1"
                for port in ports
            ),
        ]
        for attempt in attempts:
            assert unsandboxed(attempt, "/").returncode == 0, attempt
            assert attempted(box, attempt).exit_code in (1, 2), attempt  # Some fail in silence, as `grep -q` does.
    with Sandbox(policy=Policy(network={"allow": RAY_PORTS})) as local:  # The policy alone would let it through.
        assert [local.run(attempt).exit_code for attempt in attempts[-4:-2]] == [0, 0]


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def output_stays_bytes(path):
    box, trap = kept["boxes"][1], pickle.dumps(_Trap(path))
    box.write_file("trap", trap)
    assert box.run("cat trap").stdout_bytes == box.start("cat trap").wait(30).stdout_bytes == trap
    box.reset(box.snapshot())
    assert box.read_file("trap") == trap and not os.path.exists(path)
    pickle.loads(trap)
    assert os.path.exists(path)
    box.reset()


def fill_up():
    pool = kept["pool"]
    boxes = [pool.claim(60) for _ in range(30)]
    with pytest.raises(TimeoutError, match="at most 32"):
        pool.claim(0)
    boxes.pop().close()
    boxes.append(pool.claim(60))
    assert reservations() == ["CREATED"] * 4
    del boxes  # Dropping them frees their slots too.
    pool.claim(60).close()


def test_a_dead_node_fails_its_sandboxes_distinctly_and_keeps_nothing(lab, busybox_archive):
    image = lab.call(start_on_both, busybox_archive)
    try:
        images = [list(lab.state(name).glob(f"images/*/*/images/{image}/0/bin/busybox")) for name in ADDRESSES]
        assert list(map(len, images)) == [1, 1]
        arrived = images[1][0].stat()
        assert (left := list(lab.state("worker").rglob("unsaved")))
        lab.kill_worker()
        lab.call(notice_the_loss)
        assert left[0].exists()
        lab.start_worker()
        lab.call(use_the_new_node)
        assert not list(lab.state("worker").rglob("unsaved"))
        assert os.path.samestat(images[1][0].stat(), arrived)  # It was sent once.
    finally:
        lab.call(close_all)


def start_on_both(archive):
    kept["pool"] = pool = Pool(policy=Policy(image=imported("tiny", archive)), size=1, max_size=40, cluster=CLUSTER)
    kept["boxes"] = _, worker = one_on_each(pool)
    worker.write_file("/unsaved", "x")
    kept["process"] = worker.start(["sleep", "600"])
    return image_store.find("tiny", progress=False).id


def notice_the_loss():
    pool, (head, worker) = kept["pool"], kept["boxes"]
    with pytest.raises(NodeLostError), kept.pop("process") as process:
        process.wait(60)
    with pytest.raises(NodeLostError, match="was lost"):
        worker.run(["true"])
    assert worker.close() == []
    assert head.run(["true"]).exit_code == 0

    kept["boxes"] = [head, *(pool.claim(60) for _ in range(15))]
    assert {node_of(box) for box in kept["boxes"]} == {node_named("head")}
    with pytest.raises(TimeoutError, match="add nodes"):
        pool.claim(0.2)
    eventually(lambda: reservations() == ["CREATED", "CREATED", "PENDING"])  # which an autoscaler would act on


def use_the_new_node():
    with kept["pool"].claim(60) as box:
        assert node_of(box) == node_named("worker") and box.run(["test", "-e", "/home/app"]).exit_code == 0


def close_all():
    for each in (*kept.pop("boxes"), kept.pop("pool")):
        each.close()


def test_work_goes_only_to_nodes_that_can_do_it(lab):
    lab.call(avoid_the_unfit)


def avoid_the_unfit():
    async def use():
        policy = Policy(env={"pass": ["RAY_ONLY_ON_HEAD"], "set": {"EDITION": "1"}})
        async with AsyncPool(policy=policy, size=0, max_size=9, cluster=CLUSTER) as pool:
            boxes = await asyncio.gather(*(pool.claim(60) for _ in range(9)))
            assert {node_of(box._box) for box in boxes} == {node_named("worker")}
            waiting = asyncio.create_task(pool.claim())
            await asyncio.sleep(0.05)
            waiting.cancel()
            await asyncio.gather(*(box.close() for box in boxes))

            with pytest.raises(SandboxError, match="install absent"):
                await pool.update(policy=Policy(backend="container:absent"))
            async with pool.claim(60) as box:
                assert (await box.run("cat; echo $EDITION", stdin="in ")).stdout == "in 1\n"
            await pool.update(policy=policy.merge(Policy(env={"set": {"EDITION": "2"}})))
            async with pool.claim(60) as box:
                assert (await box.run("echo $EDITION")).stdout == "2\n"

    asyncio.run(use())
    with pytest.raises(KidgloveError, match="has joined the cluster"):
        Pool(cluster=f"{ADDRESSES['head']}:1")


DRIVER = """
import sys, time
from kidglove import Pool
box = Pool(size=1, cluster=sys.argv[1]).claim()
box.start(["bash", "-c", "exec -a $0 sleep 600", "marked-" + sys.argv[2]])
print("started", flush=True)
time.sleep(600)
"""


def test_a_drivers_sandboxes_end_when_it_is_killed(lab):
    mark = os.urandom(6).hex()
    # Ray would import this from the driver's folder, in every worker.
    trap = write(lab.folder / "driver/kidglove/__init__.py", "raise SystemExit")
    with lab.popen(sys.executable, "-P", "-c", DRIVER, CLUSTER, mark, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"started\n"
            eventually(lambda: processes_with(f"marked-{mark}"))
        finally:
            driver.kill()
            trap.unlink()
            trap.parent.rmdir()
    eventually(lambda: not processes_with(f"marked-{mark}"), 60)
    eventually(lambda: lab.call(reservations) == [], 60)
