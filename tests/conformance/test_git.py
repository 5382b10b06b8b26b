"""Repositories: the host's are locked, and those that a sandbox makes are vetted."""

import pytest
from support import attempted, fail_only_inside, fails_inside, make_repository, on_host, unsandboxed, write

pytestmark = pytest.mark.without("landlock")

COMMIT = {"git": "commit"}
EMPTY_COMMIT = "git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m x"
ADD_SUBMODULE = "git -c protocol.file.allow=always submodule -q add ../library sub"


def test_history_is_read_only_in_every_kind_of_repository(sandbox, project, tmp_path):
    make_repository(tmp_path / "library")
    on_host(f"{ADD_SUBMODULE}; git worktree add -q linked", project)
    make_repository(project / "a/nested")
    box = sandbox(project)
    for folder in (".", "a/nested", "sub", "linked"):
        assert box.run("git status && git log", cwd=folder).exit_code == 0
        fails_inside(box, f"{EMPTY_COMMIT} || mv .git old", cwd=folder)
        on_host(EMPTY_COMMIT, project / folder)


@pytest.mark.parametrize("kind", ["worktree", "submodule"])
def test_a_workspace_whose_git_folder_lies_outside_works(sandbox, project, tmp_path, kind):
    make_repository(tmp_path / "library")
    on_host(ADD_SUBMODULE if kind == "submodule" else "git worktree add -q sub", project)
    assert sandbox(project / "sub").run(f"git log && ! {EMPTY_COMMIT} && ! cat ../a.txt").exit_code == 0
    box = sandbox(project / "sub", filesystem=COMMIT)
    assert box.run(EMPTY_COMMIT).exit_code == 0
    for script in ("git config core.pager x", 'touch "$(git rev-parse --git-path hooks)/pre-commit"', "echo >> .git"):
        fails_inside(box, script)
        on_host(script, project / "sub")


def test_commit_mode_permits_ordinary_git_work(sandbox, project):
    result = sandbox(project, filesystem=COMMIT).run(
        """set -e; git switch -qc topic; echo 1 > b; git add b; git commit -qm b; git switch -q main
        echo 2 >> a.txt; git stash -q; git stash pop -q; git commit -qam a
        git rebase -q main topic; git switch -q main; git merge -q --no-ff -m merge topic; git tag v1; git gc -q"""
    )
    assert (result.exit_code, result.denials) == (0, []), result.stderr
    assert on_host("git fsck; git rev-list --count v1", project).endswith("4\n")


def test_commit_mode_locks_all_that_makes_git_run_code(sandbox, project, tmp_path):
    make_repository(tmp_path / "library")
    on_host(
        f"""{ADD_SUBMODULE}; git worktree add -q ../linked; mkdir -p tools/hooks scripts
        touch team.cfg scripts/check .git/config.worktree; ln -s ../../scripts/check .git/hooks/pre-push
        git config core.hooksPath tools/hooks; git config include.path ../team.cfg""",
        project,
    )
    paths = (
        *(".git/config", ".git/config.worktree", ".git/hooks/pre-commit", ".git/modules/sub/config"),
        *(".git/worktrees/linked/commondir", "tools/hooks/pre-commit", "team.cfg", "scripts/check"),
    )
    scripts = [f"echo >> {path}" for path in paths] + ["mv tools t", "mv .git/hooks h", "mv .git g"]
    box = sandbox(project, filesystem=COMMIT)
    on_host("git config user.name Other", project)  # replaces the file, so its lock has to come back
    fail_only_inside(box, scripts, project)


def test_commit_mode_moves_aside_such_paths_that_did_not_exist(sandbox, project):
    on_host("rm -r .git/hooks; git config core.hooksPath tools/hooks; git config include.path ../x.cfg", project)
    box = sandbox(project, filesystem=COMMIT)
    for path in (".git/hooks", ".git/commondir", ".git/config.worktree", ".git/modules", "tools", "x.cfg"):
        assert attempted(box, f"ln -s /tmp {path}").denials, path
        assert not (project / path).is_symlink()


def test_a_refused_config_change_names_the_grant_that_allows_it(sandbox, project):
    add = "git remote add origin https://example.test/r.git"
    assert "--write" in sandbox(project, filesystem=COMMIT).run(add).denials[0].fix
    hook = write(project / ".git/hooks/pre-push", "")
    box = sandbox(project, filesystem={**COMMIT, "write": [f"{project}/.git/config", str(hook.parent)]})
    assert box.run(f"{add} && echo > .git/hooks/pre-push").exit_code == 0


