"""Joining a cluster as a driver, and asking Ray about its nodes."""

import logging
import os
import socket
import threading
from collections.abc import Collection

import ray
from ray.job_config import JobConfig

from kidglove.errors import KidgloveError
from kidglove.policy.hosts import authority, split_authority
from kidglove.text import printable

NODE_ID = "ray.io/node-id"  # a label that Ray gives every node

_AUTO = "auto"
_TIME_TO_CONNECT = 10
_LONGEST_REASON = 600
_lock = threading.Lock()


class _Job(JobConfig):
    def _serialize(self) -> str:
        # Ray would put the current folder first on each worker's import path, and it may hold anyone's code.
        self._py_driver_sys_path = []
        return super()._serialize()


def connect(cluster: str) -> None:
    """It never starts a cluster. A process that has joined one already stays with it."""
    address = _checked(cluster)
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        raise KidgloveError("without a token, whoever reaches a cluster can run code on it: unset RAY_AUTH_MODE")
    with _lock:
        if ray.is_initialized():
            if address != _AUTO and _resolved(address).isdisjoint(_resolved(joined := head_address())):
                raise KidgloveError(f'this process has joined the cluster at {joined}: give that address, or "auto"')
            return
        try:
            if address != _AUTO:  # Ray would keep trying for minutes.
                socket.create_connection(split_authority(address, None), _TIME_TO_CONNECT).close()
            ray.init(address, job_config=_Job(), logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise KidgloveError(
                f"cannot join the cluster at {address} ({reason_of(error)}): this machine must be one of its nodes,"
                " by `ray start`, and have its token"
            ) from None


def head_address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def processors() -> dict[str, float]:
    """Of each living node that has any."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: count for node in nodes if node["Alive"] and (count := node["Resources"].get("CPU"))}


def addresses() -> set[str]:
    """Of the nodes, and that by which this one knows the head."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeManagerAddress"] for node in nodes if node["Alive"]} | {
        host for host, _ in _resolved(head_address())
    }


def none_of(nodes: Collection[str]) -> dict[str, str]:
    """A label selector."""
    return {NODE_ID: f"!in({','.join(sorted(nodes))})"} if nodes else {}


def reason_of(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    return printable(" ".join((str(cause) or type(cause).__name__).split())[:_LONGEST_REASON])


def _checked(cluster: str) -> str:
    if not isinstance(cluster, str):
        raise TypeError(f"cluster must be an address, not {type(cluster).__name__}")
    if cluster.strip().lower() == _AUTO:
        return _AUTO
    try:
        return authority(*split_authority(cluster.strip(), None))
    except ValueError:
        raise KidgloveError('a cluster\'s address is the HOST:PORT of its head node, or "auto"') from None


def _resolved(address: str) -> set[tuple[str, int]]:
    host, port = split_authority(address, None)
    try:
        return {(str(found[4][0]), port) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    except OSError:
        return {(host, port)}
