"""`kidglove env`."""

import os
import signal
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

from kidglove import Environment, KidgloveError, Policy, Task
from kidglove.cli.output import say
from kidglove.storage.images.progress import Progress
from kidglove.text import printable
from kidglove.training import batch, checking, episode
from kidglove.training.batch import Results
from kidglove.training.environment import Options
from kidglove.training.jobs import Job, Outcome, agent_named

_EXAMPLES = """examples:
  kidglove env check tasks/fix-the-bug
  kidglove env run tasks --agent my_agent:play --results results.jsonl --episodes episodes
  kidglove env replay episodes/*.jsonl"""
_MOST_ERRORS_SHOWN = 5
_BAR = 20


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)
    summaries = {
        "check": "test that a task's solution scores 1, nothing and cheats score 0, and runs agree",
        "run": "run and grade many tasks",
        "replay": "run episodes again, and name the first step and file that differ",
    }
    check, run, replay = (
        actions.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EXAMPLES
        ).add_argument
        for name, summary in summaries.items()
    )
    for add in (check, run):
        add("tasks", metavar="TASK", nargs="+", help="a task's folder, or a folder of tasks")
        add("--pin-clock", action="store_true", help="start each program's clock at a fixed time")
        add("--seed-random", action="store_true", help="seed the C library's getrandom")
    run("--agent", default="solution", help="solution (the default), nothing, or MODULE:FUNCTION")
    run("--seeds", type=_count, default=1, metavar="N", help="run each task with the seeds 0 to N-1")
    run("--max-steps", type=_count, metavar="N", help="the most commands in an episode")
    run("--jobs", type=_count, metavar="N", help="how many run at once; default: one for each processor")
    run("--cluster", metavar="ADDRESS", help="run on a Ray cluster: its head's HOST:PORT, or auto")
    run("--results", metavar="FILE", help="add each result here, and pass over those that it has")
    run("--episodes", metavar="DIR", help="keep each episode here, for replay")
    replay("episodes", metavar="EPISODE", nargs="+")
    replay("--task", metavar="DIR", help="use this task instead of the folder that the episode names")
    for add in (check, run, replay):
        add("--policy", metavar="FILE", help="limits and hosts; no policy is read without this")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 8 and int(text)):
        raise ArgumentTypeError("it takes a whole number from 1 to 9999999")
    return int(text)


def main(options: Namespace) -> int:
    policy = Policy.load(options.policy) if options.policy else None
    return {"check": _check, "run": _run, "replay": _replay}[options.action](options, policy)


def _show(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), flush=True)


def _check(options: Namespace, policy: Policy | None) -> int:
    folders, failures = batch.task_folders(options.tasks), 0
    for folder in folders:
        _show(printable(folder))
        try:
            with Environment(folder, policy, pin_clock=options.pin_clock, seed_random=options.seed_random) as fresh:
                for note in checking.notes(fresh.task):
                    _show(f"  note    {note}")
                for check, problem in checking.check(fresh):
                    failures += bool(problem)
                    _show(f"  FAILED  {check}: {problem}".replace("\n", "\n    ") if problem else f"  ok      {check}")
        except KidgloveError as error:
            if len(folders) == 1:
                raise
            failures += 1
            _show(f"  FAILED  {error}")
    return int(failures > 0)


def _run(options: Namespace, policy: Policy | None) -> int:
    from kidglove.training.jobs import run_here

    if ":" in options.agent:
        sys.path.append(os.getcwd())
    agent_named(options.agent)
    chosen = Options(options.max_steps, pin_clock=options.pin_clock, seed_random=options.seed_random)
    folders = batch.task_folders(options.tasks)
    work = batch.Batch(folders, range(options.seeds), options.agent, policy, chosen, options.episodes)
    workers = min(options.jobs or len(os.sched_getaffinity(0)), len(folders) * options.seeds)
    began = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a job scheduler sends, so that workers are ended
    with ExitStack() as stack:
        results = stack.enter_context(closing(Results(options.results))) if options.results else None
        display = stack.enter_context(Progress(True))

        def schedule(jobs: Iterable[Job]) -> Iterator[Outcome]:
            if options.cluster is not None:
                from kidglove.service.fleet.episodes import run_on

                folder = os.getcwd() if ":" in options.agent else None
                return stack.enter_context(closing(run_on(options.cluster, jobs, options.jobs, folder)))
            return stack.enter_context(closing(run_here(jobs, workers)))

        def draw(tally: batch.Tally) -> None:
            bar = "#" * (_BAR * tally.done // tally.total)
            display.say(f"[{bar:<{_BAR}}] {tally.done} of {tally.total}, errors: {len(tally.errors)}")

        try:
            tally = batch.run(work, schedule, results, draw)
        except KeyboardInterrupt:
            stack.close()
            say("stopped: " + ("run the same command to go on" if results else "--results would let a run resume"))
            raise
    _summarise(tally, time.monotonic() - began)
    return int(bool(tally.errors))


def _summarise(tally: batch.Tally, seconds: float) -> None:
    for outcome in tally.errors[:_MOST_ERRORS_SHOWN]:
        say(f"{outcome['task']}: {outcome['error']}")
    rewards = tally.rewards
    rows = {
        "episodes": f"{tally.total}" + f" ({tally.resumed} from an earlier run)" * bool(tally.resumed),
        "scored 1": sum(reward == 1 for reward in rewards),
        "scored 0": sum(reward == 0 for reward in rewards),
        "mean reward": f"{sum(rewards) / len(rewards):.3f}" if rewards else "none",
        "errors": len(tally.errors),
        "time": f"{seconds:.1f} s",
    }
    _show("\n".join(f"{name:<13}{value}" for name, value in rows.items()))


def _replay(options: Namespace, policy: Policy | None) -> int:
    differing = 0
    for path in options.episodes:
        events = episode.load(path)
        folder = options.task or events[0]["folder"]
        if not folder or "\0" in folder:
            raise KidgloveError(f"{path} names no task's folder: give --task, or use Environment.replay in Python")
        task = Task.load(folder)
        if task._digest != events[0]["task_hash"]:
            say(f"{folder} has changed since {path} was recorded")
        with Environment(task, policy) as environment:
            difference = environment._replay(events)
            differing += bool(difference)
            _show(f"{printable(path)}: {difference or f'identical, steps: {environment._steps}'}")
    return int(differing > 0)
