"""What a snapshot keeps, whichever way its files travel."""

import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import IS_ROOT, write

from kidglove import KidgloveError, Snapshot
from kidglove.storage.layers import privileged
from kidglove.storage.layers.snapshot_store import LONGEST_CHAIN, how_many_to_merge
from kidglove.storage.layers.snapshots import flatten, import_folder
from kidglove.storage.layers.walk import walk

TERABYTE = 1 << 40


@pytest.fixture(params=["taken", "flattened", "exported"])
def copied(request, snap, tmp_path):
    """`copied(folder)` is the folder's copy after that journey."""
    kept = []

    def copied(folder):
        kept.append(snap(folder))
        if request.param == "flattened":
            (tmp_path / "flat").mkdir()
            flatten(kept[-1], "tmp", str(tmp_path / "flat"))
            return tmp_path / "flat"
        if request.param == "exported":
            kept[-1].export(tmp_path / "file")
            kept.append(Snapshot.load(tmp_path / "file"))
        return Path(kept[-1]._layers("tmp")[0])

    return copied


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def facts(folder):
    found = {}
    for name in names(folder):
        status = os.lstat(path := folder / name)
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[name] = (status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_nlink, content)
    return found


def test_every_kind_of_file_is_kept(copied, source, outside):
    for name in ("new\nline", "-rf", "é" * 127, os.fsdecode(b"\xff\xfe"), " ", ".wh.plain", "d/e/f", "a\\b"):
        write(source / name, os.fsencode(name))
    write(source / "large", os.urandom(3 << 20)).chmod(0o751)
    os.utime(write(source / "old", ""), ns=(0, -1_500_000_001))
    os.link(source / "large", source / "d" / "again")
    (source / "out").symlink_to(outside)
    (source / "dangling").symlink_to(os.fsdecode(b"../\xff"))
    os.mkfifo(source / "pipe")
    (source / "d").chmod(0o1750)
    os.setxattr(source / "large", "user.a=b%3D", b"\0\xff\n")
    if IS_ROOT:
        os.chown(source / "d/e", 33, 44)
        os.lchown(source / "out", 55, 66)
    copy = copied(source)
    assert facts(copy) == facts(source)
    assert (copy / "large").samefile(copy / "d/again") and not (copy / "large").samefile(source / "large")
    assert os.getxattr(copy / "large", "user.a=b%3D") == b"\0\xff\n"


def test_whiteouts_and_opaque_folders_are_kept_and_other_overlay_marks_dropped(copied, source):
    os.mknod(source / "gone", stat.S_IFCHR, 0)
    (source / "fresh").mkdir()
    os.setxattr(source / "fresh", "user.overlay.opaque", b"y")
    os.setxattr(source / "fresh", "user.overlay.redirect", b"/elsewhere")
    copy = copied(source)
    assert (copy / "gone").is_char_device() and (copy / "gone").stat().st_rdev == 0
    assert os.listxattr(copy / "fresh") == ["user.overlay.opaque"]


def test_closed_files_and_folders_are_kept(copied, source):
    write(source / "d" / "f", "hidden").chmod(0)
    (source / "d").chmod(0)
    copy = copied(source)
    assert privileged.call(os.stat, str(copy / "d")).st_mode == stat.S_IFDIR
    assert privileged.call(os.stat, str(copy / "d/f")).st_mode == stat.S_IFREG
    assert privileged.call(Path.read_text, copy / "d/f") == "hidden"


