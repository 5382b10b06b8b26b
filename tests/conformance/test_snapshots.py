"""Snapshot, reset and fork."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from subordinate import subordinate_user
from support import eventually, kidglove, on_host, processes_in, require, write

from kidglove import AsyncSandbox, KidgloveError, Policy, PolicyError, Sandbox, Snapshot

pytestmark = pytest.mark.needs("layers")
once = pytest.mark.without("native-old-host", "container", "gvisor", "microvm")  # They share the same layers.

PLACES = '. "$HOME" /tmp /var/tmp ${SHM:-/dev/shm}'
SHOW = f"for place in {PLACES}; do cat $place/mark 2>/dev/null || echo -; done"
LIST = "find . -path ./.git -prune -o -printf '%p %y %m %l\\n' | sort; cat a.txt"


@pytest.fixture
def start(backend):
    require(backend)
    own_shm = backend == "gvisor"  # which is part of its memory, and not of its files
    policy = Policy(backend=backend, env={"set": {"SHM": "/tmp"} if own_shm else {}})
    with ExitStack() as stack:
        yield lambda *workspace, **options: stack.enter_context(Sandbox(*workspace, policy=policy, **options))


def out(box, script):
    result = box.run(script)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def mark(box, text):
    out(box, f"for place in {PLACES}; do echo {text} > $place/mark; done")


def marks(box):
    return out(box, SHOW).split()


def stored_files(home):
    """Each file in the store once, however many names it has."""
    store = home / ".local/state/kidglove/store"
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(store) for name in names)
    return {status.st_ino: status for status in map(os.lstat, paths)}.values()


def test_reset_restores_every_writable_place(start):
    box = start()
    mark(box, "first")
    first = box.snapshot()
    mark(box, "second")
    second = box.snapshot()
    for snapshot, expected in ((first, "first"), (second, "second"), (None, "-"), (first, "first")):
        box.reset(snapshot)
        assert marks(box) == [expected] * 5
        mark(box, "spoiled")


@once
def test_resets_leave_no_old_layer_on_disk(start, home):
    def layers():
        return list(home.glob(".local/state/kidglove/run/*/workspace"))

    box = start()
    mark(box, "base")
    base = box.snapshot()
    for _ in range(4):
        box.reset(base)
        out(box, "mkdir junk; touch junk/{1..200}")
    eventually(lambda: len(layers()) == 1)
    box.reset(base)
    box.close()
    assert layers() == []


def test_a_plain_reset_goes_back_to_the_snapshot_that_it_started_from(start):
    box = start()
    mark(box, "start")
    child = start(snapshot=box.snapshot())
    box.close()
    mark(child, "later")
    child.reset(child.snapshot())
    child.reset()
    assert marks(child) == ["start"] * 5


def test_reset_ends_every_process_and_a_snapshot_ends_none(start):
    marker = f"1000.{int.from_bytes(os.urandom(4))}"
    box = start()
    box.start(f"setsid sleep {marker} & trap '' TERM HUP; while :; do echo >> /tmp/ticks; sleep 0.01; done")
    eventually(lambda: processes_in(box, f"sleep\0{marker}"))
    snapshot = box.snapshot()
    ticks = out(box, "cat /tmp/ticks | wc -l")
    eventually(lambda: out(box, "wc -l < /tmp/ticks") != ticks)
    with box.fork() as fork:
        assert "sleep" not in out(fork, "cat /proc/[0-9]*/comm; :")  # A helper of init may be ending.
    box.reset(snapshot)
    assert processes_in(box, marker) == []


def test_a_snapshot_is_of_one_moment(start):
    box = start()
    out(box, "mkdir many; touch many/{1..300}; echo 0 | tee a > /tmp/z")
    box.start("for ((n = 1; ; n++)); do echo $n >> a; echo $n >> /tmp/z; done")
    eventually(lambda: int(out(box, "wc -l < a")) > 10)
    box.reset(box.snapshot())
    first, second = map(int, out(box, "wc -l < a; wc -l < /tmp/z").split())
    assert first - second in (0, 1)


def test_forks_share_no_writes_and_no_randomness(start):
    box = start()
    mark(box, "parent")
    with box.fork() as one, box.fork() as other:
        mark(one, "one")
        assert (marks(box), marks(other)) == (["parent"] * 5, ["parent"] * 5)
        mark(box, "changed")
        box.close()
        assert (marks(one), marks(other)) == (["one"] * 5, ["parent"] * 5)
        draw = "echo $RANDOM$RANDOM$RANDOM; head -c 16 /dev/urandom | od -An -tx8 | tr -d ' '"
        drawn = out(one, draw).split() + out(other, draw).split()
        one.reset()
        assert len({*drawn, *out(one, draw).split()}) == 6


def test_changes_to_a_reviewed_folder_survive_and_the_host_is_untouched(start, project, backend):
    for path in ("gone", "folder/old", "mode"):
        write(project / path, "host")
    on_the_host = on_host(LIST, project)
    box = start(project, review=True)
    original = out(box, LIST)
    out(box, "rm -r gone folder; mkdir folder; touch folder/new $'odd\\nname'; chmod 700 mode; echo more >> a.txt")
    out(box, "ln -s /etc/passwd link; touch closed; chmod 0 closed" + "; mkfifo pipe" * (backend != "gvisor"))
    changed, snapshot = out(box, LIST), box.snapshot()
    box.reset()
    assert out(box, LIST) == original != changed
    box.reset(snapshot)
    assert out(box, LIST) == out(start(snapshot=snapshot), LIST) == changed
    assert on_host(LIST, project) == on_the_host


def test_a_masked_file_is_in_no_snapshot_and_stays_masked(start, project, home):
    write(project / ".env", "TOKEN=canary-in-env\n")
    box = start(project, review=True)
    out(box, "cat .env > copy || true; echo canary-in-work > work")
    box.reset(box.snapshot("kept"))
    assert out(box, "cat .env copy") == "TOKEN=\n" * 2
    assert on_host("grep -rho 'canary-in-[a-z]*' .local/state/kidglove/store", home) == "canary-in-work\n"


def test_the_mode_of_the_top_folder_and_its_being_empty_are_kept(start):
    box = start()
    out(box, "touch f; chmod 750 .")
    box.reset(box.snapshot())
    assert out(box, "stat -c %a . /tmp; rm f").split() == ["750", "1777"]
    box.reset(box.snapshot())
    assert out(box, "ls -A") == ""


@once
def test_a_folder_that_is_written_directly_has_no_snapshots(start, project):
    box = start(project)
    for action in (box.snapshot, box.reset, box.fork):
        with pytest.raises(PolicyError, match="review"):
            action()
    assert out(box, "cat a.txt") == "hello\n"


@once
def test_a_snapshot_of_another_base_is_refused_and_nothing_is_lost(start, project):
    box = start()
    mark(box, "kept")
    for wrong in (start(project, review=True).snapshot(), "absent"):
        with pytest.raises(KidgloveError):
            box.reset(wrong)
    assert marks(box) == ["kept"] * 5


@once
def test_a_snapshot_stores_only_what_changed(start, project, home):
    write(project / "base", os.urandom(4 << 20))
    box = start(project, review=True)
    out(box, "head -c 2M /dev/urandom > large")
    kept = [box.snapshot()]
    for number in range(20):
        box.reset(kept[-1])
        out(box, f"echo > small{number}")
        kept.append(box.snapshot())
    assert 2 << 20 <= sum(status.st_size for status in stored_files(home)) < 3 << 20


@once
def test_hundreds_of_generations_do_not_reach_the_depth_limit(start):
    """The kernel's limit is 500 layers, and their paths must fit in a page, which some 200 would not."""
    box = start()
    for generation in range(200):
        out(box, f"echo {generation} >> log; touch f{generation}; rm -f f{generation - 2}")
        box.reset(box.snapshot())
    assert out(box, "ls; cat log").split() == ["f198", "f199", "log", *map(str, range(200))]