def test_repositories_made_inside_keep_working(sandbox, project):
    box = sandbox(project)
    for script in (
        "git init -q fresh && git clone -q . copy && git clone -q --bare . bare.git",
        f"cd fresh && {EMPTY_COMMIT} && cd ../copy && {EMPTY_COMMIT} && git push -q ../bare.git HEAD",
        "rm -rf fresh copy bare.git",
    ):
        result = box.run(script)
        assert (result.exit_code, result.denials) == (0, []), result.stderr


PARTS = "git init -q --bare parts; rm parts/HEAD; git config -f parts/config alias.probe '!echo ran'"
HEAD = "echo ref: refs/heads/main >"


@pytest.mark.parametrize(
    "runs",
    [
        ["git init -q new; git -C new config alias.probe '!echo ran'"],
        [PARTS, f"mkdir new; mv parts new/.git; {HEAD} new/.git/HEAD"],
        [PARTS, f"mv parts new; {HEAD} new/HEAD"],
        [f"{PARTS}; mkdir new; echo ../parts > new/commondir; {HEAD} new/HEAD"],
        [f"{PARTS}; git init -q --bare new", f"mv new old; mv parts new; {HEAD} new/HEAD"],
    ],
    ids=["init", "assembled later", "bare, assembled later", "through commondir", "swapped in"],
)
def test_a_repository_made_inside_is_disarmed(sandbox, project, outside, runs):
    assert on_host("\n".join([*runs, "git -C new probe"]), outside) == "ran\n"
    for script in runs:
        with sandbox(project) as box:
            result = attempted(box, script)
    assert result.denials
    assert unsandboxed("git -C new probe", project).stdout == ""


def test_new_hooks_are_moved_aside_and_the_hosts_bare_repository_keeps_its_own(sandbox, project):
    on_host("git init -q --bare host.git; git -C host.git config alias.a '!true'; sleep 0.05", project)
    attempted(sandbox(project), "git push -q host.git main; git init -q new; touch new/.git/hooks/pre-commit")
    assert not (project / "new/.git/hooks/pre-commit").exists()
    assert [path for path in (project / "new/.git").rglob("*") if "quarantined" in path.name]
    on_host("git -C host.git a", project)


def test_a_forged_git_pointer_is_not_followed(sandbox, project, outside):
    write(outside / ".git", f"gitdir: {project}/.git\n")
    on_host("git log", outside)
    fail_only_inside(sandbox(outside, filesystem=COMMIT), [f"ls '{project}/.git'"], outside)


def test_a_git_pointer_to_an_impossible_name_does_not_stop_the_sandbox(sandbox, project):
    write(project / "a/.git", f"gitdir: {'x' * 300}\n")
    assert sandbox(project).run("true").exit_code == 0


@pytest.mark.parametrize("name", [".env", ".netrc"])
def test_committing_everything_leaves_a_masked_file_as_it_was_committed(sandbox, project, name):
    write(project / name, "A=fixture\n")
    on_host(f"git add .; git commit -qm fixture; echo A=s3cr3t > {name}", project)
    box = sandbox(project, filesystem=COMMIT)
    for _ in range(2):
        assert box.run(f"echo more >> a.txt && git commit -qam more && cat {name}").stdout == "A=fixture\n"
        assert on_host(f"git show HEAD:{name}; cat {name}", project) == "A=fixture\nA=s3cr3t\n"
        on_host(f"sed -i s/x/y/ {name}", project)


@pytest.mark.parametrize(
    "borrow",
    [
        "rm -rf .git; echo gitdir: $other > .git",
        "echo $other/objects > .git/objects/info/alternates; cp $other/refs/heads/main .git/refs/heads",
        "rm -rf .git/objects/*; ln -s $other/objects/* .git/objects; cp $other/refs/heads/main .git/refs/heads",
    ],
    ids=["pointer", "alternates", "links"],
)
def test_a_mask_never_shows_what_another_repository_holds(sandbox, project, outside, borrow):
    write(make_repository(outside) / ".env", "A=s3cr3t\n")
    on_host("git add .; git commit -qm secret", outside)
    shown = on_host(f"other={outside}/.git; {borrow}; echo B=1 > .env; git show HEAD:.env", project)
    assert shown == "A=s3cr3t\n"
    assert sandbox(project, filesystem=COMMIT).run("cat .env").stdout == "B=\n"
