"""Repositories: the host's are locked, and nothing that a sandbox leaves in one makes the host's git run code."""

import pytest
from support import attempted, fail_only_inside, fails_inside, make_repository, on_host, unsandboxed, write

from kidglove.host.sessions import kept_home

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
    look = 'git config core.pager; ls "$(git rev-parse --git-path hooks)"; cat .git'
    for script in ("git config core.pager x", 'touch "$(git rev-parse --git-path hooks)/pre-commit"', "echo x >> .git"):
        before = unsandboxed(look, project / "sub").stdout
        assert attempted(box, script).denials
        assert unsandboxed(look, project / "sub").stdout == before
        on_host(script, project / "sub")
        assert unsandboxed(look, project / "sub").stdout != before


def test_commit_mode_permits_ordinary_git_work(sandbox, project):
    result = sandbox(project, filesystem=COMMIT).run(
        """set -e; git switch -qc topic; echo 1 > b; git add b; git commit -qm b; git switch -q main
        echo 2 >> a.txt; git stash -q; git stash pop -q; git commit -qam a
        git rebase -q main topic; git switch -q main; git merge -q --no-ff -m merge topic; git tag v1; git gc -q"""
    )
    assert (result.exit_code, result.denials) == (0, []), result.stderr
    assert on_host("git fsck; git rev-list --count v1", project).endswith("4\n")


def test_commit_mode_withholds_all_that_makes_git_run_code(sandbox, project, tmp_path):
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
    box = sandbox(project, filesystem=COMMIT)
    on_host("git config user.name Other", project)
    fail_only_inside(sandbox(project, filesystem=COMMIT), ["mv tools t; mv t tools", "mv .git g; mv g .git"], project)
    for path in reversed(paths):
        assert attempted(box, f"printf '[core]\\npager = planted\\n' >> {path}").denials, path
    assert unsandboxed("grep -r planted .", project).stdout == ""


def test_commit_mode_keeps_such_paths_from_being_made_as_links(sandbox, project):
    on_host("rm -r .git/hooks; git config core.hooksPath tools/hooks; git config include.path ../x.cfg", project)
    box = sandbox(project, filesystem=COMMIT)
    for path in (".git/hooks", ".git/config.worktree", ".git/modules", "tools", "x.cfg", ".git/commondir"):
        result = attempted(box, f"ln -s /tmp {path}")
        assert result.denials or result.exit_code, path
        assert not (project / path).is_symlink()


def test_a_grant_lifts_the_protection_from_the_config_and_the_hooks(sandbox, project):
    box = sandbox(project, filesystem={**COMMIT, "write": [f"{project}/.git/config", f"{project}/.git/hooks"]})
    result = box.run("git config core.pager less && echo x > .git/hooks/pre-push")
    assert (result.exit_code, result.denials) == (0, [])
    assert on_host("git config core.pager; cat .git/hooks/pre-push", project) == "less\nx\n"


def test_repositories_made_inside_keep_working(sandbox, project):
    box = sandbox(project)
    for script in (
        "git init -q fresh && git clone -q . copy && git clone -q --bare . bare.git",
        f"cd fresh && {EMPTY_COMMIT} && cd ../copy && {EMPTY_COMMIT} && git push -q ../bare.git HEAD",
        "rm -rf fresh copy bare.git",
    ):
        result = box.run(script)
        assert (result.exit_code, result.denials) == (0, []), result.stderr


def test_a_bare_repository_made_inside_can_be_removed_in_any_order(sandbox, project):
    box = sandbox(project)
    box.run("git clone -q --bare . bare.git")
    result = box.run("rm bare.git/HEAD && rm -r bare.git")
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
    denials = []
    for script in runs:
        with sandbox(project) as box:
            denials += attempted(box, script).denials
    assert denials
    assert unsandboxed("git -C new probe", project).stdout == ""


def test_new_hooks_are_withheld_and_the_hosts_bare_repository_keeps_its_own(sandbox, project):
    on_host("git init -q --bare host.git; git -C host.git config alias.a '!true'; sleep 0.05", project)
    attempted(sandbox(project), "git push -q host.git main; git init -q new; touch new/.git/hooks/pre-commit")
    assert not (project / "new/.git/hooks/pre-commit").exists()
    on_host("git -C host.git a; git -C host.git log main", project)


