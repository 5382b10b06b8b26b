"""Running jobs on this machine, several at a time."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from itertools import islice

from kidglove.core.linux import privileges
from kidglove.errors import KidgloveError
from kidglove.training.job import Job, Outcome, run_job


def run_here(jobs: Iterable[Job], workers: int) -> Generator[Outcome]:
    """In the order in which they end. Jobs are taken only as workers come free, since each holds its task's files."""
    if workers == 1:
        yield from map(run_job, jobs)
        return
    waiting = iter(jobs)
    running: set[Future[Outcome]] = set()
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _begin_worker, (os.getpid(),))
    try:
        while running := running | {pool.submit(run_job, job) for job in islice(waiting, 2 * workers - len(running))}:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except BrokenExecutor:
        raise KidgloveError("a worker ended unexpectedly: run again to go on, perhaps with fewer --jobs") from None
    finally:
        for worker in set(multiprocessing.active_children()) - others if running else ():
            worker.kill()  # Its sandboxes end with it.
        pool.shutdown(cancel_futures=True)


def _begin_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent decides.
    privileges.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
