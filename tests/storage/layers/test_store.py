"""Names, lifetimes and damage."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, kidglove, write

from kidglove import KidgloveError, Snapshot
from kidglove.policy.paths import state_folder
from kidglove.storage.layers.snapshots import collect, images_in_use, take

TAKE = """
import os, pickle, sys
from kidglove.storage.layers.snapshots import *
snapshot = take({"tmp": Source(os.open(".", os.O_PATH))}, None, workspace=None, image=None)
"""


@pytest.fixture
def source(source):
    return write(source / "f", "content").parent


def top(snapshot):
    return Path(snapshot._layers("tmp")[0])


def test_layers_are_shared_and_go_with_their_last_snapshot(snap, source, stored):
    first = snap(source)
    second = snap(source, first)
    assert second._layers("tmp")[1:] == first._layers("tmp") and second.size == 14
    del first
    eventually(lambda: stored() == (1, 2))
    del second
    eventually(lambda: stored() == (0, 0))


def test_a_thousand_snapshots_share_one_descriptor(snap, source, stored):
    first = snap(source)
    before = len(os.listdir("/proc/self/fd"))
    many = [take({}, first, workspace=None, image=None) for _ in range(1000)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert (collect(), stored()) == (0, (1001, 1))
    del many
    collect()
    assert stored() == (1, 1)


def test_another_process_holds_it_until_it_is_killed(source, stored):
    code = f"{TAKE}sys.stdout.buffer.write(pickle.dumps(snapshot)); sys.stdout.flush(); input()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=source, stdin=-1, stdout=-1) as other:
        ours = pickle.load(other.stdout)
        assert (top(ours) / "f").read_text() == "content"
        pickled = pickle.dumps(ours)
        del ours
        assert (collect(), stored()) == (0, (1, 1))
        other.kill()
    assert (collect(), stored()) == (1, (0, 0))
    with pytest.raises(KidgloveError, match="there is no snapshot"):
        pickle.loads(pickled)


@pytest.mark.parametrize("dropper", ["parent", "child"])
def test_after_a_fork_each_process_holds_it_for_itself(source, stored, dropper):
    code = f"""{TAKE}
layer, (reading, writing) = snapshot._layers("tmp")[0], os.pipe()
child = os.fork()
if bool(child) == {dropper == "parent"}:
    del snapshot
    collect()
    os.write(writing, b".")
else:
    os.read(reading, 1)
    print(os.listdir(layer))
if child:
    os.waitpid(child, 0)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)
    assert (done.stdout, done.stderr, stored()) == ("['f']\n", "", (0, 0))


@pytest.mark.parametrize("step", ["link", "rename", "replace"])
def test_a_kill_while_one_is_taken_leaves_nothing_after_collection(source, stored, step):
    code = f"import os; real = os.{step}\ndef last(*a):\n  step != 'replace' and real(*a); os.kill(os.getpid(), 9)\n"
    done = subprocess.run([sys.executable, "-c", f"{code}step = {step!r}; os.{step} = last{TAKE}"], cwd=source)
    assert done.returncode == -9 and stored()[0] == 1
    assert (Snapshot.list(), collect(), stored()) == ([], 1, (0, 0))


def test_collecting_never_takes_what_is_being_made(snap, source):
    def generations(_):
        snapshot = None
        for _ in range(25):
            snapshot = snap(source, snapshot)
            collect()
        return {Path(layer, "f").read_text() for layer in snapshot._layers("tmp")}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generations, range(4))) == [{"content"}] * 4


def test_a_named_one_stays_until_removed_and_until_its_users_are_done(snap, source, stored):
    identity = snap(source, name="first", image="abc", workspace="/project").id
    assert (collect(), images_in_use()) == (0, {"abc"})
    user = Snapshot.get("first")
    assert [user] == Snapshot.list() == [Snapshot.get(identity)] and user._workspace == "/project"
    with pytest.raises(KidgloveError, match="already"):
        snap(source, name="first")
    user.save("second")
    assert [each.name for each in Snapshot.list()] == ["second"]
    Snapshot.get("second").remove()
    collect()
    assert Snapshot.list() == [] and (top(user) / "f").read_text() == "content"
    del user
    assert (images_in_use(), stored()) == (set(), (0, 0))


