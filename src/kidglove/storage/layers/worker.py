"""The process behind `privileged.call`. Only its client can reach it, and each call has a thread."""

import os
import pickle
import select
import threading

from kidglove.core import wire
from kidglove.core.linux.syscall import pidfd_open, syscall
from kidglove.core.posix import close_from, socket
from kidglove.errors import KidgloveError

_MOST_DESCRIPTORS = 253  # in one message: the kernel's limit


def main(client_pid: int) -> None:
    close_from(3)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.chdir("/")
    # The socket alone would not do as a lifeline: children forked by the client may hold its other end.
    client = pidfd_open(client_pid)
    entered = False
    while os.getppid() == client_pid and client not in select.select([requests.fileno(), client], [], [])[0]:
        try:
            descriptors = wire.receive_descriptors(requests, _MOST_DESCRIPTORS)
        except EOFError:
            break
        if len(descriptors) > 1:
            namespace = descriptors.pop(1)
            if not (entered or os.path.sameopenfile(namespace, descriptors[0])):
                syscall("setns", namespace, 0)
            entered = True
            os.close(namespace)
            threading.Thread(target=_serve, args=descriptors, daemon=True).start()
        elif descriptors:
            os.close(descriptors[0])
    os._exit(0)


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
