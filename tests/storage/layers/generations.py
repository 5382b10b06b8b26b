"""Run in a user and mount namespace: the same random changes to an overlay of snapshots and to a plain folder."""

import ctypes
import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path

from kidglove.storage.layers import privileged
from kidglove.storage.layers.snapshots import Snapshot, Source, collect, flatten, take

libc = ctypes.CDLL(None, use_errno=True)
chance = random.Random(1)


@contextmanager
def mounted(layers):
    for folder in ("upper", "work", "view"):
        privileged.remove(folder)
        os.mkdir(folder)
    options = f"userxattr,lowerdir={':'.join([*layers, 'base'])},upperdir=upper,workdir=work"
    assert libc.mount(b"overlay", b"view", b"overlay", 0, options.encode()) == 0, os.strerror(ctypes.get_errno())
    yield Path("view")
    assert libc.umount(b"view") == 0


def contents(folder):
    """A whiteout that showed in a listing would fail here."""
    return {
        path.name: (path.lstat().st_mode, contents(path) if path.is_dir() else path.read_text())
        for path in folder.iterdir()
    }


def change(path, action, text):
    try:
        if action in ("remove", "replace") and path.is_dir():
            shutil.rmtree(path)
        elif action in ("remove", "replace"):
            path.unlink()
        if action in ("folder", "replace"):
            path.mkdir(parents=True)
        elif action == "append":
            with path.open("a") as file:
                file.write(text)
        elif action == "mode":
            path.chmod(path.stat().st_mode ^ 0o010)
    except (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError):
        pass


# In memory, because unmounting an overlay flushes the whole of the disk beneath its writable layer.
assert libc.mount(b"tmpfs", os.getcwdb(), b"tmpfs", 0, None) == 0
os.chdir(os.getcwd())
for name in "abc":
    for inner in "ab":
        Path("base", name, inner).mkdir(parents=True)
        Path("base", name, inner, "c").write_text("base")
model = Path(shutil.copytree("base", "model"))

snapshot, earlier = None, []
for generation in range(300):
    with mounted(snapshot._layers("workspace") if snapshot else ()) as view:
        assert contents(view) == contents(model), generation
        for _ in range(4):
            path = "/".join(chance.choices("abcd", k=chance.choice([1, 2, 2, 2, 3, 3, 3, 3])))
            action = chance.choice(["append", "append", "append", "folder", "folder", "remove", "replace", "mode"])
            for top in (view, model):
                change(top / path, action, f"{generation} ")
        upper = os.open("upper", os.O_PATH)
        snapshot = take({"workspace": Source(upper)}, snapshot, workspace=None, image=None)
        os.close(upper)
    assert len(snapshot._layers("workspace")) <= 16
    if generation % 25 == 24:
        earlier.append((snapshot, contents(model)))

collect()
for kept, expected in earlier:
    privileged.remove("flat")
    os.mkdir("flat")
    flatten(kept, "workspace", "flat")
    kept.export("file")
    loaded = Snapshot.load("file")
    for layers in (kept._layers("workspace"), ["flat"], loaded._layers("workspace")):
        with mounted(layers) as view:
            assert contents(view) == expected
