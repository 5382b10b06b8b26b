"""Snapshots, in the store and exported, and the image that one of them lies on."""

import json

import pytest
from stored.account import HOME, TOP
from stored.trees import AFTER, BEFORE, LIST, files_in, parsed

ODDITIES = {"one": "644 twin", "two": "644 twin", "fifo": "fifo 600", "closed": "400 closed", "sparse": "644 end"}
IMAGE = {"link": "-> owned", "owned": "600 mine", "replaced": "folder 755", "replaced/upper": "755 upper"}
WITH_BUSYBOX = f"policy=Policy(filesystem={{'read': ['{TOP}/tools']}})"


def outputs(account, arguments, *scripts, user=None):
    """What each script prints in `Sandbox(arguments)`."""
    code = f"""
    import json
    with Sandbox({arguments}) as box:
        results = [box.run(script, user={user!r}) for script in sys.argv[1:]]
    assert not any(result.exit_code for result in results), results
    print(json.dumps([result.stdout for result in results]))
    """
    return json.loads(account.python(code, *scripts).stdout)


@pytest.fixture(params=["stored", "exported"])
def snapshot(request, account):
    """The name under which a snapshot can be started. An exported one is imported in its original's place."""

    def named(name):
        if request.param == "exported":
            account.kidglove("snapshot", "rm", name)
            account.kidglove("snapshot", "import", f"exported/{name}.snapshot")
        return name

    return named


def test_every_snapshot_is_listed_and_outlasts_gc(account):
    account.kidglove("gc")
    names = account.python("\n    print(*sorted(each.name for each in Snapshot.list()))").stdout.split()
    assert names[:4] == ["first", "on-folder", "on-image", "second"]
    assert parsed(outputs(account, "snapshot='first'", LIST)[0]) == BEFORE


def test_a_snapshot_of_two_generations_is_whole(account, snapshot):
    details = """import os
one, sparse = os.stat("one"), os.stat("sparse")
print(os.path.samefile("one", "two"), one.st_mtime, os.getxattr("one", "user.note"))
print(sparse.st_size, sparse.st_blocks < 100)"""
    elsewhere = "cat ~/in-home /tmp/in-tmp /var/tmp/in-var-tmp /dev/shm/in-shm"
    listed, *others = outputs(account, f"snapshot={snapshot('second')!r}", LIST, elsewhere, f"python3 -c '{details}'")
    assert parsed(listed) == AFTER | ODDITIES
    assert others == ["home\ntmp\nvar\nshm\n", f"True 1000000000.5 b'kept'\n{(1 << 20) + 4} True\n"]


def test_a_snapshot_lies_over_its_folder(account, snapshot):
    assert parsed(outputs(account, f"'{HOME}/beneath', snapshot={snapshot('on-folder')!r}", LIST)[0]) == AFTER
    assert files_in(account, "beneath") == BEFORE


def test_a_snapshot_finds_its_image(account, snapshot):
    arguments = f"snapshot={snapshot('on-image')!r}, {WITH_BUSYBOX}"
    listed, motd = outputs(account, arguments, LIST, "cat /etc/motd", user="root")
    assert parsed(listed) == {name: IMAGE[name] for name in IMAGE.keys() - {"link"}} | {"added": "644 added"}
    assert motd == "changed\n"


def test_an_image_keeps_its_name_files_owners_and_settings(account):
    account.kidglove("gc")
    assert "tiny:1" in account.kidglove("image", "ls").stdout
    arguments = f"{WITH_BUSYBOX}.merge(Policy(image='tiny:1'))"
    listed, settings = outputs(account, arguments, LIST, "echo $PWD $FROM_IMAGE $(id -u) $(stat -c %u owned link)")
    assert parsed(listed) == IMAGE
    # An ordinary user without subordinate ids has only root inside.
    assert settings == ("/app yes 1000 1000 0\n" if account.kind == "root" else "/app yes 0 0 0\n")
