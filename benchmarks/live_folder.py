"""What the supervisor costs work on many files, in a running sandbox. sandlock, with one denied file, is the peer."""

import os
import random
import shutil
import statistics
import subprocess
import time
from functools import cache, partial

from harness import has_sandlock, medians, ms, not_run, report, workspace

from kidglove import Policy, Sandbox

FILES = 10_000
WORK = (
    ("unpacking and removing 10,000 files", "mkdir x && tar -xf ../tree.tar -C x && rm -r x", 7, 2.5),
    ("searching them", "rg -c needle . >/dev/null", 15, 3),
    ("`git status` in them", "git status -s", 25, 1.5),
)


@cache
def repository(scratch):
    """With a tar file of its content beside it."""
    fill(project := workspace(workspace(scratch, "many"), "project"))
    prepare = """tar -cf ../tree.tar .; git init -q; git add .
        git -c user.name=A -c user.email=a@example.test commit -qm all
        echo A=1 > .env; sync; sleep 1; git status >/dev/null"""
    subprocess.run(["sh", "-ec", prepare], cwd=project, check=True)
    return project


def many_files(scratch):
    if not shutil.which("rg"):
        not_run("work on many files", "install ripgrep")
        return
    top = (project := repository(scratch)).parent
    with Sandbox(project, Policy(filesystem={"read": [top / "tree.tar"]})) as box:
        for measure, script, rounds, most in WORK:
            rivals = {"ours": partial(inside, box, script), "plain": partial(outside, project, script)}
            if has_sandlock():
                rivals["sandlock"] = partial(in_sandlock, project, script)
            took = medians(rounds, warm_up=1, **rivals)
            peer = f" (sandlock {took['sandlock'] / took['plain']:.2f}x)" if "sandlock" in took else ""
            plain = f"no sandbox {ms(took['plain'])}{peer}"
            report(measure, ms(took["ours"]), plain, took["ours"] / took["plain"], at_most=most)


def undoing(scratch):
    """The undo is timed in a running program, as `cp` needs no interpreter to start."""
    top = workspace(scratch, "undoing")
    fill(workspace(project := workspace(top, "project"), "tree"))
    took = {"ours": [], "copy": [], "inside": [], "outside": []}
    with Sandbox(project) as box:
        for _ in range(7):
            for name, work in (
                ("inside", partial(inside, box, "rm -rf tree")),
                ("ours", box.undo),
                ("copy", partial(outside, top, "cp -a project/tree copy")),
                (None, partial(outside, top, "diff -r project/tree copy")),
                ("outside", partial(outside, top, "rm -rf copy")),
            ):
                os.sync()
                began = time.perf_counter()
                work()
                took.get(name, []).append(time.perf_counter() - began)
    ours, copy, removal, plain = map(statistics.median, took.values())
    report("`rm -rf` of 10,000 files that were there", ms(removal), f"no sandbox {ms(plain)}", removal / plain)
    report("undoing that", ms(ours), f"`cp -a` {ms(copy)}", ours / copy, at_most=1.5)


def fill(folder):
    chance = random.Random(0)
    for number in range(FILES):
        path = folder / f"package{number // 1000}/module{number // 12}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("needle\n" + chance.randbytes(chance.randrange(100, 6000)).hex("\n", 30))


def inside(box, script):
    result = box.run(["sh", "-c", script])
    assert (result.exit_code, result.denials) == (0, []), result


def outside(project, script):
    subprocess.run(["sh", "-c", script], cwd=project, check=True, capture_output=True, stdin=subprocess.DEVNULL)


def in_sandlock(project, script):
    import sandlock

    readable = [*filter(os.path.exists, ("/usr", "/lib", "/lib64", "/bin", "/etc", "/proc")), str(project.parent)]
    box = sandlock.Sandbox(fs_readable=readable, fs_writable=[str(project), "/dev"], fs_denied=[f"{project}/.env"])
    result = box.run(["sh", "-c", f"cd '{project}' && export HOME=$PWD && {script}"])
    assert result.success, result


MEASURES = (many_files, undoing)
