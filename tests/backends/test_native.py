import os
import shutil
import subprocess
import sys

import pytest
from support import IS_ROOT, KIDGLOVE, kidglove, missing, require, write

from kidglove import Sandbox, SandboxError
from kidglove.backends import launch, native, remedies
from kidglove.core import monitor, operations
from kidglove.core.linux import landlock
from kidglove.core.plan import SHIFTED_IDS

# Stands in for a host that forbids namespaces, as a container's default seccomp profile does.
WITHOUT_NAMESPACES = """
import os, sys
import ctypes
from kidglove.core.linux import privileges, seccomp
from kidglove.core.linux.syscall import syscall, words
privileges.drop_all()
program = seccomp.compile_rules((seccomp.Rule(("unshare", "mount", "setns", "pivot_root")),))
syscall("seccomp", 1, 0, words(len(program) // 8) + bytes(ctypes.c_char_p(program)))
os.execv(sys.argv[1], sys.argv[1:])
"""


def restricted(*arguments, cwd):
    argv = [sys.executable, "-c", WITHOUT_NAMESPACES, *KIDGLOVE, *arguments]
    return subprocess.run(argv, cwd=cwd, input="", capture_output=True, text=True)


def test_without_namespaces_landlock_is_chosen_unless_another_is_named_or_needed(project):
    require("landlock")
    for flags in (["--backend", "native"], ["--review"]):
        refused = restricted("run", *flags, "--", "touch", "ran", cwd=project)
        assert refused.returncode == 125 and "kidglove doctor" in refused.stderr
    assert not (project / "ran").exists()
    assert restricted("run", "--", "touch", "ran", cwd=project).returncode == 0
    assert (project / "ran").exists()
    assert '"backend":"landlock"' in kidglove("log", "--json", cwd=project).stdout


def test_without_namespaces_an_older_kernel_is_refused(project, monkeypatch):
    monkeypatch.setattr(launch, "refuses_namespaces", lambda: True)
    monkeypatch.setattr(landlock, "abi", lambda: 3)
    with pytest.raises(SandboxError, match=r"namespaces.*Linux 6\.8.*doctor"):
        Sandbox(project)


def test_doctor_finds_out_by_launching(project):
    require("native")
    require("landlock")
    assert "native: works" in kidglove("doctor", cwd=project).stdout
    report = restricted("doctor", cwd=project)
    assert report.returncode == 0 and "unless another is named: landlock" in report.stdout
    assert "native: unusable" in report.stdout and "landlock: works" in report.stdout
    assert "\n  Until then, sandboxes use" in report.stdout


def test_the_apparmor_fix_is_for_a_copy_of_the_core():
    text = remedies.remedy({remedies._APPARMOR: "1"}, in_container=False)
    (profile,) = [line for line in text.splitlines() if "userns," in line]
    assert monitor.granted_path() in profile
    assert "python" not in profile


def test_the_granted_copy_of_the_core_is_used(project, tmp_path):
    require("native")
    script = f"""
import shutil, sys
from kidglove import Sandbox
from kidglove.core import monitor
monitor.GRANTED_FOLDER = {str(tmp_path)!r}
shutil.copy(monitor.PROGRAM, monitor.granted_path())
print(Sandbox().run(["cat", "/proc/1/cmdline"]).stdout)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith(f"{tmp_path}/kidglove-core-"), done.stderr


def test_a_link_planted_in_the_kept_home_cannot_redirect_a_mount(sandbox, home, outside):
    first = write(home / "one/a.txt", "").parent
    data = write(home / "data/set/rows", "rows").parent
    assert sandbox(first, keep_home=True).run(f"ln -s {outside} ~/data").exit_code == 0
    box = sandbox(first, keep_home=True, filesystem={"read": [data]})
    assert box.run("cat ~/data/set/rows").stdout == "rows"
    assert os.listdir(outside) == ["f"]


def test_a_kept_home_that_a_command_closed_still_opens(sandbox, home):
    workspace = write(home / "code/app/a.txt", "").parent
    data = write(home / "data/set/rows", "rows").parent
    with sandbox(workspace, keep_home=True) as box:
        assert box.run("mkdir ~/data && chmod 0 ~/data ~").exit_code == 0
    assert sandbox(workspace, keep_home=True, filesystem={"read": [data]}).run("cat ~/data/set/rows").stdout == "rows"


def test_the_real_home_as_an_explicit_workspace_keeps_its_dangerous_parts_protected(sandbox, home):
    write(home / ".bashrc", "keep")
    box = sandbox(home, keep_home=True)
    result = box.run("echo x > note; echo x >> .bashrc; ls .local/state/kidglove")
    assert (home / "note").exists()
    assert (home / ".bashrc").read_text() == "keep"
    assert "Permission denied" in result.stderr


def test_landlock_holds_even_if_a_mount_is_left_writable(sandbox, monkeypatch):
    if landlock.abi() < landlock.ABI_MOVE:
        missing("Landlock")
    planned = native.plan

    def careless(spec, *, shift):
        plan = planned(spec, shift=shift)
        return plan._replace(
            mounts=tuple(m._replace(writable=m.writable or m.target == "/workspace") for m in plan.mounts)
        )

    monkeypatch.setattr(native, "plan", careless)
    assert sandbox(sandbox="read-only").run("echo x > f").exit_code == 1
    monkeypatch.setattr(landlock, "abi", lambda: 0)
    assert sandbox(sandbox="read-only").run("echo x > f").exit_code == 0


def test_a_source_swapped_for_a_link_after_planning_is_not_mounted(sandbox, project, outside, home, monkeypatch):
    planned = native.plan

    def swap(spec, *, shift):
        if not outside.is_symlink():
            shutil.rmtree(outside)
            outside.symlink_to(home)
        return planned(spec, shift=shift)

    monkeypatch.setattr(native, "plan", swap)
    with pytest.raises(SandboxError, match="symbolic links"):
        sandbox(project, filesystem={"write": [outside]})


@pytest.mark.skipif(not IS_ROOT, reason="about the machine's root")
def test_roots_commands_run_as_an_unused_host_id(sandbox):
    assert sandbox().run("id -u; cat /proc/self/uid_map").stdout.split()[:3] == ["0", "0", str(SHIFTED_IDS.start)]


@pytest.mark.parametrize("owner", [0, 1, 1000, 65535, 65536, 200_000])
def test_an_id_map_is_one_to_one_and_makes_the_owner_the_user(owner):
    ranges = [tuple(map(int, line.split())) for line in operations.id_map(owner).splitlines()]
    pairs = [(on_disk + step, host + step) for on_disk, host, size in ranges for step in range(size)]
    assert len({on_disk for on_disk, _ in pairs}) == len(pairs)
    assert sorted(host for _, host in pairs) == list(SHIFTED_IDS)
    assert dict(pairs)[owner] == SHIFTED_IDS.start


def test_full_access_has_no_boundary(sandbox, project, outside, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "canary")
    box = sandbox(project, sandbox="danger-full-access")
    assert box.run("echo $DEPLOY_TOKEN > ../outside/f").exit_code == 0
    assert (outside / "f").read_text() == "canary\n"
    assert box.run("sleep 60", timeout=0.1).limit == "timeout"
