"""The process behind `privileged.call`. Only its owner can reach it, and each call has a thread."""

import os
import pickle
import select
import threading

from kidglove.core import wire
from kidglove.core.linux import namespaces
from kidglove.core.linux.settings import write_setting
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.posix import close_from, socket
from kidglove.errors import KidgloveError

_MOST_DESCRIPTORS = 253  # in one message: the kernel's limit


def main(owner_pid: int, subordinate: bool) -> None:
    close_from(3)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    # The socket alone would not do as a lifeline: children forked by the owner may hold its other end.
    owner = pidfd_open(owner_pid)
    entered = False
    while os.getppid() == owner_pid and owner not in select.select([requests.fileno(), owner], [], [])[0]:
        try:
            descriptors = wire.receive_descriptors(requests, _MOST_DESCRIPTORS)
        except EOFError:
            break
        namespace = descriptors.pop(1) if subordinate and len(descriptors) > 1 else None
        if not entered:
            _enter(namespace)
            entered = True
        if namespace is not None:
            os.close(namespace)
        if descriptors:
            threading.Thread(target=_serve, args=descriptors, daemon=True).start()
    os._exit(0)


def _enter(namespace: int | None) -> None:
    if namespace is not None:
        namespaces.enter(namespace)
        return
    user, group = os.geteuid(), os.getegid()
    try:
        namespaces.unshare(namespaces.USER)
        write_setting("/proc/self/setgroups", "deny")
        write_setting("/proc/self/uid_map", f"0 {user} 1")
        write_setting("/proc/self/gid_map", f"0 {group} 1")
    except OSError:
        pass  # The user's plain rights are all there is on this host. A call that needs more says so.


def _serve(connection: int, *descriptors: int) -> None:
    channel = socket.socket(fileno=connection)
    try:
        try:
            reply = _outcome(wire.receive(channel), descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        wire.send(channel, reply)
    except (EOFError, OSError):
        pass  # The caller has gone.
    finally:
        channel.close()


def _outcome(request: bytes, descriptors: tuple[int, ...]) -> bytes:
    try:
        function, args, expected = pickle.loads(request)
        if expected != len(descriptors):
            raise KidgloveError("too many files are open: raise `ulimit -n`")
        return pickle.dumps((function(*descriptors, *args), None))
    except Exception as error:
        return pickle.dumps((None, error))
