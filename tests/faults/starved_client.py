"""A client that runs out of descriptors at each step of its work in turn, with ever more of them to spare."""

import errno
import faulthandler
import itertools
import os
import resource
import sys
from contextlib import contextmanager, suppress

from faults import census
from faults.workload import Scene, finish, unique
from support import eventually

from kidglove import KidgloveError, Sandbox
from kidglove.sandbox.garbage import collect_garbage


@contextmanager
def only(spare):
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(spare):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


def attempt(work, step, spare):
    """Whether the starved step succeeded. None if the work has no such step."""
    try:
        for _ in range(step):
            next(work)
    except StopIteration:
        return None
    try:
        with only(spare):
            next(work, None)
        finish(work)
    except KidgloveError:
        return False
    except OSError as error:
        assert error.errno == errno.EMFILE, error
        return False
    return True


def main(top, allowed, forbidden, kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    scene, stored = Scene(top, allowed, forbidden), []
    begin = scene.directly if kind == "directly" else lambda: scene.in_review(unique(), stored.append)
    assert finish(begin())
    before, failures = census.descriptors(), 0
    for step in itertools.count():
        for spare in range(60):
            faulthandler.dump_traceback_later(50, exit=True)  # a hang
            print(f"step {step} with {spare} to spare", flush=True)
            outcome = attempt(begin(), step, spare)
            census.await_descriptors(before)
            Sandbox(scene.work).close()  # What could not be swept then is swept by the next start.
            scene.assert_unharmed()
            if outcome is not False:
                break
            failures += 1
        assert outcome is not False
        if outcome is None:
            break
    assert failures and finish(begin())
    eventually(lambda: not census.cgroups_of(os.getpid()))
    collect_garbage()
    scene.assert_stored(stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
