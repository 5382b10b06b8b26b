"""The proxy process. It serves every sandbox of one owner, and ends when that owner does."""

from __future__ import annotations

import asyncio
import os
import pickle
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from kidglove.core import wire
from kidglove.core.linux import privileges
from kidglove.core.linux.syscall import pidfd_open
from kidglove.core.posix import IS_LINUX, close_from
from kidglove.errors import KidgloveError
from kidglove.network.gateway import Gateway
from kidglove.network.streams import Tasks

_RESOLVER_THREADS = 128
_MOST_FILES_ON_MACOS = 10240


def main() -> None:
    close_from(3)
    os.chdir("/")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if IS_LINUX:
        privileges.refuse_tracing()  # which also forbids a core dump, with the secrets in it
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        most_files = min(most_files, _MOST_FILES_ON_MACOS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_serve(socket.socket(fileno=0), pidfd_open(os.getppid()) if IS_LINUX else None))


async def _serve(door: socket.socket, owner: int | None) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
    gateways: set[Gateway] = set()

    def report(error: BaseException) -> None:
        """This process has no standard error. What belongs to no one sandbox goes in the log of each."""
        for gateway in gateways:
            gateway.faulted(error)

    loop.set_exception_handler(lambda _, context: report(context.get("exception") or RuntimeError()))
    sandboxes = Tasks(report)

    def admit() -> None:
        try:
            descriptors = wire.receive_descriptors(door, 3)
        except EOFError:
            os._exit(0)
        ends = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        if len(ends) >= 2:
            gateway = Gateway(*ends[1:])
            gateways.add(gateway)
            sandboxes.start(_attend(ends[0], gateway)).add_done_callback(lambda _: gateways.discard(gateway))

    if owner is not None:  # Without it, the end of the door tells.
        loop.add_reader(owner, os._exit, 0)
    loop.add_reader(door, admit)
    await asyncio.Event().wait()


async def _attend(control: socket.socket, gateway: Gateway) -> None:
    """Answer the owner's requests about one sandbox, until it hangs up."""
    requests, answers = await asyncio.open_unix_connection(sock=control)
    operations: dict[str, Any] = {
        "open": gateway.open,
        "setup": gateway.set_setup,
        "granted": gateway.set_granted,
        "narrowing": gateway.set_narrowing,
        "parents": gateway.set_parents,
        "publish": gateway.publish,
        "refusals": gateway.refusals,
        "close": gateway.close,
    }
    try:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await requests.readexactly(4), "little")
                op, arguments = pickle.loads(await requests.readexactly(size))
                try:
                    answer = pickle.dumps((None, await operations[op](*arguments)))
                except KidgloveError as error:
                    answer = pickle.dumps((str(error), None))
                answers.write(len(answer).to_bytes(4, "little") + answer)
    except Exception as error:
        gateway.faulted(error)
    finally:
        await gateway.close()
        answers.close()
