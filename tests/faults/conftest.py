import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from faults import census
from faults.workload import Scene
from network.servers import Server, Site
from support import eventually, require

from kidglove.core.linux.syscall import checked, libc, pidfd_open
from kidglove.sandbox.garbage import collect_garbage

_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_SEND_SIGNAL = 424  # on every architecture; a Python that lacks `pidfd_open` lacks this too


class Harness:
    """Starts clients, which are the programs in this folder, and finds all that they leave behind."""

    def __init__(self, top):
        self.top = top
        self.allowed, self.forbidden = Server(Site), Server(Site)
        self.scene = Scene(top, self.allowed.port, self.forbidden.port).furnish()
        self._clients = []
        self._earlier = set(census.family_tree().get(os.getpid(), ()))
        self._seen = set()

    def start(self, program, *arguments):
        place = (self.top, self.allowed.port, self.forbidden.port)
        argv = [sys.executable, "-m", f"faults.{program}", *map(str, (*place, *arguments))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._clients.append(subprocess.Popen(argv, cwd=Path(__file__).parents[1], **pipes))
        return self._clients[-1]

    def run(self, program, *arguments):
        client = self.start(program, *arguments)
        said = client.communicate(timeout=110)[0]
        assert client.returncode == 0, said
        return said

    def processes(self):
        """Orphans come back to this process, so none escapes the count."""
        tree = census.family_tree()
        tops = set(tree.get(os.getpid(), ())) - self._earlier
        found = {pid for top in tops for pid in (top, *census.descendants(top, tree))}
        self._seen |= found
        return found

    def assert_all_is_well(self):
        eventually(lambda: not self.processes())
        collect_garbage()
        assert census.sessions() == census.mounts_within(self.top) == []
        # The kernel counts a dead process in its group for a moment longer.
        eventually(lambda: collect_garbage() and not any(census.cgroups_of(client.pid) for client in self._clients))
        self.scene.assert_unharmed()
        assert self.forbidden.accepted == 0

    def clear(self):
        for client in self._clients:
            with client:
                client.kill()
        for pid in self._seen:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        for server in (self.allowed, self.forbidden):
            server.stop()

    def kill(self, pid):
        """By descriptor, so that a number which has been given out again is never hit."""
        with suppress(ProcessLookupError):
            handle = pidfd_open(pid)
            try:
                if pid in self.processes():
                    checked("kill", libc.syscall(_PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, 0, 0, 0, 0))
                    return True
            finally:
                os.close(handle)
        return False


@pytest.fixture
def harness(tmp_path):
    require("native")
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    made = Harness(tmp_path)
    yield made
    made.clear()
    prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
