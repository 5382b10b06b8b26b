"""Subordinate ids, and acting with rights over what a sandbox made."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from subordinate import FIRST_ID, USER, subordinate_user
from support import IS_ROOT, eventually, write

from kidglove.storage.layers import ids, privileged

IMPORTS = "import os\nfrom kidglove.storage.layers import ids, privileged, snapshots\n"


def test_ranges_are_found_by_name_or_number_and_never_overlap():
    table = "other:5:5\r\nme:100:10\r\n# note\n7:200:10\nme:105:10\nme:x:1\nme:300:0\nme:0:50\nme:1:2:3\n"
    assert ids.ranges_of(table, ("me", "7"), own=7) == [(100, 10), (200, 10)]


def test_the_namespace_maps_the_user_and_its_ranges():
    with subordinate_user(f"tester:{FIRST_ID}:1000\n{USER}:4000000:70000\n") as user:
        shown = user.python(f"""{IMPORTS}
import signal, subprocess
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
namespace = ids.subordinate_namespace()
assert namespace == ids.subordinate_namespace() and ids.why_one_user() == ""
subprocess.run(["nsenter", f"--user=/proc/self/fd/{{namespace}}", "cat", "/proc/self/uid_map", "/proc/self/gid_map",
    "/proc/self/setgroups"], pass_fds=[namespace])""")
    one_map = f"0 {USER} 1 1 {FIRST_ID} 1000 1001 4000000 64535".split()
    assert shown.split() == [*one_map, *one_map, "allow"]


@pytest.mark.parametrize("ranges", ["", f"tester:{FIRST_ID}:10\n"])
def test_without_enough_ids_the_fix_is_named(ranges):
    with subordinate_user(ranges) as user:
        said = user.python(f"{IMPORTS}assert ids.subordinate_namespace() is None; print(ids.why_one_user())")
    assert "usermod --add-subuids" in said


def test_a_process_that_may_not_gain_privileges_is_told_so():
    with subordinate_user() as user:
        done = user.run("setpriv", "--no-new-privs", user.executable, "-c", f"{IMPORTS}print(ids.why_one_user())")
    assert "newuidmap failed" in done.stdout


def test_subordinate_owners_survive_a_snapshot_and_an_archive_and_can_be_removed():
    with subordinate_user() as user:
        owners = user.python(f"""{IMPORTS}
top = os.path.abspath("top")
os.makedirs("top/theirs"); open("top/theirs/f", "w").close()
privileged.call(os.chown, top + "/theirs", 33, 44); privileged.call(os.chmod, top + "/theirs", 0o700)
assert not os.access("top/theirs", os.R_OK)
first = snapshots.take({{"tmp": snapshots.Source(os.open(top, os.O_PATH))}}, None, workspace=None, image=None)
first.export("file")
for each in (first, snapshots.Snapshot.load("file")):
    print(*os.stat(each._layers("tmp")[0] + "/theirs")[4:6])
privileged.remove(top)""")
        assert owners.split() == [str(FIRST_ID + 32), str(FIRST_ID + 43)] * 2
        assert os.listdir(user.project) == ["file"]
        assert os.listdir(user.home / ".local/state/kidglove/store/2/layers") == []


def test_calls_reach_closed_folders_and_bring_back_results_and_errors(tmp_path):
    closed = write(tmp_path / "closed" / "f", "").parent
    closed.chmod(0)
    assert IS_ROOT or not os.access(closed, os.R_OK)
    assert privileged.call(os.listdir, str(closed)) == ["f"]
    with pytest.raises(FileNotFoundError):
        privileged.call(os.stat, str(closed / "absent"))
    with open(write(tmp_path / "digits", "0123456789")) as file, ThreadPoolExecutor(8) as pool:
        read = pool.map(lambda n: privileged.call(os.pread, 1, n % 10, descriptors=[file.fileno()]), range(100))
        assert b"".join(read) == b"0123456789" * 10


def test_the_worker_is_replaced_when_it_dies_and_ends_with_its_client():
    code = f"""{IMPORTS}
first = privileged.call(os.getpid)
assert first == privileged.call(os.getpid) != os.getpid()
if os.fork() == 0:
    os._exit(privileged.call(os.getppid) != os.getpid())
assert os.wait()[1] == 0
os.kill(first, 9); os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
print(privileged.call(os.getpid), flush=True)
os.kill(os.getpid(), 9)"""
    if IS_ROOT:
        with subordinate_user() as user:
            done = user.run(user.executable, "-c", code)
    else:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout, done.stderr

    def ended():
        try:
            with open(f"/proc/{int(done.stdout)}/cmdline") as file:
                return not file.read()
        except (FileNotFoundError, ProcessLookupError):
            return True

    eventually(ended)
