"""A client whose state and workspace lie on a small tmpfs, in a mount namespace of its own.

Each operation is tried with no room at all, and then with ever more, until it succeeds.
"""

import errno
import faulthandler
import io
import os
import random
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from faults import census
from faults.workload import Scene, finish
from storage.images.image_files import Made, entry, files_of, oci_archive, tar
from support import kidglove, write

from kidglove import KidgloveError, Sandbox, Snapshot
from kidglove.cli.audit_records import Reader
from kidglove.core.linux import numbers
from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import syscall
from kidglove.sandbox.garbage import collect_garbage
from kidglove.storage.changes import change_actions
from kidglove.storage.changes.pending import Pending
from kidglove.storage.images import image_store, importing, layout
from kidglove.storage.undo import actions

PAGE = 4096
CHANCE = random.Random(os.environ.get("KIDGLOVE_FAULT_SEED", "1"))
FILES = {f"d{number % 2}/f{number}": CHANCE.randbytes(3 * PAGE) for number in range(4)}


class Disk:
    """`scarce` is what runs out: "bytes" or "inodes"."""

    def __init__(self, folder, scarce):
        self.folder, self._scarce = folder, scarce
        folder.mkdir()
        user, group = os.geteuid(), os.getegid()
        syscall("unshare", numbers.NEW_MOUNT | numbers.NEW_USER * bool(user))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items() if user else ():
            write_setting(f"/proc/self/{name}", text)
        syscall("mount", 0, b"/", 0, 0x44000)  # every mount becomes private
        syscall("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=8m,nr_inodes=400")
        os.environ["XDG_STATE_HOME"] = str(folder / "state")

    @contextmanager
    def leaving(self, room):
        filler, disk = self.folder / "filler", os.statvfs(self.folder)
        assert disk.f_blocks * disk.f_frsize == 8 << 20, "this is not the test's own disk"
        filler.mkdir()
        if self._scarce == "bytes":
            (filler / "f").write_bytes(bytes(max(0, disk.f_bavail - room) * PAGE))
        else:
            for number in range(disk.f_favail - 1 - room):
                os.mknod(filler / str(number))
        try:
            yield
        finally:
            shutil.rmtree(filler)

    def squeeze(self, operation, after_a_failure):
        room = 0
        while True:
            faulthandler.dump_traceback_later(50, exit=True)  # a hang
            try:
                with self.leaving(room):
                    operation()
                break
            except KidgloveError as error:
                print(f"with room for {room}: {error}", flush=True)
            except OSError as error:  # which the command line also reports in one line
                assert error.errno == errno.ENOSPC, error
            after_a_failure()
            room += CHANCE.randint(1, 3)
            assert room < 200, "it fails with room to spare"
        assert room, "it never ran out"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def snapshots(disk, scene):
    def holds_the_files(name):
        return contents(Path(Snapshot.get(name)._layers("workspace")[0])) == FILES

    def only(*names):
        assert {each.name for each in Snapshot.list()} == set(names) and all(map(holds_the_files, names))

    exported = disk.folder / "out/exported"
    with Sandbox() as box:
        for name, content in FILES.items():
            box.write_file(name, content)
        first = box.snapshot("first")
        disk.squeeze(lambda: box.snapshot("second"), lambda: only("first"))
        assert box.run("echo goes on").stdout == "goes on\n"
    write(exported, "older")
    disk.squeeze(lambda: first.export(exported), lambda: expect(contents(exported.parent), {"exported": b"older"}))
    disk.squeeze(lambda: Snapshot.load(exported, "third"), lambda: only("first", "second"))
    only("first", "second", "third")


def applying(disk, scene):
    for name, content in FILES.items():
        write(scene.work / name, content)
    original = contents(scene.work)
    with Sandbox(scene.work, review=Pending.open(str(scene.work))) as box:
        assert box.run("set -e; cat d1/* >> d0/f0; mkdir new; cp d1/* new; rm -r d1; echo small > d0/f2").exit_code == 0
    changed = {name: content for name, content in original.items() if not name.startswith("d1/")}
    changed |= {"d0/f0": FILES["d0/f0"] + FILES["d1/f1"] + FILES["d1/f3"], "d0/f2": b"small\n"}
    changed |= {"new/f1": FILES["d1/f1"], "new/f3": FILES["d1/f3"]}

    def move(action, start, end):
        def recover():
            Pending.open(str(scene.work)).end()  # as the next command in this folder would
            if contents(scene.work) == end:  # It had passed the point from which it is finished.
                {apply: undo, undo: apply}[action]()
            expect(contents(scene.work), start)

        disk.squeeze(action, recover)
        expect(contents(scene.work), end)

    def apply():
        change_actions.apply(str(scene.work), None)

    def undo():
        actions.undo(str(scene.work))

    move(apply, original, changed)
    move(undo, changed, original)
    apply()
    expect(contents(scene.work), changed)


def images(disk, scene):
    def load(archive):
        importing.import_archive("app:latest", io.BytesIO(archive), progress=False)

    def holds(files):
        collect_garbage()
        found = files_of(image_store.find("app:latest", progress=False))
        expect({name: found.get(name) for name in files}, files)
        assert os.listdir(layout.folder("drafts")) == []

    base = tar(entry("etc/old", b"kept"))
    newer = oci_archive(Made(base, tar(*(entry(name, content) for name, content in FILES.items()))))
    load(oci_archive(Made(base)))
    archive = write(disk.folder.parent / "image.tar", newer)
    with disk.leaving(0):
        done = kidglove("image", "import", "app", archive, cwd=scene.work)
    assert done.returncode == 125 and "No space left" in done.stderr and "Traceback" not in done.stderr, done.stderr
    disk.squeeze(lambda: load(newer), lambda: holds({"etc/old": b"kept", "d0/f0": None}))
    holds(FILES | {"etc/old": b"kept"})


def logging(disk, scene):
    with Sandbox(scene.work, scene.policy) as box:
        box.run(["true", "before"])
        with disk.leaving(0):
            # One is cut short where its page ends, and the others find no room at all.
            assert [box.run(["true", *["x" * 100] * 20]).exit_code for _ in range(6)] == [0] * 6
            assert scene.probe(box)
        box.run(["true", "after"])
    with Reader(str(scene.work)) as reader:
        logged = str(list(reader.unread()))
    assert "before" in logged and "after" in logged
    for room in range(8):  # A file that cannot be withheld is not written at all.
        with disk.leaving(room), suppress(KidgloveError):
            finish(scene.directly())
        scene.assert_unharmed()


def expect(found, wanted):
    assert found == wanted, [name for name in {*found, *wanted} if found.get(name) != wanted.get(name)]


def main(top, allowed, forbidden, operation, scarce):
    disk = Disk(Path(top, "disk"), scarce)
    scene = Scene(disk.folder, allowed, forbidden).furnish()
    {"snapshot": snapshots, "apply": applying, "image": images, "log": logging}[operation](disk, scene)
    collect_garbage()
    assert census.sessions() == []
    scene.assert_unharmed()


if __name__ == "__main__":
    main(*sys.argv[1:])