def test_a_terabyte_hole_costs_nothing(copied, source):
    with open(source / "sparse", "wb") as file:
        file.seek(TERABYTE // 2)
        file.write(b"middle")
        file.truncate(TERABYTE)
    with open(copied(source) / "sparse", "rb") as file:
        status = os.fstat(file.fileno())
        assert status.st_size == TERABYTE and status.st_blocks < 2048
        assert os.pread(file.fileno(), 8, TERABYTE // 2 - 1) == b"\0middle\0"


def test_a_tree_deeper_than_any_path_or_descriptor_limit(copied, source):
    def descend(top, make):
        folder = os.open(top, os.O_RDONLY)
        for _ in range(1100):
            if make:
                os.mkdir("deep", dir_fd=folder)
            folder, above = os.open("deep", os.O_RDONLY, dir_fd=folder), folder
            os.close(above)
        return folder

    bottom = descend(source, True)
    os.link(write(source / "top", "linked"), "bottom", dst_dir_fd=bottom)
    os.close(bottom)
    copy = copied(source)
    bottom = descend(copy, False)
    assert os.path.samestat(os.stat("bottom", dir_fd=bottom), os.stat(copy / "top"))
    os.close(bottom)


def test_a_socket_is_no_obstacle(copied, source, monkeypatch):
    monkeypatch.chdir(write(source / "f", "").parent)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        assert names(copied(source)) == ["f", "socket"]


def test_mount_points_go_with_the_folders_that_only_hold_them(snap, source):
    for path in ("only/for/mount/inner", "shared/mount", "shared/mine"):
        write(source / path, "")
    snapshot = snap(source, leave_out=frozenset({"only/for/mount", "shared/mount"}))
    assert names(snapshot._layers("tmp")[0]) == ["shared", "shared/mine"]
    assert snap(source, leave_out=frozenset({"only/for", "shared"}))._parts == ()


@pytest.mark.skipif(not IS_ROOT, reason="only root's sandboxes have shifted owners")
def test_owners_are_shifted_back(snap, source):
    os.chown(write(source / "f", ""), 500_033, 500_000)
    snapshot = snap(source, owner_shift=500_000)
    assert os.stat(f"{snapshot._layers('tmp')[0]}/f")[4:6] == (33, 0)


def test_a_folder_moved_during_the_walk_does_not_lead_outside(source, outside):
    write(source / "a" / "inner", "")
    write(source / "f", "inside")
    top = os.open(source, os.O_RDONLY)
    with pytest.raises(KidgloveError, match="moved"):
        for entry in walk([top]):
            if entry and entry.name == "inner":
                (source / "a").rename(outside / "a")
    os.close(top)


def test_an_imported_folder_is_masked_and_no_longer_follows_the_host(home):
    for path in (".env", "real/key", "keys/id", "gone", "code"):
        write(home / path, "secret" if path != "code" else "before")
    (home / "link").symlink_to("real")
    snapshot = import_folder(str(home), {".env": b"masked", "link/key": None, "keys": b"", str(home / "gone"): None})
    write(home / "code", "after")
    copy = Path(snapshot._layers("workspace")[0])
    assert names(copy) == [".env", ".local", ".local/state", "code", "keys", "link", "real"]
    assert ((copy / ".env").read_text(), (copy / "code").read_text()) == ("masked", "before")
    with pytest.raises(KidgloveError, match="No such file"):
        import_folder(str(home / "absent"), {})


@pytest.mark.parametrize("start", [[100_000], [5000] * LONGEST_CHAIN])
def test_merging_is_amortised_and_spares_the_base(start):
    chain, linked, generations = list(start), 0, 20_000
    for _ in range(generations):
        chain.insert(0, 1)
        if len(chain) > LONGEST_CHAIN:
            count = how_many_to_merge(chain)
            assert count < len(chain)
            chain[:count] = [sum(chain[:count])]
            linked += chain[0]
    assert linked < 16 * generations


def in_namespace(script, folder):
    done = subprocess.run(["unshare", "-Urm", sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_mounts_beneath_a_source_are_never_entered(source, outside):
    (source / "mounted").mkdir()
    write(source / "own", "")
    script = f"""
import os, subprocess
from kidglove.storage.layers.snapshots import Source, take
subprocess.run(["mount", "--bind", {str(outside)!r}, "mounted"], check=True)
assert os.listdir("mounted") == ["f"]
snapshot = take({{"tmp": Source(os.open(".", os.O_PATH))}}, None, workspace=None, image=None)
assert os.listdir(snapshot._layers("tmp")[0]) == ["own"]"""
    in_namespace(script, source)


def test_hundreds_of_generations_match_a_plain_folder_on_real_overlays(tmp_path):
    in_namespace((Path(__file__).parent / "generations.py").read_text(), tmp_path)
