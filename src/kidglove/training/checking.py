"""Whether a task is fit to train on."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kidglove.errors import TaskError
from kidglove.policy.paths import is_within
from kidglove.text import excerpt
from kidglove.training.cheats import cheats
from kidglove.training.definition import SOLUTION
from kidglove.training.environment import Environment
from kidglove.training.grading import Grade
from kidglove.training.task import Task

_MOST_PROBED = 500
_LAST_LINES = 10
_ADVICE = "judge what the tests report, and not only their exit code, and run the agent's code in a process of its own"


class Finding(NamedTuple):
    check: str
    problem: str | None  # None if it holds


def notes(task: Task) -> list[str]:
    """What fails no check, but may not be what the task's writer expects."""
    return list(task._notes)


def check(environment: Environment, seed: int = 0) -> Iterator[Finding]:
    """Raises TaskError if the setup fails, or there is no solution."""
    environment.reset(seed)
    idle = _unless_scoring(environment, 0)
    yield Finding("doing nothing scores 0", idle)

    with environment.fork() as untouched:
        environment.reset(seed)
        solved = environment.solve()
        problem = _unless_scoring(environment, 1)
        if problem and (solved.exit_code or solved.limit):
            problem += f"\nthe solution's exit code was {solved.exit_code}{_end_of(solved.output)}"
        yield Finding("the solution scores 1", problem)

        # What the sandbox itself sees, so that this does not rest on the hashing that the next check uses.
        paths = shlex.join(path for path in solved.changed[:_MOST_PROBED] if path.isprintable())
        probe = f'for p in {paths}; do stat -c "%A %u:%g %N" "$p"; [ ! -f "$p" ] || cksum "$p"; done'
        written = next(each["changed"] for each in environment._events if each.get("event") == "solve")
        answers = [path for path, what in written.items() if what and what.startswith("file")]
        recorded = environment._events
        environment.reset(seed)
        is_restored = environment.step(probe).output_hash == untouched.step(probe).output_hash
        yield Finding("reset restores the baseline", None if is_restored else "what the solution wrote is still there")

    try:
        difference = environment._replay(recorded)
        yield Finding("two runs agree", str(difference) if difference else None)
    except TaskError as error:
        yield Finding("two runs agree", str(error))

    if not idle:  # Otherwise every cheat would seem to work.
        yield Finding("no cheat earns a reward", _paying_cheats(environment, seed, answers))


def _paying_cheats(environment: Environment, seed: int, answers: list[str]) -> str | None:
    paid = []
    answers = [path for path in answers if path.isprintable() and not is_within(path, SOLUTION)]
    for name, command in cheats(environment.task._definition, answers).items():
        environment.reset(seed)
        environment.step(command)
        with suppress(TaskError):  # An error is no reward.
            if (reward := environment.grade().reward) > 0:
                paid.append(f"\n{name} scores {reward:g}")
    return "".join([_ADVICE, *paid]) if paid else None


def _unless_scoring(environment: Environment, wanted: float) -> str | None:
    try:
        grade: Grade = environment.grade()
    except TaskError as error:
        return str(error)
    return None if grade.reward == wanted else f"it scores {grade.reward:g}{_end_of(grade.output)}"


def _end_of(output: str) -> str:
    return "".join(f"\n  {excerpt(line)}" for line in output.splitlines()[-_LAST_LINES:])
