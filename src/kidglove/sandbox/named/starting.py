"""Reaching the sandbox of a name, and starting its daemon if there is none."""

import fcntl
import os
import sys
import time
from _blake2 import blake2b

from kidglove.core.helpers import PACKAGE_PARENT, spawn_in_session
from kidglove.core.posix import signal, socket
from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.policy.model import Policy
from kidglove.policy.units import parse_duration
from kidglove.record import Record
from kidglove.sandbox.named.directory import Claim
from kidglove.sandbox.named.handle import NamedHandle
from kidglove.sandbox.rpc.over_socket import head
from kidglove.text import printable

DEFAULT_IDLE = 30 * 60.0
STARTER, LOCK, LISTENER = 3, 4, 5  # the descriptors that a daemon is born with

_MAIN = "import sys; sys.path.append(sys.argv[1]); from kidglove.sandbox.named.daemon import main; main(sys.argv[2])"
_TIMEOUT = 60.0  # for the last daemon of the name to end


def parse_idle(text: str | None) -> float | None:
    try:
        seconds = None if text is None else parse_duration(text)
    except ValueError as error:
        raise KidgloveError(f"--idle: {error}") from None
    if seconds == 0:
        raise KidgloveError("--idle: it must be more than zero")
    return seconds


def ensure(name: str, workspace: str, policy: Policy, idle: float | None) -> NamedHandle:
    """A sandbox with this very workspace and policy. Connecting counts as use."""
    if policy.review:
        raise PolicyError("a change cannot be reviewed while a named sandbox works on it: turn review off")
    digest, real = _digest(policy), os.path.realpath(workspace)
    deadline = time.monotonic() + _TIMEOUT
    while not (box := NamedHandle.find(name)):
        if claim := Claim.take(name):
            box = _start_daemon(claim, workspace, policy, digest)
            break
        if time.monotonic() > deadline:
            raise SandboxError(f"the last sandbox named {name} is still closing: try again, or use another name")
        time.sleep(0.01)
    if (box.workspace, box.facts["digest"]) != (real, digest):
        box.close()
        differs = "another policy" if box.workspace == real else f"the workspace {printable(box.workspace)}"
        raise PolicyError(f"{name} is running with {differs}: end it with `kidglove kill {name}`, or use another name")
    box.call("keep", idle=idle and float(idle))
    return box


def _start_daemon(claim: Claim, workspace: str, policy: Policy, digest: str) -> NamedHandle:
    """A fresh interpreter, since a fork would go on showing our arguments. The policy goes by socket, likewise."""
    import pickle

    ours, theirs = socket.socketpair()
    try:
        listener = claim.listen()  # from now on, other clients queue
        try:
            _spawn(claim.name, {STARTER: theirs.fileno(), LOCK: claim.lock, LISTENER: listener.fileno()})
        finally:
            listener.close()
    except OSError as error:
        claim.give_up()
        raise SandboxError(f"cannot start a daemon for {claim.name}: {error}") from None
    finally:
        theirs.close()
    os.close(claim.lock)
    try:
        request = {"workspace": os.path.abspath(workspace), "digest": digest}
        pickled = pickle.dumps(policy)
        ours.sendall(head(request, pickled) + pickled, socket.MSG_NOSIGNAL)
        return NamedHandle(claim.name, ours)
    except (EOFError, ConnectionError):
        raise SandboxError(f"the daemon of {claim.name} ended as it started: run `kidglove doctor`") from None


def _spawn(name: str, descriptors: dict[int, int]) -> None:
    # Copies above the final numbers, so that placing one cannot overwrite another.
    copies = {number: fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, LISTENER + 1) for number, each in descriptors.items()}
    try:
        spawn_in_session(
            [sys.executable, "-EP", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _MAIN, PACKAGE_PARENT, name],
            os.environ,
            file_actions=[
                *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)),
                *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in copies.items()),
            ],
            setsigmask=(),
            setsigdef=(signal.SIGCHLD,),
        )
    finally:
        for copy in copies.values():
            os.close(copy)


def _digest(policy: Policy) -> str:
    """It is kept in memory only. Stating a default changes nothing; a passed variable's new value does."""
    backend = policy._layer.backend if policy.isolation else policy.backend
    stated = policy._layer._replace(sandbox=policy.sandbox, approval=policy.approval, backend=backend)
    passed = tuple(os.environ.get(name) for name in policy.env.passed)
    return blake2b(ascii(_in_full((stated, passed))).encode(), digest_size=16).hexdigest()


def _in_full(value: object) -> object:
    """A record's own repr may leave out what could be secret."""
    if isinstance(value, Record):
        return type(value).__name__, _in_full(tuple(value._asdict().values()))
    return [_in_full(each) for each in value] if isinstance(value, tuple) else value