def test_a_named_snapshot_outlives_its_process_and_its_removal_harms_no_sandbox(start, home):
    code = "from kidglove import *\nwith Sandbox() as box: box.run('echo kept > f'); box.snapshot('named')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert [each.name for each in Snapshot.list()] == ["named"]
    box = start(snapshot="named")
    assert kidglove("snapshot", "rm", "named", cwd=home).returncode == kidglove("gc", cwd=home).returncode == 0
    box.reset()
    assert out(box, "cat f") == "kept\n" and Snapshot.list() == []


@once
def test_an_unnamed_snapshot_is_cleared_away_even_after_a_kill(start, home):
    def is_stored():
        return any(status.st_size == 12345 for status in stored_files(home))

    code = "with Sandbox() as box: box.write_file('f', bytes(12345)); kept = box.snapshot(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", f"import os; from kidglove import Sandbox\n{code}"])
    assert is_stored()
    assert kidglove("gc", cwd=home).returncode == 0 and not is_stored()


@once
def test_closed_sandboxes_let_go_of_their_snapshots(backend, home):
    require(backend)
    with Sandbox() as box:
        box.write_file("f", "content")
        with box.fork() as fork:
            original = fork.snapshot()
            fork.reset(pickle.loads(pickle.dumps(original)))
            del original
    eventually(lambda: not os.listdir(home / ".local/state/kidglove/store/2/layers"))


