"""A process is killed before each of its writes in turn. The next call must leave one side or the other."""

import itertools
import os
import signal

import pytest
from support import on_host

from kidglove import KidgloveError
from kidglove.storage.changes import change_actions
from kidglove.storage.changes.pending import Pending
from kidglove.storage.undo import actions
from kidglove.workspace import steps

SCRIPT = "echo s >> a; rm -r docs; ln -s a docs; rm blob; mkdir blob; echo s > blob/x; chmod 700 src"
WRITES = ("rename", "replace", "unlink", "rmdir", "mkdir", "symlink", "mknod", "chmod", "utime", "write", "link")


def is_killed_at(step, action):
    if (child := os.fork()) == 0:
        try:
            counter = itertools.count()

            def fatal(real):
                def call(*arguments, **options):
                    if next(counter) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*arguments, **options)

                return call

            for name in WRITES:
                setattr(os, name, fatal(getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("action", ["apply", "undo"])
def test_a_kill_at_any_step_is_finished_or_rolled_back(work, overlay, picture, action):
    original = picture(work, times=True)
    overlay(work, SCRIPT)
    patch = change_actions.patch(work, None)
    change_actions.apply(work, None)
    applied = picture(work)
    actions.undo(str(work))
    outcomes, was_half_done = set(), False
    for step in itertools.count():
        if action == "undo":
            change_actions.apply(work, None)
        if not is_killed_at(
            step, lambda: getattr(actions if action == "undo" else change_actions, action)(str(work), None)
        ):
            break
        was_half_done |= picture(work) != applied and picture(work, times=True) != original
        is_killed_at(step // 2, lambda: Pending.open(str(work)).end())  # The recovery is killed too.
        is_applied = Pending.open(str(work)).end() == 0
        outcomes.add(is_applied)
        if is_applied:
            assert picture(work) == applied, step
            actions.undo(str(work))
        assert picture(work, times=True) == original, step
        assert change_actions.patch(work, None) == patch, step
    assert outcomes == {True, False} and was_half_done


def test_an_edit_made_after_the_kill_is_not_rolled_back(work, overlay):
    overlay(work, "echo s > a; echo s > b")
    for step in itertools.count():
        assert is_killed_at(step, lambda: change_actions.apply(work, None))
        if (work / "a").read_text() == "s\n":
            break
        change_actions.patch(work, None)
    on_host("echo mine > a", work)
    with pytest.raises(KidgloveError, match="a: changed"):
        change_actions.apply(work, None)
    assert on_host("cat a b", work) == "mine\ntwo\n"


def test_a_killed_apply_is_not_trimmed_and_a_live_run_rolls_it_back(work, overlay, picture, sandbox):
    original = picture(work)
    overlay(work, "rm b; echo s > a")
    for step in itertools.count():
        change_actions.patch(work, None)
        assert is_killed_at(step, lambda: change_actions.apply(work, None))
        if not (work / "b").exists():
            break
    steps.note_bounds(steps.folder_for(str(work)), 1, 0)
    steps.trim(steps.folder_for(str(work)))
    sandbox(work)
    assert picture(work) == original


def test_a_full_disk_rolls_back(work, overlay, picture, monkeypatch):
    original = picture(work, times=True)
    overlay(work, SCRIPT)

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "symlink", full)
    with pytest.raises(KidgloveError, match=r"nothing was applied.*No space"):
        change_actions.apply(work, None)
    assert picture(work, times=True) == original
