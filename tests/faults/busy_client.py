"""A client that works until its input ends, whatever is killed around it, and must then be as good as new."""

import faulthandler
import os
import select
import sys

from faults import census
from faults.workload import Scene, finish, unique

from kidglove import KidgloveError


def say(line):
    os.write(1, f"{line}\n".encode())


def main(*place):
    scene = Scene(*place)
    kinds = (scene.directly, lambda: scene.in_review(unique(), lambda name: say(f"stored {name}")))

    def works():
        faulthandler.dump_traceback_later(50, exit=True)  # a hang
        return all(finish(kind()) for kind in kinds)

    assert works()
    before = census.descriptors()
    say("ready")
    while not select.select([0], [], [], 0)[0]:
        for kind in kinds:
            faulthandler.dump_traceback_later(50, exit=True)
            try:
                finish(kind())
            except (KidgloveError, BrokenPipeError):  # The latter is from writing to a command that has ended.
                say("failed")
    assert works()
    census.await_descriptors(before)
    assert census.sessions() == []


if __name__ == "__main__":
    main(*sys.argv[1:])
