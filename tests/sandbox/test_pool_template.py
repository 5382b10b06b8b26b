"""What a pool's sandboxes start with."""

import os
import shutil
from pathlib import Path

import pytest
from sandbox.pools import output
from support import kidglove, on_host, processes_with, require, write

from kidglove import Policy, PolicyError, Pool, Sandbox, SandboxError
from kidglove.storage.layers import snapshots

TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture(autouse=True)
def _native(home):
    require("native")


def test_setup_runs_once_and_its_phase_and_processes_are_over():
    nap = f"30.{os.getpid()}1"
    with Pool(setup=["head -c8 /dev/urandom | od > ~/made", ["sh", "-c", f"sleep {nap} >&- 2>&- &"]], size=2) as pool:
        assert len({output(pool, "cat ~/made; echo more >> ~/made") for _ in range(3)}) == 1
        assert not processes_with(f"sleep\0{nap}")
        for _ in range(2):
            with pool.claim() as box, pytest.raises(SandboxError, match="setup phase ended"):
                box.run("true", setup=True)
            pool.update(setup=())


def test_a_claimed_sandbox_resets_to_the_template_and_seeds_another_pool():
    with Pool(setup="echo one > f", size=1) as pool, pool.claim() as box:
        box.run("echo two >> f")
        box.snapshot("seed")
        box.reset()
        assert box.read_file("f") == b"one\n"
    with Pool(snapshot="seed", setup="echo three >> f", size=1) as pool:
        assert output(pool, "cat f") == "one\ntwo\nthree\n"


def test_a_pool_starts_from_an_image_with_a_workspace(project):
    with Pool(project, Policy(image="host"), setup="echo made > /etc/by-setup", size=1) as pool:
        assert output(pool, "cat /etc/by-setup /workspace/a.txt") == "made\nhello\n"
    assert not Path("/etc/by-setup").exists()


def test_a_pool_keeps_its_image_until_the_next_update(project, tmp_path):
    def name_an_image(version):
        write(tmp_path / version / "version", version)
        archive = shutil.make_archive(tmp_path / version, "tar", tmp_path / version)
        done = kidglove("image", "import", "moving", archive, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    def version():
        with pool.claim(20) as box:
            return box.read_file("/version")

    name_an_image("old")
    with Pool(project, Policy(image="moving"), size=0, max_size=1) as pool:
        name_an_image("new")
        pool._pool._template._anchor.runtime.stop("its guard failed")
        assert version() == b"old"
        pool.update()
        assert version() == b"new"


def test_the_workspace_is_a_copy_until_the_next_update(project):
    with Pool(project, Policy(env={"set": {"KEPT": "yes"}}), size=2) as pool:
        write(project / "a.txt", "changed\n")
        for _ in range(3):
            assert output(pool, "cat a.txt; echo x >> a.txt; git commit -qam edit; rm -rf .git") == "hello\n"
        pool.update()
        assert output(pool, "cat a.txt; echo $KEPT") == "changed\nyes\n"
    assert on_host("git log --format=%s", project) == "first\n"


def test_no_secret_or_hidden_file_is_copied(project, home):
    write(project / ".env", f"TOKEN={TOKEN}\n")
    write(project / "private" / "notes", TOKEN)
    on_host(f"git remote add origin https://dev:{TOKEN}@example.test/r.git", project)
    search = f"grep -rls '[g]{TOKEN[1:]}'"  # The command itself goes to the audit log.
    assert len(on_host(f"{search} .", project).split()) == 3
    # The grant shows the real folder as well, where the pattern must still apply.
    policy = Policy(filesystem={"hide": ["private/**"], "read": [str(project.parent)]})
    with Pool(project, policy, size=1) as pool:
        assert output(pool, f"{search} . '{project}'; cat a.txt '{project}/a.txt'") == "hello\nhello\n"
        assert on_host(f"{search} . || true", home) == ""


def test_a_secret_saved_during_the_copy_is_not_kept(project, monkeypatch):
    def import_late(*arguments, real=snapshots.import_folder, **options):
        write(project / ".env", f"TOKEN={TOKEN}\n")
        return real(*arguments)

    monkeypatch.setattr(snapshots, "import_folder", import_late)
    with Pool(project, size=1) as pool:
        assert TOKEN not in output(pool, "cat .env")


def test_a_linked_worktree_is_copied_without_its_pointer(project, tmp_path):
    on_host(f"git worktree add -q '{tmp_path}/linked'", project)
    with Pool(tmp_path / "linked", size=1) as pool:
        assert output(pool, "ls -A; git init -q") == "a.txt\n"


def test_a_pools_sandboxes_share_a_granted_folder(outside):
    policy = Policy(filesystem={"write": [str(outside)]})
    with Pool(policy=policy, size=1) as pool:
        assert [output(pool, f"printf ! >> {outside}/f; cat {outside}/f") for _ in range(2)] == ["keep!", "keep!!"]
        with pytest.raises(PolicyError, match=r"filesystem\.write"):
            pool.update(setup="true")


def test_a_snapshot_on_a_live_folder_is_refused(project):
    with Sandbox(project, review=True) as box, pytest.raises(PolicyError, match="could change beneath a pool"):
        Pool(snapshot=box.snapshot())
    with Sandbox() as box, pytest.raises(ValueError, match="not both"):
        Pool(project, snapshot=box.snapshot())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can copy with other owners")
def test_roots_copy_of_another_users_folder_can_be_edited(project):
    for path in (project, project / "a.txt"):
        os.chown(path, 4000, 4000)
    with Pool(project, size=1) as pool, pool.claim() as box:
        assert box.run("echo more >> a.txt && touch new").exit_code == 0
