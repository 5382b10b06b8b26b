"""Git inside gives the same commits and tree as git outside, also where protected or masked files take part."""

import shutil

import pytest
from support import attempted, fails_inside, kidglove, make_repository, on_host, write

COMMIT = {"git": "commit"}
FIXED = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000' GIT_EDITOR=true; set -e\n"
STATE = """git for-each-ref; git status --porcelain; git stash list; git config --local --list | sort
find . -name '*.git' -prune -o -type f -printf '%p %m ' -exec cat {} ';' | sort"""
FILE = "git -c protocol.file.allow=always"


@pytest.fixture
def team(project):
    """`main` and `team` differ in protected files, and `bare.git` is a remote."""
    on_host(
        FIXED
        + """mkdir .vscode .idea; seq 9 > .vscode/settings.json; echo i > .idea/x; echo bare.git > .gitignore
        git add .; git commit -qm settings; git switch -qc team; sed -i s/1/team/ .vscode/settings.json
        mkdir .claude; echo c > .claude/settings.json; git rm -rq .idea; git add .; git commit -qm team
        git switch -q main; echo b > b.txt; git add b.txt; git commit -qm b; git clone -q --bare . bare.git""",
        project,
    )
    return project


WORK = {
    "checkout": "git checkout -q team && echo w >> a.txt && git commit -qam mine",
    "there and back": "git switch -q team; git switch -q main; git switch -q team; git switch -q main",
    "merge": "git merge -q team",
    "rebase": "git rebase -q team",
    "rebase the team": "git rebase -q main team",
    "cherry-pick and revert": "git cherry-pick team; git revert HEAD",
    "reset": "git reset -q --hard team",
    "worktree": 'git worktree add -q w team; cd w; test -z "$(git status -s)"; echo w > w; git add .; git commit -qm w',
    "claude's worktree": "git worktree add -q .claude/worktrees/w team; cd .claude/*/w; touch w; git add .",
    "worktree remove": "git worktree add -q w team; git worktree remove w; test ! -e .git/worktrees/w",
    "push and track": "git remote add o bare.git; git push -qu o main; git fetch -q; git branch -qt t o/team",
    "rename": "git remote add o bare.git; git push -qu o main; git branch -m main trunk; git remote rename o p",
    "pack": "git branch -qD team; git gc -q --prune=now",
}


def alike(sandbox, project, script):
    control = shutil.copytree(project, project.parent / "control", symlinks=True)
    on_host(FIXED + script, control)
    with sandbox(project, filesystem=COMMIT) as box:
        result = box.run(FIXED + script)
    assert (result.exit_code, result.denials) == (0, []), result.stderr
    assert on_host(STATE, project) == on_host(STATE, control)


@pytest.mark.parametrize("script", WORK.values(), ids=WORK)
def test_git_does_the_same_inside(sandbox, team, script):
    alike(sandbox, team, script)


@pytest.mark.parametrize(
    "script",
    [
        "git stash -q; git stash pop -q",
        "git stash -q",
        "git diff > /tmp/p$$; git checkout -q -- .; git apply /tmp/p$$; rm /tmp/p$$",  # as pre-commit does
    ],
)
def test_the_hosts_unstaged_edit_survives_being_put_aside(sandbox, team, script):
    on_host("echo mine >> .vscode/settings.json; echo mine >> a.txt", team)
    alike(sandbox, team, script)


def test_submodules_can_be_checked_out_and_committed_in(sandbox, team):
    on_host(f"{FILE} submodule -q add ./bare.git sub; git commit -qm sub; git submodule -q deinit sub", team)
    on_host("rm -rf .git/modules; git clone -q --bare bare.git .git/unused; rm -rf .git/unused", team)
    result = sandbox(team, filesystem=COMMIT).run(
        f"""set -e; {FILE} submodule -q update --init; cd sub; test -z "$(git status -s)"; echo s > s; git add s
        git -c user.name=A -c user.email=a@example.test commit -qm inner; cd ..; git commit -qam outer"""
    )
    assert result.exit_code == 0, result.stderr
    assert {denial.target.split("/sub/")[1].partition("/")[0] for denial in result.denials} <= {".vscode", ".idea"}
    assert on_host("git status -s; git -C sub log -1 --format=%s", team) == "inner\n"


