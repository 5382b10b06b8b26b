"""Many tasks: finding them, passing over what is done, and keeping the results. Where jobs run is not decided here."""

import fcntl
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kidglove.errors import KidgloveError, TaskError
from kidglove.host.sessions import label_for
from kidglove.policy.model import Policy
from kidglove.text import printable
from kidglove.training import episode
from kidglove.training.environment import Options
from kidglove.training.jobs import VERSION, Job, Outcome, blank_outcome
from kidglove.training.task import Task

Scheduler = Callable[[Iterable[Job]], Iterator[Outcome]]


class Results:
    """The results file: JSON Lines that are only ever added to, so that a run can be stopped and resumed.

    `rewards` has each job that is done, by its key. One that ended in an error is not.
    """

    def __init__(self, path: str) -> None:
        self.rewards: dict[str, float] = {}
        name = printable(path)
        try:
            self._file = open(path, "a+b")  # noqa: SIM115
        except OSError as error:
            raise KidgloveError(f"cannot open {name}: {error.strerror or 'it must be a plain file'}") from None
        try:
            if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                raise KidgloveError(f"{name} must be a plain file")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise KidgloveError(f"another run is writing {name}: wait for it, or name another file") from None
            raise

    def _resume(self) -> None:
        file = self._file
        file.seek(0)
        for place, outcome in episode.read_lines(file, "a results file"):
            reward = outcome.get("reward", "")
            is_number = type(reward) in (int, float) and -math.inf < reward < math.inf
            if outcome.get("version") != VERSION or not (is_number or reward is None):
                raise KidgloveError(f"{place} is not a result of version {VERSION}: name another file")
            if is_number:
                self.rewards[str(outcome.get("key"))] = reward
        end = file.truncate(file.tell())
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.write(b"\n")

    def add(self, outcome: Outcome) -> None:
        self._file.write(episode.encoded_line(outcome))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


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
