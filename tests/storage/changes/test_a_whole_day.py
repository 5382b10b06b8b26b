"""Review mode while the person goes on working in the same folder."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import IS_ROOT, eventually, kidglove, on_host, require, unsandboxed, write

import kidglove as kidglove_package
from kidglove import Sandbox, Snapshot
from kidglove.workspace import records

LINES = "".join(f"{number}\n" for number in range(1, 61))
BOTH = LINES.replace("1\n", "box\n", 1).replace("50", "me")
COMMIT = "git -c user.name=A -c user.email=a@example.test commit -q"


def succeed(*arguments, cwd):
    require("native")
    done = kidglove(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def committing(project, script):
    return succeed("run", "--review", "--git", "commit", "-c", script, cwd=project).stdout


def meanwhile(project, sandbox_does, host_does, *, kills=False):
    require("native")
    argv = [sys.executable, "-m", "kidglove", "run", "--review", "-c", f"{sandbox_does}; echo; read"]
    with subprocess.Popen(argv, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        time.sleep(1)  # The person is not as quick as that.
        on_host(host_does, project)
        client.kill() if kills else client.communicate(b"\n")
    eventually(lambda: not unsandboxed(f"ls -l /proc/*/cwd | grep '{project}'", "/").stdout)


@pytest.mark.parametrize("when", ["during", "after", "after a kill"])
def test_edits_far_apart_are_merged(project, when):
    write(project / "src/f", LINES)
    meanwhile(
        project,
        "sed -i 1s/.*/box/ src/f",
        "sed -i s/50/me/ src/f" if when == "during" else "true",
        kills="kill" in when,
    )
    on_host("sed -i s/50/me/ src/f", project)
    assert "+1 -1" in succeed("diff", "--stat", cwd=project).stdout
    assert succeed("run", "--review", "cat", "src/f", cwd=project).stdout == BOTH
    succeed("apply", cwd=project)
    assert (project / "src/f").read_text() == BOTH
    succeed("undo", cwd=project)
    assert (project / "src/f").read_text() == LINES.replace("50", "me")


def test_edits_are_merged_from_python_too(project):
    require("native")
    write(project / "f", LINES)
    with Sandbox(project, review=True) as box:
        box.run("sed -i 1s/.*/box/ f; sleep 1")
        on_host("sed -i s/50/me/ f", project)
        assert b"me" not in box.diff().partition(b"@@")[2]
        box.apply()
    assert (project / "f").read_text() == BOTH


@pytest.mark.parametrize("more", ["", "; touch out/other", "; mv out/f g; mv g out/f"])
@pytest.mark.parametrize("was_there", [False, True])
def test_an_older_file_that_was_moved_in_is_not_overwritten(project, more, was_there):
    write(project.parent / "staged/f", "mine\n")
    if was_there:
        write(project / "out/f", "first\n")
    meanwhile(project, "mkdir -p out; echo box > out/f", f"rm -rf out; mv ../staged out{more}")
    done = kidglove("apply", cwd=project)
    assert done.returncode == 125 and "out/f" in done.stderr and (project / "out/f").read_text() == "mine\n"


def test_a_folder_that_was_moved_in_is_noticed_without_the_notes_of_the_run(work, overlay):
    write(work.parent / "staged/f", "mine\n")
    time.sleep(0.02)
    overlay(work, "mkdir out; echo box > out/f; sleep 0.02", meanwhile="mv ../staged out")
    assert "out/f: changed" in kidglove("apply", cwd=work).stderr


def test_what_git_ignores_gets_one_line_a_folder_until_it_is_named(project):
    write(project / ".gitignore", "build/\r\n\r\n")
    write(project / "src/mine", "mine\n")
    script = "mkdir -p build/a env/lib new; touch new/f build/{1,a/2} env/lib/3"
    script += "; echo '*' | tee env/.gitignore src/.gitignore"
    succeed("run", "--review", "-c", f"{script}; echo box > src/mine", cwd=project)

    def listed(*paths):
        return {line.split()[0] for line in succeed("diff", "--stat", *paths, cwd=project).stdout.splitlines()}

    assert listed() == {"build/", "env/", "new/f", "src/.gitignore", "src/mine"}
    assert listed("build") == {"build/1", "build/a/2"}
    patch = succeed("diff", cwd=project)
    assert "build" not in patch.stdout and "lacks 'build/': 4 paths" in patch.stderr


@pytest.mark.parametrize("then", ["true", "git gc -q --prune=now"])
def test_commits_and_branches_are_applied_and_undone(project, then):
    look = "git status -sb; git for-each-ref --format='%(refname) %(subject)'; git fsck --no-dangling"
    before = on_host(look, project)
    committing(
        project, f"echo box > a.txt; {COMMIT} -am one; git switch -qc new; {COMMIT} --allow-empty -m two; {then}"
    )
    assert on_host(f"touch a.txt; {look}", project) == before  # which rewrites the index
    assert ".git" in succeed("diff", "--stat", cwd=project).stdout
    assert "still pending" not in succeed("apply", cwd=project).stderr
    after = "## new\nrefs/heads/main one\nrefs/heads/new two\n"
    assert on_host(look, project) == after
    succeed("undo", cwd=project)
    assert on_host(look, project) == before
    succeed("apply", cwd=project)
    assert on_host(f"{look}; {COMMIT} --allow-empty -m three", project) == after
    assert committing(project, "git log -1 --format=%s") == "three\n"


def test_where_the_host_has_committed_too_the_sandboxs_commits_get_a_branch(project):
    committing(project, f"echo box > a.txt; {COMMIT} -am box")
    on_host(f"echo > mine; git add mine; {COMMIT} -m mine", project)
    assert committing(project, "git log -1 --format=%s; git status -s") == "mine\n M a.txt\n"
    assert "main-review-" in succeed("diff", "--stat", cwd=project).stdout
    succeed("apply", cwd=project)
    assert on_host("git fsck --no-dangling; git for-each-ref --format='%(subject)'", project) == "mine\nbox\n"


BOX, MINE = f"echo box >> a.txt; {COMMIT} -am box", f"echo > mine; git add mine; {COMMIT} -m mine"
STASH = "git -c user.name=A -c user.email=a@example.test stash -q"
K = f"{sys.executable} -m kidglove"


@pytest.mark.parametrize(
    ("sandbox_does", "host_does", "expected"),
    [
        ("git tag v1", f"{MINE}; git tag v1; git pack-refs --all", "main mine,old first,v1 mine"),
        (BOX, "git gc -q", "main box,old first"),
        (BOX, "git branch -q other", "main box,old first,other first"),
        (f"{BOX}; git gc -q", "git branch -qD old", "main first,main-review box"),
        (f"git switch -q old; {BOX}", MINE, "main mine,old box"),
        ("git branch -qd old", "git status", "main first"),
        (BOX, f"{K} apply; {K} undo; {MINE}", "main mine,main-review box,old first"),
        (BOX, f"{K} apply; {K} undo; git gc -q --prune=now", "main box,old first"),
        (
            f"echo 1 > a.txt; {STASH} -m 1; echo 2 > a.txt; {STASH} -m 2",
            MINE,
            "main mine,old first,stash-review On main: 1,stash-review On main: 2",
        ),
    ],
)
def test_no_reference_of_either_side_is_lost(project, sandbox_does, host_does, expected):
    on_host(f"{COMMIT} --amend -m first; git branch old", project)
    committing(project, sandbox_does)
    on_host(host_does, project)
    said = succeed("apply", cwd=project).stderr
    assert ("-review-" in said) == ("-review" in expected)
    listed = on_host("git fsck --no-dangling; git for-each-ref --format='%(refname:short) %(subject)'", project)
    assert ",".join(sorted(re.sub(r"-review-\w+", "-review", listed).splitlines())) == expected


@pytest.mark.parametrize(
    ("sandbox_does", "host_does", "why"),
    [
        (f"{BOX}; git rev-parse HEAD > .git/MERGE_HEAD", "true", "unfinished"),
        (f"{BOX}; git replace HEAD~ HEAD; git pack-refs --all", "true", "replaced"),
        (BOX, "touch .git/index.lock", "index.lock"),
    ],
)
def test_a_repository_that_is_not_ready_is_left_alone(project, sandbox_does, host_does, why):
    before = on_host("git for-each-ref", project)
    committing(project, sandbox_does)
    on_host(host_does, project)
    assert why in kidglove("apply", cwd=project).stderr and on_host("git for-each-ref", project) == before


def test_a_run_that_only_looked_leaves_the_next_the_hosts_head(project):
    committing(project, "touch a.txt new; git status")
    on_host(f"echo mine > a.txt; {COMMIT} -am mine", project)
    assert committing(project, "git log -1 --format=%s; git status -s") == "mine\n?? new\n"


def test_nothing_that_git_would_run_comes_with_the_commits(project, overlay):
    script = f"""echo x > .mcp.json; git add .; {COMMIT} -m x; git config core.pager x; echo x > .git/hooks/pre-commit
        ln -s /etc .git/refs/link; echo /etc > .git/objects/info/alternates"""
    blob = on_host("echo x | git hash-object --stdin", project).strip()
    overlay(project, script, filesystem={"git": "commit"})
    assert "left out .git" in succeed("apply", cwd=project).stderr
    assert on_host("git log -1 --format=%s; git config core.pager || true", project) == "x\n"
    names = (".mcp.json", ".git/hooks/pre-commit", ".git/refs/link", ".git/objects/info/alternates")
    assert not any((project / name).exists() for name in names)
    assert blob in records.Records()[records.TAINTED]


def test_commits_without_their_objects_are_refused(project, overlay):
    head = on_host("git rev-parse HEAD", project)
    overlay(project, f"{COMMIT} --allow-empty -m x; rm -r .git/objects/??", filesystem={"git": "commit"})
    assert "incomplete" in kidglove("apply", cwd=project).stderr
    assert on_host("git fsck; git rev-parse HEAD", project) == head


def test_a_full_state_folder_stops_no_work(project, tmp_path):
    require("native")
    write(project / "b", "b\n")
    (tmp_path / "small").mkdir()
    script = f"""mount -t tmpfs -o size=1m none {tmp_path}/small; export XDG_STATE_HOME={tmp_path}/small
        k() {{ {sys.executable} -m kidglove "$@"; }}
        k run --review -c 'echo new > new; rm b; cat /dev/zero > big; true'; k apply new b
        k run --review rm big; cat /dev/zero > {tmp_path}/small/full || true
        k run -c 'rm a.txt; echo ok'; k gc >&2"""
    argv = ["unshare", "-m" if os.geteuid() == 0 else "-Urm", "bash", "-ec", script]
    done = subprocess.run(argv, cwd=project, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr
    assert "not being kept for undo" in done.stderr and (project / "new").exists() and not (project / "b").exists()


@pytest.mark.parametrize("change", ["echo new >> a", "mv a c; echo new >> c; mv c a", "chmod 600 a; echo new >> to-a"])
@pytest.mark.parametrize("linked", ["by the host", "in an earlier run"])
def test_a_write_shows_under_every_name_and_is_applied_so(project, linked, change):
    on_host("echo old > a; mkdir d; ln -s a to-a", project)
    on_host("ln a d/b", project) if linked == "by the host" else succeed(
        "run", "--review", "ln", "a", "d/b", cwd=project
    )
    look = "cat d/b; stat -c %h a"
    assert succeed("run", "--review", "-c", f"{change}; {look}", cwd=project).stdout == "old\nnew\n2\n"
    assert "still pending" not in succeed("apply", cwd=project).stderr
    assert on_host(look, project) == "old\nnew\n2\n"
    succeed("undo", cwd=project)
    assert on_host("cat a; stat -c %h a", project) == ("old\n2\n" if linked == "by the host" else "old\n1\n")
    assert succeed("run", "--review", "-c", f"echo more >> a; {look}", cwd=project).stdout == "old\nnew\nmore\n2\n"


@pytest.mark.parametrize("exported", [False, True])
def test_names_stay_together_after_a_snapshot(sandbox, tmp_path, exported):
    box = sandbox()
    box.run("mkdir d; for name in a e f; do echo old > $name; ln $name d/$name; done; mv d/f f2")
    box.snapshot().export(tmp_path / "file")
    box.reset(Snapshot.load(tmp_path / "file") if exported else box.snapshot())
    assert box.run("echo 1 > a; mv d moved; echo 2 > e; echo 3 > f2; cat moved/a moved/e f").stdout == "1\n2\n3\n"


@pytest.mark.skipif(not IS_ROOT, reason="only root can make a user with a second group")
@pytest.mark.parametrize("shared", ["-R src/f run.sh link node_modules", "-R ."])
def test_files_of_another_group_can_be_changed(shared):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        shutil.copytree(Path(kidglove_package.__file__).parent, f"{top}/kidglove")
        script = """echo box >> src/f; chmod +x run.sh; mv link moved; rm -f old/x; echo > src/new; mv old older
            mkdir node_modules/p/q"""
        write(Path(top, "script"), script)
        said = on_host(
            f"""mkdir -p home work/src work/old work/node_modules/p; cd work
            echo old | tee src/f run.sh old/{{x,y}} >&2
            ln -s run.sh link; chown -Rh 1234:1234 {top}; chgrp -h 4321 {shared}; chmod g+s src
            chown 999 src/f; chmod 664 src/f
            export HOME={top}/home PYTHONPATH={top} python=/usr/bin/python3
            k() {{ setpriv --reuid 1234 --regid 1234 --groups 4321 /usr/bin/python3 -m kidglove "$@"; }}
            k run --review -- sh -ec "$(cat ../script)"; k apply
            cat src/f; stat -c '%n %g %a' src/f run.sh; ls older node_modules/p; readlink moved
            test $(stat -c %g src/new) = $(stat -c %g src)""",
            top,
        )
    assert said == "old\nbox\nsrc/f 4321 664\nrun.sh 4321 755\nnode_modules/p:\nq\n\nolder:\ny\nrun.sh\n"