@pytest.mark.parametrize(
    "setting",
    [
        "config core.pager planted",
        "config alias.a '!planted'",
        "remote set-url origin https://planted.test/r",
        "remote set-url --push origin https://planted.test/r",
        "remote remove origin; git remote add origin https://planted.test/r",
        "config url.https://planted.test/.pushInsteadOf https://example.test/",
        "config branch.main.remote https://planted.test/r",
        "remote add evil ext::planted",
    ],
)
def test_a_setting_that_names_a_program_or_redirects_a_push_is_withheld(sandbox, project, setting):
    on_host("git remote add origin https://example.test/r; sed -i '1i# a note' .git/config", project)
    box = sandbox(project, filesystem=COMMIT)
    assert len(attempted(box, f"git {setting}").denials) == 1
    assert box.run("git config user.name Harmless; grep -c planted .git/config").stdout == "1\n"
    on_host("git config user.email host@example.test", project)
    assert box.run("git config user.email; grep -c planted .git/config").stdout == "host@example.test\n1\n"
    config = (project / ".git/config").read_text()
    assert "planted" not in config and "Harmless" in config and "# a note" in config
    assert kidglove("apply", ".git/config", cwd=project).returncode == 0
    assert all(word in (project / ".git/config").read_text() for word in ("planted", "host@example.test"))


def test_the_hosts_token_survives_a_change_to_the_config(sandbox, project):
    on_host("git remote add origin https://me:s3cr3tvalue@example.test/r", project)
    result = sandbox(project, filesystem=COMMIT).run("git config user.name Other; cat .git/config")
    assert "s3cr3t" not in result.stdout and result.denials == []
    assert on_host("git config user.name; git remote get-url origin", project).split() == [
        *("Other", "https://me:s3cr3tvalue@example.test/r")
    ]


@pytest.mark.parametrize("version", [2, 4])
def test_what_a_pull_brings_is_withheld_and_neither_git_trips_over_that(sandbox, team, version):
    on_host(
        f"""git update-index --index-version {version}; git clone -q bare.git ../other; cd ../other
        echo new > .vscode/settings.json; echo new > .mcp.json; git add .
        git -c user.name=A -c user.email=a@example.test commit -qm new; git push -q""",
        team,
    )
    with sandbox(team, filesystem=COMMIT) as box:
        result = box.run("git pull -q bare.git main; git status -s; cat .mcp.json")
        assert (result.stdout, len(result.denials)) == ("new\n", 2), result
    assert not (team / ".mcp.json").exists() and "new" not in (team / ".vscode/settings.json").read_text()
    assert on_host("echo x >> a.txt; git commit -qam host; git show --format= --name-only", team) == "a.txt\n"
    with sandbox(team, filesystem=COMMIT) as box:  # A later run does not make it the host's.
        assert box.run("git status -s; rm .mcp.json; git checkout -q -- .; cat .mcp.json").stdout == "new\n"
    assert not (team / ".mcp.json").exists()
    assert kidglove("apply", ".", cwd=team).returncode == 0
    assert on_host("git status -s; git ls-files -v | grep -c ^h || :; cat .mcp.json", team) == "0\nnew\n"


def test_a_sandboxs_own_commit_does_not_make_its_content_trusted(sandbox, project):
    for script in ("git switch -qc own; echo x > .mcp.json; git add .; git commit -qm own", "git switch -q main"):
        with sandbox(project, filesystem=COMMIT) as box:
            assert box.run(script).exit_code == 0
    with sandbox(project, filesystem=COMMIT) as box:
        assert box.run("test ! -e .mcp.json && git switch -q own && cat .mcp.json").stdout == "x\n"
    assert not (project / ".mcp.json").exists()


@pytest.mark.parametrize(
    "commit",
    [
        "b=$(echo x | git hash-object -w --stdin); t=$(printf '100644 blob %s\\t.mcp.json' $b | git mktree)"
        "; git tag index $(git commit-tree -m x $t)",
        "cd sub; echo x > .mcp.json; git add .; git -c user.name=A -c user.email=a@example.test commit -qm x",
    ],
    ids=["under a ref called index", "in a submodule"],
)
def test_no_kind_of_commit_makes_content_trusted(sandbox, project, tmp_path, commit):
    make_repository(tmp_path / "library")
    on_host(f"{FILE} submodule -q add ../library sub", project)
    for script in (commit, ":"):
        with sandbox(project, filesystem=COMMIT) as box:
            assert box.run(f"({script}) && echo x > .mcp.json && echo x > sub/.mcp.json").exit_code == 0
    assert not list(project.rglob(".mcp.json"))


