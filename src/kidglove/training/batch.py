"""Many tasks: finding them, passing over what is done, and keeping the results. Where jobs run is not decided here."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kidglove.errors import KidgloveError, TaskError
from kidglove.host.sessions import label_for
from kidglove.policy.model import Policy
from kidglove.text import printable
from kidglove.training import episode
from kidglove.training.environment import Options
from kidglove.training.job import Job, Outcome, blank_outcome
from kidglove.training.results import Results
from kidglove.training.task import Task

Scheduler = Callable[[Iterable[Job]], Iterator[Outcome]]


class Batch(NamedTuple):
    folders: Sequence[str]
    seeds: Sequence[int] = (0,)
    agent: str = "solution"
    policy: Policy | None = None
    options: Options = Options()
    episodes: str | None = None  # a folder to keep them in


class Tally:
    def __init__(self, total: int) -> None:
        self.total = total
        self.rewards: list[float] = []
        self.errors: list[Outcome] = []
        self.resumed = 0

    @property
    def done(self) -> int:
        return len(self.rewards) + len(self.errors)


def task_folders(paths: Iterable[str]) -> list[str]:
    """Each path is a task, or holds tasks at any depth."""
    found: dict[str, str] = {}
    for path in paths:
        tasks = []
        for folder, beneath, names in os.walk(path):
            beneath[:] = [] if "task.toml" in names else sorted(name for name in beneath if not name.startswith("."))
            tasks += [folder] * ("task.toml" in names)
        if not tasks:
            raise TaskError(f"{printable(path)} is not a task and holds none: a task is a folder with a task.toml")
        found |= {os.path.realpath(folder): folder for folder in tasks}
    return list(found.values())


def run(batch: Batch, schedule: Scheduler, results: Results | None, on_progress: Callable[[Tally], None]) -> Tally:
    tally = Tally(len(batch.folders) * len(batch.seeds))

    def keep(outcome: Outcome) -> None:
        if events := outcome["episode"]:
            label = label_for(outcome["task"].replace("/", "-")).rpartition("-")[0]
            outcome["episode"] = f"{batch.episodes}/{label}-{outcome['seed']}-{outcome['key'][:12]}.jsonl"
            episode.save(outcome["episode"], events)
        if results:
            results.add(outcome)
        if outcome["reward"] is None:
            tally.errors.append(outcome)
        else:
            tally.rewards.append(outcome["reward"])
        on_progress(tally)

    def jobs() -> Iterator[Job]:
        for folder in batch.folders:
            try:
                task = Task.load(folder)
            except TaskError as error:
                for seed in batch.seeds:
                    keep(blank_outcome(os.path.basename(folder), batch.agent, seed) | {"error": str(error)})
                continue
            for seed in batch.seeds:
                job = Job(task, batch.agent, seed, batch.policy, batch.options, bool(batch.episodes))
                if results and job.key in results.rewards:
                    tally.rewards.append(results.rewards[job.key])
                    tally.resumed += 1
                else:
                    yield job

    if batch.episodes:
        try:
            os.makedirs(batch.episodes, exist_ok=True)
        except OSError as error:
            raise KidgloveError(
                f"cannot keep episodes in {printable(batch.episodes)} ({error.strerror}): name a folder"
            ) from None
    on_progress(tally)
    for outcome in schedule(jobs()):
        keep(outcome)
    return tally