@pytest.mark.parametrize("name", ["", "..", "a/b", "-x", "a b", "é", "a" * 129, "0123456789abcdef", "\x1b[2J", 5])
def test_bad_names_are_refused(snap, source, stored, name):
    with pytest.raises(KidgloveError, match="cannot name") as refusal:
        snap(source, name=name)
    assert str(refusal.value).isprintable() and stored() == (0, 0)
    with pytest.raises(KidgloveError, match="there is no snapshot"):
        Snapshot.get(name)


def flip_a_bit(tree):
    status = (tree / "f").stat()
    os.utime(write(tree / "f", "cOntent"), ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "content": flip_a_bit,
    "cut": lambda tree: os.truncate(tree / "f", 2),
    "lost": lambda tree: (tree / "f").unlink(),
    "added": lambda tree: write(tree / "g", ""),
    "mode": lambda tree: (tree / "f").chmod(0o777),
    "layer": lambda tree: shutil.rmtree(tree.parent),
    "seal": lambda tree: (tree.parent / "seal").unlink(),
    "record": lambda tree: os.truncate(next(tree.parents[2].glob("snapshots/*/manifest")), 60),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_snapshot_is_refused_and_can_be_removed(snap, source, stored, damage):
    DAMAGE[damage](top(snap(source, name="kept")))
    with pytest.raises(KidgloveError, match="damaged"):
        Snapshot.get("kept")
    with pytest.raises(KidgloveError, match="damaged"):
        top(Snapshot.get("kept") if damage == "record" else Snapshot.list()[0])
    assert kidglove("snapshot", "rm", "kept", cwd=source).returncode == 0
    collect()
    assert stored() == (0, 0)


def test_a_store_restored_without_hard_links_loses_nothing(snap, source):
    snap(source, name="kept")
    collect()
    pin = next(Path(state_folder("store")).glob("2/layers/*/pin"))
    pin.unlink()
    pin.touch()
    snap(source, Snapshot.get("kept"))
    collect()
    assert (top(Snapshot.get("kept")) / "f").read_text() == "content"


def test_a_version_1_store_opens():
    root = Path(state_folder("store", "2"))
    file = write(root / "layers/00000000000000bb/tree/f", "content")
    file.chmod(0o644)
    file.parent.chmod(0o755)
    os.utime(file, (1, 1))
    write(root / "layers/00000000000000bb/seal", "a8d7bcc1fc8713fbbdf97aec19cf515b854b5e3d2b5b4451afc4bce5655a11ac")
    write(
        root / "snapshots/00000000000000aa/manifest",
        'd908fb019b05446f56b675a19beebc9a\n{"created": 5.0, "workspace": "/project", "needs_workspace": false, '
        '"image": null, "parts": {"tmp": [["00000000000000bb", 1, 7]]}}',
    )
    (root / "names").mkdir()
    (root / "names/old").symlink_to("00000000000000aa")
    old = Snapshot.get("old")
    assert (old.created, old.size, old._workspace, top(old)) == (5.0, 7, "/project", file.parent)


def test_the_command_lists_exports_imports_and_removes(snap, source, tmp_path):
    def run(*arguments):
        return kidglove("snapshot", *arguments, cwd=tmp_path)

    snap(source, name="first", workspace="/pro\x1bject")
    assert run("export", "first", "copy.snapshot").returncode == 0
    assert run("import", "copy.snapshot").stderr == "kidglove: imported copy\n"
    assert "already" in run("import", "copy.snapshot", "--name", "first").stderr
    listing = run("ls").stdout
    assert sorted(line.split()[0] for line in listing.splitlines()) == ["NAME", "copy", "first"]
    assert "/pro\\x1bject" in listing and "a workspace that you name" in listing
    removal = run("rm", "first", "absent", "copy")
    assert removal.returncode == 125 and "no snapshot 'absent'" in removal.stderr
    assert Snapshot.list() == []
    for wrong in ([], ["import", "absent"], ["import", "source"], ["export", "first", "file"]):
        assert (done := run(*wrong)).returncode == 125 and done.stderr.count("\n") == 1