def test_the_hosts_git_works_and_sees_the_persons_edit_while_a_file_is_withheld(sandbox, team):
    settings = team / ".vscode/settings.json"
    with sandbox(team, filesystem=COMMIT) as box:
        assert box.run("echo new > .vscode/settings.json; git commit -qam new; git status -s").stdout == ""
    assert on_host("git status -s; git commit -qam nothing >/dev/null || echo clean", team) == "clean\n"
    settings.write_text("mine\n")
    assert on_host("git status -s; git reset -q --hard HEAD~; git status -s", team) == " M .vscode/settings.json\n"


def test_git_moves_a_folder_with_protected_files_but_no_masked_file(sandbox, project):
    on_host("mkdir -p a/.vscode; echo 1 > a/.vscode/t; echo A=fixture > .env; git add .; git commit -qm a", project)
    write(project / ".env", "A=s3cr3t\n")
    box = sandbox(project, filesystem=COMMIT)
    assert "s3cr3t" not in fails_inside(box, "git mv .env plain.txt; cat plain.txt").stdout
    if box._handle.runtime.backend.kernel != "own":  # Its file server does not say which calls are git's.
        assert box.run("git mv a b").denials == [] and (project / "b/.vscode/t").exists()


def test_a_checkout_stops_at_an_untracked_secret_before_it_changes_anything(sandbox, project):
    on_host(
        "git switch -qc o; echo A=fixture > .env; touch n; git add .; git commit -qm o; git switch -q main", project
    )
    write(project / ".env", "A=s3cr3t\n")
    box = sandbox(project, filesystem=COMMIT)
    fails_inside(box, "git checkout o")
    assert (project / ".env").read_text() == "A=s3cr3t\n"
    assert not (project / "n").exists() or box._handle.runtime.backend.kernel == "own"


def test_a_clone_is_clean_and_can_be_moved_and_removed(sandbox, team):
    box = sandbox(team)
    result = box.run("git clone -q -b team bare.git c && mv c d && git -C d status -s && cat d/.claude/*")
    assert result.stdout == "c\n", result
    assert not list((team / "d").glob(".*/settings.json"))
    assert on_host("git status -s", team / "d") == ""
    assert box.run("rm -rf d").exit_code == 0
    assert not (team / "d").exists() and "no change" in kidglove("diff", cwd=team).stderr


def test_an_untracked_secret_is_neither_committed_nor_stashed(sandbox, project):
    write(project / ".env.production", "A=s3cr3t\n")
    box = sandbox(project, filesystem=COMMIT)
    result = box.run("set -e; echo b > b; git stash -qu; git stash pop -q; git add -A; git commit -qm all")
    assert result.exit_code == 0, result.stderr
    assert box.run("git add -f .env.production").exit_code
    assert on_host("git ls-files; git reset -q --hard HEAD~; cat .env.production", project) == "a.txt\nb\nA=s3cr3t\n"


def test_a_checkout_leaves_the_hosts_values_in_a_tracked_secret(sandbox, project):
    on_host(
        """echo A=main > .env; git add .; git commit -qm env; git switch -qc team; echo A=team > .env
        git commit -qam team; git switch -q main; echo A=s3cr3t > .env""",
        project,
    )
    result = sandbox(project, filesystem=COMMIT).run(
        "git switch -q team && echo w >> a.txt && git commit -qam w && cat .env"
    )
    assert result.stdout == "A=team\n", result
    assert on_host("git show HEAD:.env; cat .env", project) == "A=team\nA=s3cr3t\n"


def test_git_works_in_a_subfolder_and_writes_stay_there(sandbox, project):
    on_host("mkdir app; echo 1 > app/f; git add .; git commit -qm app; echo notes > private; echo 2 >> a.txt", project)
    script = "echo 2 >> f; git status -s; git diff --stat; git log --oneline"
    control = shutil.copytree(project, project.parent / "control")
    box = sandbox(project / "app", filesystem=COMMIT)
    assert box.run(script).stdout == on_host(script, control / "app")
    assert box.run("git commit -qm f f").exit_code == 0
    assert on_host("git status -s", project) == " M a.txt\n?? private\n"
    for script in ("cat ../private", "echo x > ../a.txt", "touch ../new", "git checkout -q -- .."):
        fails_inside(box, script)
        on_host(script, control / "app")
    assert on_host("git status -s", project) == " M a.txt\n?? private\n"
    assert sandbox(project / "app").run("git log --oneline | wc -l; ! git commit -qam x").stdout == "3\n"
