"""A power failure is stood in for by another boot id, and by watching what is flushed when."""

import os
from pathlib import Path

import pytest
from support import kidglove

from kidglove import KidgloveError
from kidglove.storage.changes import change_actions, flushing
from kidglove.storage.changes.pending import Pending
from kidglove.storage.undo import actions
from kidglove.storage.workspace_store import WorkspaceStore


@pytest.fixture
def restart(work):
    def restart():
        for change in Path(WorkspaceStore.of(work).changes).iterdir():
            if (mark := change / "unflushed").is_symlink():
                mark.unlink()
                mark.symlink_to("an earlier boot")

    return restart


@pytest.fixture
def events(monkeypatch):
    """Each flush by its path, and each rename or removal by its name."""
    seen = []

    def watch(owner, name, describe):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (seen.append(describe(*a)), real(*a, **k))[1])

    for name in ("fsync", "fdatasync"):
        watch(os, name, lambda file: os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"))
    watch(os, "rename", lambda _, name: f"renamed to {name}")
    watch(os, "unlink", lambda name: f"removed {name}")
    watch(flushing.libc, "syncfs", lambda _: "everything")
    return seen


def in_order(events, *endings):
    rest = iter(events)
    return all(any(event.endswith(ending) for event in rest) for ending in endings)


def test_a_change_that_was_not_flushed_is_refused_after_a_restart(work, overlay, restart):
    overlay(work, "echo s > a", killed=True)
    restart()
    change_actions.collect()
    for refused in (lambda: change_actions.apply(work, None), lambda: Pending.open(str(work))):
        with pytest.raises(KidgloveError, match=r"machine went down.*kidglove discard"):
            refused()
    shown = kidglove("diff", cwd=work)
    assert "+s" in shown.stdout and "may be incomplete" in shown.stderr
    change_actions.discard(work, None)
    assert (work / "a").read_text() == "one\n"


def test_a_run_that_wrote_nothing_is_in_nobodys_way(work, overlay, restart):
    overlay(work, "true", killed=True)
    restart()
    overlay(work, "echo s > a")
    change_actions.apply(work, None)
    assert (work / "a").read_text() == "s\n"


@pytest.mark.parametrize("killed", [False, True])
def test_a_flushed_change_survives_a_restart(work, overlay, restart, killed):
    overlay(work, "echo s | tee a b", killed=killed)
    if killed:
        change_actions.apply(work, None, ["b"])
    restart()
    change_actions.apply(work, None)
    assert (work / "a").read_text() == "s\n"


@pytest.mark.parametrize(("script", "flushed"), [("echo s > src/c", "upper/src/c"), ("touch {1..70}", "everything")])
def test_a_run_is_flushed_before_its_mark_goes(work, overlay, events, script, flushed):
    overlay(work, script)
    assert in_order(events, flushed, "/unflushed")


def test_one_copy_of_each_file_is_always_on_disk(work, overlay, events):
    overlay(work, "echo s > a")
    events.clear()
    change_actions.apply(work, None)
    assert in_order(events, "/1", "/steps", "renamed to a", "wörk/a", "/journal", "removed a", "/unfinished")
    events.clear()
    actions.undo(str(work))
    assert in_order(events, "upper/a", "/steps", "renamed to a", "wörk/a", "/journal", "/1", "/unfinished")
