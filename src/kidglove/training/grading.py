"""Grading, in a sandbox that the agent has never been in.

Its layers are put together from outside, so no program that the agent could have replaced has a part in that.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kidglove.api import transfer
from kidglove.api.sandbox import Sandbox
from kidglove.api.state import WORKSPACE
from kidglove.errors import TaskError
from kidglove.host.sessions import Session
from kidglove.images.model import part_name
from kidglove.layers import privileged
from kidglove.layers.snapshots import Snapshot
from kidglove.layers.walk import OPAQUE
from kidglove.policy.paths import is_within
from kidglove.record import Record
from kidglove.training import files, outputs, rewards
from kidglove.training.definition import TEST_SCRIPT, TESTS, VERDICTS, Definition
from kidglove.training.stage import Stage, last_lines

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_SCRIPT = f"{TESTS}/{TEST_SCRIPT}"
_LARGEST_VERDICT = 1 << 16
_LONGEST_OUTPUT = 30_000


class Grade(Record):
    reward: float
    scores: dict[str, float]  # all that the grader gave, with "reward"
    output: str  # the end of what it printed, which may give the tests away


class _Stacked(Snapshot):
    """A snapshot with one more layer for some parts, which are folders of that name in `folder`. It is never stored."""

    def __init__(self, beneath: Snapshot, folder: str) -> None:
        vars(self).update(vars(beneath))
        self._added = {part: f"{folder}/{part}" for part in os.listdir(folder)}

    def _layers(self, part: str) -> tuple[str, ...]:
        added = (self._added[part],) if part in self._added else ()
        return added + super()._layers(part)


def grade(task: Definition, box: Sandbox, agent: Stage, grader: Stage, seed: int) -> Grade:
    written = box.snapshot()
    with _scratch() as folder:
        _lay_tests(task.tests, f"{folder}/{part_name('/')}")
        if task.outputs is not None:
            privileged.call(outputs.carry, list(_outputs(task.outputs, written, agent, grader, box, folder)))
        start = _Stacked(written if task.outputs is None else grader.baseline, folder)
        is_alike = grader.policy == agent.policy
        with box._sibling(start) if is_alike else Sandbox(policy=grader.policy, snapshot=start) as clean:
            grader.enter(clean, seed)
            return _run(clean, grader)


@contextmanager
def _scratch() -> Iterator[str]:
    session = Session()
    try:
        yield session.folder
    finally:
        privileged.remove(session.folder)
        session.release()


def _lay_tests(tests: files.Files, layer: str) -> None:
    """An opaque folder hides whatever the agent left under that name."""
    for path, mode in {"": 0o755, "/logs": 0o755, VERDICTS: 0o755, **({TESTS: 0o755} if tests else {})}.items():
        os.mkdir(layer + path)
        os.chmod(layer + path, mode)
        if path in (VERDICTS, TESTS):
            os.setxattr(layer + path, OPAQUE, b"y")
    files.write(tests, layer + TESTS)


def _outputs(
    paths: Iterable[str], written: Snapshot, agent: Stage, grader: Stage, box: Sandbox, folder: str
) -> Iterator[outputs.Output]:
    agents_parts = box._core.state.targets
    graders_parts = {part: target for part, target in agents_parts.items() if target in _TEMPORARY}
    graders_parts |= {} if grader.image.workdir else {WORKSPACE: "/workspace"}
    graders_parts |= {part_name(each.target): each.target for each in grader.image.mounts}
    image_layers = {part_name(each.target): each.layers for each in grader.image.mounts}
    for path in paths:
        for each in (path, *(target for target in agents_parts.values() if target != path and is_within(target, path))):
            (part, names), (new_part, new_names) = _locate(each, agents_parts), _locate(each, graders_parts)
            layers = written._layers(part)
            if grader.baseline == agent.baseline:  # The grader has the lowest already.
                layers = layers[: len(layers) - len(agent.baseline._layers(part))]
            if layers:
                beneath = grader.baseline._layers(new_part) + image_layers.get(new_part, ())
                yield outputs.Output(layers, names, f"{folder}/{new_part}", new_names, beneath)


def _locate(path: str, parts: dict[str, str]) -> tuple[str, tuple[str, ...]]:
    part = max((part for part, target in parts.items() if is_within(path, target)), key=lambda part: len(parts[part]))
    return part, tuple(filter(None, path.removeprefix(parts[part]).split("/")))


def _run(box: Sandbox, grader: Stage) -> Grade:
    def verdict(name: str) -> bytes | None:
        try:
            return transfer.read(box._core.wing, f"{VERDICTS}/{name}", most=_LARGEST_VERDICT)
        except FileNotFoundError:
            return None
        except OSError:
            raise ValueError(f"left a {name} that is not a plain file of at most 64 KiB") from None

    if account := box._core.account(grader.user):
        box.run(["chown", str(account.user), VERDICTS], user="root")
    try:
        script = f"umask 022; exec 2>&1; [ ! -x {_SCRIPT} ] || exec {_SCRIPT}; exec bash {_SCRIPT}"
        result = box.run(script, cwd=grader.workdir, user=grader.user, timeout=grader.role.seconds)
    except OSError as error:
        raise TaskError(f"the grader cannot start in its working folder: {error.strerror}") from None
    box._core.wing.control("kill_all", limit=None)
    try:
        if result.limit in ("timeout", "output"):
            raise ValueError(f"was stopped at its {result.limit} limit")
        scores = rewards.parse(verdict(rewards.TEXT_FILE), verdict(rewards.JSON_FILE))
    except ValueError as problem:
        raise TaskError(
            f"the grader {problem}, so there is no reward. {TEST_SCRIPT} must write one to {VERDICTS}; its exit code"
            f" was {result.exit_code}{last_lines(box, result)}"
        ) from None
    return Grade(scores["reward"], scores, box._core.ledger.concealed(result.stdout)[-_LONGEST_OUTPUT:])