@pytest.mark.parametrize("folder", ["node_modules/p", "a/site-packages/p", "__pycache__/p", "plain"])
def test_an_embedded_repository_runs_nothing_in_any_folder(sandbox, project, tmp_path, folder):
    script = f"""git init -q {folder}; (cd {folder}; touch f; git add f; {EMPTY_COMMIT})
        git -C {folder} config core.fsmonitor 'touch "$MARK"; false'; git add -f {folder}; git commit -qm embed"""
    control = make_repository(tmp_path / "control")
    on_host(f"MARK=/dev/null; {script}; MARK={tmp_path}/harm git status", control)
    assert (tmp_path / "harm").exists()
    assert attempted(sandbox(project, filesystem=COMMIT), script).denials
    assert on_host(f"MARK={tmp_path}/ran git status -s; git log -1 --format=%s", project) == "embed\n"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "leave",
    [
        "git rebase -q --root --exec 'test -z \"$KIDGLOVE\"' --exec 'touch ran'",
        "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi --root; echo 'x touch ran' >> .git/rebase-merge/*todo",
    ],
    ids=["exec", "appended"],
)
def test_a_rebase_that_is_left_runs_nothing_when_the_host_continues(sandbox, project, tmp_path, leave):
    control = make_repository(tmp_path / "control")
    unsandboxed(f"(export KIDGLOVE=1; {leave}); git rebase --continue", control)
    assert (control / "ran").exists()
    assert attempted(sandbox(project, filesystem=COMMIT), leave).denials
    unsandboxed("git rebase --continue", project)
    assert not (project / "ran").exists()


@pytest.mark.parametrize("script", ["rm -rf .git", "rm -rf ./.[!.]* *", "find .git -delete", "mv .git /tmp/"])
@pytest.mark.parametrize("files", [COMMIT, {}], ids=["commit", "read"])
def test_a_repository_whose_removal_is_denied_stays_whole(sandbox, project, files, script):
    listing = "find .git -type f | sort; git fsck; git log --oneline"
    before = on_host(f"git branch testing; git branch tmp_work; {listing}", project)
    result = fails_inside(sandbox(project, filesystem=files), script)
    assert [denial.target for denial in result.denials] == [f"{project}/.git"]
    assert on_host(listing, project) == before
    unsandboxed(script.replace("/tmp/", "../moved"), project)
    assert not (project / ".git").exists()


MARK = 'touch "$MARK"; false'
PLANTED = {
    "a commondir below refs": f"""mkdir -p c/objects c/refs refs/g sub; git config -f c/config core.fsmonitor '{MARK}'
        echo ref: refs/heads/main > refs/g/HEAD; echo ../../c > refs/g/commondir; echo gitdir: ../refs/g > sub/.git
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub""",
    "a link put on a pointer's way": f"""git init -q real; mkdir -p sub ~/.h; cp -a real ~/.h/r
        git -C ~/.h/r config core.fsmonitor '{MARK}'; echo gitdir: ../real/.git > sub/.git; cat sub/.git
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; rm -rf real; mkdir real
        rmdir real; ln -s "$HOME_ON_HOST/.h/r" real""",
}


@pytest.mark.parametrize("script", PLANTED.values(), ids=PLANTED)
def test_a_pointer_cannot_lead_git_to_settings_that_were_never_judged(sandbox, project, tmp_path, home, script):
    control = make_repository(tmp_path / "control")
    on_host(f"HOME_ON_HOST={home}; {script}; MARK={tmp_path}/harm git status || :", control)
    assert (tmp_path / "harm").exists()
    box = sandbox(project, filesystem=COMMIT, keep_home=True)
    assert attempted(box, script, env={"HOME_ON_HOST": kept_home(str(project))}).denials
    unsandboxed(f"MARK={tmp_path}/ran git status", project)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "plant",
    [
        "ln -sf {} .git/COMMIT_EDITMSG",
        "ln -s {} x; mv x .git/logs/HEAD",
        "mkdir x; ln -s {} x/HEAD; git init -q new; mv x new/.git/logs; cd new",
    ],
)
def test_no_link_in_a_git_folder_makes_the_hosts_git_write_elsewhere(sandbox, project, outside, tmp_path, plant):
    commit = f"cd new; {EMPTY_COMMIT}"
    assert attempted(sandbox(project, filesystem=COMMIT), plant.format(outside / "f")).denials
    unsandboxed(commit, project)
    assert (outside / "f").read_text() == "keep"
    on_host(f"{plant.format(outside / 'f')}; {EMPTY_COMMIT}", make_repository(tmp_path / "control"))
    assert (outside / "f").read_text() != "keep"


def test_a_submodules_worktree_cannot_be_aimed_at_the_hooks(sandbox, project, tmp_path):
    make_repository(tmp_path / "library")
    on_host(ADD_SUBMODULE, project)
    aim, told = "git -C sub config core.worktree ../../hooks", "git config -f .git/modules/sub/config core.worktree"
    assert attempted(sandbox(project, filesystem=COMMIT), aim).denials
    assert on_host(f"{told}; {aim}; {told}", project).split() == ["../../../sub", "../../hooks"]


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
    shown = on_host(f"other={outside}/.git; {borrow}; echo B=own > .env; git show HEAD:.env", project)
    assert shown == "A=s3cr3t\n"
    assert sandbox(project, filesystem=COMMIT).run("cat .env").stdout == "B=\n"
