"""When the shared folders are scanned, and what happens if they move."""

import shutil
import time

import pytest
from support import attempted, eventually, make_repository, write

from kidglove import SandboxError
from kidglove.workspace.scan import Scan


@pytest.mark.parametrize("disturbed", [False, True])
def test_a_review_scans_again_only_if_something_changed_meanwhile(review, project, monkeypatch, disturbed):
    settings = write(make_repository(project / "nested") / ".npmrc", "fund=false\n")
    time.sleep(0.05)  # File times lag the clock.
    take, takes = Scan.take, []

    def counted(scan):
        take(scan)
        takes.append(scan)
        if disturbed and len(takes) == 1:
            settings.write_text("//registry.example.test/:_authToken=s3cr3t\n")

    monkeypatch.setattr(Scan, "take", counted)
    box = review(project)
    assert (len(takes) > 1) == disturbed
    shown = attempted(box, "cat nested/.npmrc")
    assert shown.exit_code == 0 and "s3cr3t" not in shown.stdout and ("fund=false" in shown.stdout) != disturbed


@pytest.mark.parametrize("moved", ["a", "a/b", "a/b/project"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_sandbox_whose_workspace_has_moved_runs_nothing_more(sandbox, tmp_path, moved, is_replaced):
    project = make_repository(tmp_path / "a/b/project")
    box = sandbox(project)
    assert box.run("touch before").exit_code == 0
    (tmp_path / moved).rename(tmp_path / "elsewhere")
    if is_replaced:
        project.mkdir(parents=True)
    with pytest.raises(SandboxError, match="project has been moved"):
        box.run("touch after")
    assert list(tmp_path.rglob("before")) and not list(tmp_path.rglob("after"))


def test_a_move_ends_the_processes_that_run_without_waiting_for_another_change(sandbox, tmp_path):
    box = sandbox(make_repository(tmp_path / "a/project"))
    assert box.run("sleep 600 >/dev/null 2>&1 &").exit_code == 0
    (tmp_path / "a").rename(tmp_path / "b")
    assert "has been moved" in eventually(lambda: box._handle.ended)


def test_a_workspace_that_was_deleted_closes_quietly(sandbox, project):
    box = sandbox(project)
    assert box.run("sleep 600 >/dev/null 2>&1 &").exit_code == 0
    shutil.rmtree(project)
    assert box.run("echo alive", cwd="/").stdout == "alive\n"
    box.close()