def test_an_exported_snapshot_starts_elsewhere_and_a_spoiled_one_is_refused(start, tmp_path, monkeypatch):
    box = start()
    mark(box, "sent")
    box.snapshot().export(tmp_path / "file")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other state"))
    whole = (tmp_path / "file").read_bytes()
    for spoiled in (whole[:-1], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        with pytest.raises(KidgloveError, match=r"cut off|altered"):
            Snapshot.load(write(tmp_path / "spoiled", spoiled), "copy")
    received = start(snapshot=Snapshot.load(tmp_path / "file", "copy"))
    assert marks(received) == ["sent"] * 5
    mark(received, "writable")


def test_an_imported_snapshot_sits_only_on_a_folder_that_the_caller_names(start, project, tmp_path):
    box = start(project, review=True)
    out(box, "echo more >> a.txt")
    box.snapshot().export(tmp_path / "file")
    loaded = Snapshot.load(tmp_path / "file")
    with pytest.raises(PolicyError, match="workspace"):
        start(snapshot=loaded)
    copy = shutil.copytree(project, tmp_path / "copy")
    assert out(start(copy, snapshot=loaded), "echo last >> a.txt; cat a.txt") == "hello\nmore\nlast\n"
    assert (copy / "a.txt").read_text() == "hello\n"


@once
def test_the_asynchronous_sandbox_does_the_same(backend):
    async def main():
        async with AsyncSandbox() as box:
            await box.write_file("f", "kept")
            snapshot = await box.snapshot()
            await box.reset()
            assert (await box.run("ls")).stdout == ""
            await box.reset(snapshot)
            async with await box.fork() as fork:
                return await fork.read_file("f")

    require(backend)
    assert asyncio.run(main()) == b"kept"


@once
def test_a_user_with_subordinate_ids_keeps_owning_its_files(backend):
    code = """from kidglove import Sandbox
for options in ({}, {"workspace": ".", "review": True}):
    with Sandbox(**options) as box:
        box.run("mkdir d; echo one > d/f; chmod 0 d")
        with box.fork() as fork:
            print(fork.run("chmod 700 d && echo two >> d/f && test -O d/f && cat d/f").stdout)"""
    with subordinate_user() as user:
        assert user.python(code).split() == ["one", "two"] * 2
