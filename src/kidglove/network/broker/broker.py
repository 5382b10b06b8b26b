"""One sandbox's broker, as its client sees it."""

from __future__ import annotations

import errno
import os
import pickle
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec

from kidglove.core import wire
from kidglove.errors import PolicyError, SandboxError
from kidglove.host.audit import Log
from kidglove.network.broker import server_launch
from kidglove.network.broker.server_launch import BrokerSettings, url_path
from kidglove.network.egress import process_command
from kidglove.policy.layering import McpServer, check_distinct
from kidglove.policy.model import Policy

_ADDRESS = "127.0.0.1"
_PORTS_TRIED = 20


class Broker:
    """`sandbox_writable` are the host's folders that sandboxes write to. A server starts at its first request."""

    def __init__(self, servers: Sequence[McpServer], log: Log, sandbox_writable: Sequence[str]) -> None:
        self._servers = tuple(servers)
        try:
            check_distinct(self._servers)  # They may come from several files.
        except ValueError as problem:
            raise PolicyError(f"mcp: {problem}") from None
        if find_spec("mcp") is None:
            raise PolicyError('[mcp] servers need the MCP SDK: run `pip install ".[mcp]"` in a clone of kidglove')
        self._launches = tuple(server_launch.plan(server, sandbox_writable) for server in self._servers)
        self._token = os.urandom(24).hex()
        try:
            with ExitStack() as stack:
                listener = _listen(stack)
                self._port: int = listener.getsockname()[1]
                _start_reaper(stack, listener, BrokerSettings(self._launches, self._token, log, os.getpid()))
                self._parts = stack.pop_all()
        except OSError as error:
            raise SandboxError(f"the broker for the policy's [mcp] servers did not start: {error.strerror}") from None

    def policy_layer(self) -> Policy:
        """What the sandbox needs in order to find the broker and reach it."""
        place = f"{_ADDRESS}:{self._port}"
        urls = {server.variable: f"http://{place}{url_path(self._token, server.name)}" for server in self._servers}
        return Policy(network={"allow": [place]}, env={"set": urls})

    def check_grant(self, written: Sequence[str]) -> None:
        for each in self._launches:
            server_launch.check_unaffected(each, written)

    def close(self) -> None:
        """Returns once every server, and all that it started, has ended."""
        self._parts.close()


def _listen(stack: ExitStack) -> socket.socket:
    """A rule for a loopback port opens it on ::1 too, so that one is held as well: nobody else may answer there."""
    for _ in range(_PORTS_TRIED):
        listener = stack.enter_context(socket.create_server((_ADDRESS, 0)))
        try:
            stack.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", listener.getsockname()[1]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # a host without IPv6
                raise
        return listener
    raise OSError(errno.EADDRINUSE, "no loopback port is free")


def _start_reaper(stack: ExitStack, listener: socket.socket, settings: BrokerSettings) -> None:
    argv, variables = process_command("kidglove.network.broker.reaper")
    lifeline, theirs = wire.pair()
    stack.callback(lifeline.close)
    with closing(theirs):
        reaper = subprocess.Popen(
            argv,
            cwd=server_launch.FOLDER,
            env=variables,
            stdin=theirs.fileno(),
            stdout=listener.fileno(),
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # away from the terminal, and from Ctrl-C
        )
    stack.callback(reaper.wait)
    stack.callback(lifeline.shutdown, socket.SHUT_RDWR)  # Closing is not enough if the client has forked.
    wire.send(lifeline, pickle.dumps(settings))
