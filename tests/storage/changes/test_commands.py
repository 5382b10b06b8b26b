"""Review mode from the command line, through real sandboxes."""

import os
import pty
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import KIDGLOVE, kidglove, on_host, require, unsandboxed, write

from kidglove import Sandbox
from kidglove.storage.changes import change_actions
from kidglove.storage.changes.pending import Pending
from kidglove.storage.undo import actions


def succeed(*arguments, cwd):
    done = kidglove(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def git_apply(patch, folder):
    done = subprocess.run(["git", "apply", "--allow-empty"], input=patch, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr


def as_git_sees(tree):
    return {path: (mode & 0o170100, content) for path, (mode, content, _) in tree.items() if content is not None}


@pytest.mark.parametrize("way_back", [["discard"], ["apply", "undo"]], ids=" ".join)
def test_rm_rf_is_reversible(project, picture, way_back):
    require("native")
    write(project / ".env", "KEY=hunter2\n")
    on_host(r"mkdir -p src/deep; printf '\0\1' > src/deep/blob; chmod 750 src/deep/blob; ln -s a.txt link", project)
    original = picture(project, times=True)
    done = kidglove("run", "--review", "-c", "rm -rf ./* ./.[!.]*; ls -A", cwd=project)
    assert done.stdout.split() == [".env", ".git"], done.stderr
    assert picture(project, times=True) == original
    for command in way_back:
        succeed(command, "-C", project, cwd="/")
        assert (project / "src").exists() == (command != "apply")
    assert picture(project, times=True) == original


def test_the_terminal_gets_colour_and_no_escapes_of_the_sandbox(work, overlay):
    overlay(work, r"printf 'x\e]0;title\a\r\302\233\377\n' | tee a > $'name\e[2J\n'; chmod 700 src")
    ours, theirs = pty.openpty()
    subprocess.run([*KIDGLOVE, "diff"], cwd=work, stdout=theirs, env=os.environ | {"TERM": "xterm", "NO_COLOR": ""})
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):
        while True:
            shown += os.read(ours, 65536)
    os.close(ours)
    text = shown.decode()
    assert "\x1b[31m-one\x1b[0m" in text and r"+x\x1b]0;title\x07\r\x9b\udcff" in text
    for ours in ("\x1b[0m", "\x1b[1m", "\x1b[31m", "\x1b[32m", "\x1b[36m", "\r\n"):
        text = text.replace(ours, "")
    assert text.isprintable()
    assert succeed("diff", "--stat", cwd=work).stdout.splitlines() == [
        "a             | +1 -1",
        r"name\x1b[2J\n | new file, +1 -0",
        "src           | mode 755 to 700",
    ]


def test_a_change_is_chosen_by_id_and_mistakes_are_explained(work, overlay):
    assert "kidglove run --review" in kidglove("diff", cwd=work).stderr
    overlay(work, "echo first | tee a b .envrc")
    first = change_actions.difference(work, None, binary=False).id
    overlay(work, "echo second > a", fresh=True)
    assert "+second" in succeed("diff", cwd=work).stdout
    refused = kidglove("discard", "00000000", cwd=work)
    assert refused.returncode == 125 and first in refused.stderr
    assert "+second" in succeed("diff", "a", cwd=work).stdout
    assert f"there is one in {work}," in kidglove("diff", cwd=work / "src").stderr
    said = succeed("apply", first, "b", ".envrc", cwd=work).stderr
    assert "left out .envrc: it is protected" in said and "still pending" in said
    assert on_host("cat a b", work) == "one\nfirst\n"


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(*[st.lists(st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\n", b"-- x\n", b"d", b"\xff"]), max_size=30)] * 2)
def test_git_applies_any_edit_of_text(tmp_path, old, new):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    write(folder / "f", b"".join(old))
    pending = Pending.open(str(folder))
    write(Path(pending.folder, "upper/f"), b"".join(new))
    git_apply(change_actions.patch(folder, None), folder)
    pending.end()
    assert (folder / "f").read_bytes() == b"".join(new)


NAMES = ["a", "src", "deep", "docs", "link", "blob", "new", 'o d\td\n"é\\']
paths = st.lists(st.sampled_from(NAMES), min_size=1, max_size=2).map("/".join) | st.sampled_from(
    ["src/c", "src/deep/d"]
)
OPERATIONS = [
    "echo text > {0}",
    "printf 'no newline' >> {0}",
    r"printf '\0\377' >> {0}",
    ": > {0}",
    "rm -rf {0}",
    "mkdir -p {0}",
    "rm -rf {0}; mkdir {0}; echo inner > {0}/a",
    "rm -rf {0}; echo file > {0}",
    "rm -rf {0}; ln -s {1} {0}",
    "chmod 700 {0}",
    "chmod 755 {0}",
    "test -d {0} -a -e {1} || mv -T {0} {1}",
    "test -e {1} || cp -PRT {0} {1}",
]
operations = st.builds(lambda form, *at: form.format(*map(shlex.quote, at)), st.sampled_from(OPERATIONS), paths, paths)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(operations, min_size=4, max_size=12), min_size=1, max_size=2))
def test_random_operations_give_the_same_tree_as_doing_them_directly(work, picture, runs):
    require("native")
    top = Path(tempfile.mkdtemp(dir=work.parent))
    direct, reviewed, patched = (shutil.copytree(work, top / name, symlinks=True) for name in "drp")
    original = picture(reviewed, times=True)
    for run in runs:
        script = "\n".join(["umask 022", *run])
        unsandboxed(script, direct)
        with Sandbox(reviewed, review=Pending.open(str(reviewed))) as box:
            box.run(["bash", "-c", script])
    assert picture(reviewed, times=True) == original
    if picture(direct) != picture(reviewed):
        patch = change_actions.patch(reviewed, None)
        git_apply(patch, patched)
        assert as_git_sees(picture(patched)) == as_git_sees(picture(direct))
        assert change_actions.apply(reviewed, None) == []
        assert picture(reviewed) == picture(direct)
        actions.undo(str(reviewed))
        assert picture(reviewed, times=True) == original
        assert change_actions.patch(reviewed, None) == patch
