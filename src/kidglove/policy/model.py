"""The `Policy` class: made from arguments, loaded from a file, or discovered for a workspace."""

from __future__ import annotations

import os

from kidglove.errors import PolicyError
from kidglove.policy import discovery
from kidglove.policy.hosts import Credential, Network, Rule
from kidglove.policy.layering import (
    DEFAULT_APPROVAL,
    DEFAULT_BACKEND,
    DEFAULT_MODE,
    Commands,
    Env,
    Filesystem,
    Layer,
    Limits,
    McpServer,
    default_limits,
    overlay,
)
from kidglove.policy.patterns import Pattern
from kidglove.record import Record
from kidglove.text import printable

__all__ = ["Credential", "Env", "Filesystem", "Limits", "Network", "Pattern", "Policy", "Rule", "default_limits"]


class Policy(Record):
    """What a sandbox may do. Immutable.

    The arguments are the keys of kidglove.toml, with tables as dicts:

        Policy(sandbox="read-only", filesystem={"hide": ["secrets/**"]}, limits={"memory": "2G"})

    Anything invalid raises PolicyError. Two policies are equal when they state the same things.
    """

    _layer: Layer

    def __init__(self, /, **keys: object) -> None:
        vars(self)["_layer"] = _read_keys(keys) if keys else Layer()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read one file. It is the caller's own choice, so it needs no trust."""
        return cls._of(discovery.chosen_layer(os.fspath(path)))

    @classmethod
    def discover(cls, workspace: str | os.PathLike[str], *, file: str | os.PathLike[str] | None = None) -> Policy:
        """Lay the project's file, or `file` in its place, over the user's file.

        A project's file that widens the sandbox raises PolicyError until `kidglove trust` has been run.
        """
        return cls._of(_discover(os.fspath(workspace), None if file is None else os.fspath(file)))

    def merge(self, other: Policy) -> Policy:
        """Lay `other` on top: the scalars that it states win, and lists accumulate."""
        if not isinstance(other, Policy):
            raise TypeError(f"merge needs a Policy, not {type(other).__name__}")
        return self._of(overlay(self._layer, other._layer))

    @property
    def sandbox(self) -> str:
        return self._layer.sandbox or DEFAULT_MODE

    @property
    def approval(self) -> str:
        return self._layer.approval or DEFAULT_APPROVAL

    @property
    def backend(self) -> str:
        return self._layer.backend or DEFAULT_BACKEND

    @property
    def isolation(self) -> str | None:
        return self._layer.isolation

    @property
    def devices(self) -> tuple[str, ...]:
        return self._layer.devices

    @property
    def image(self) -> str | None:
        return self._layer.image

    @property
    def env(self) -> Env:
        return self._layer.env

    @property
    def filesystem(self) -> Filesystem:
        return self._layer.filesystem

    @property
    def limits(self) -> Limits:
        return self._layer.limits

    @property
    def network(self) -> Network:
        return self._layer.network

    @property
    def credentials(self) -> tuple[Credential, ...]:
        return self._layer.credentials

    @property
    def commands(self) -> Commands:
        return self._layer.commands

    @property
    def mcp(self) -> tuple[McpServer, ...]:
        return self._layer.mcp

    @property
    def profile(self) -> tuple[str, ...]:
        return self._layer.profile

    @property
    def publish(self) -> tuple[tuple[int, int], ...]:
        """Each (port, the host's port)."""
        return self._layer.publish

    @property
    def review(self) -> bool:
        return bool(self._layer.review)

    @property
    def ssh_agent(self) -> bool:
        return bool(self._layer.ssh_agent)

    @property
    def gpu(self) -> bool:
        return bool(self._layer.gpu)

    def __repr__(self) -> str:
        unstated = Layer()._asdict()
        stated = (f"{key}={value!r}" for key, value in self._layer._asdict().items() if value != unstated[key])
        return f"Policy({', '.join(stated)})"

    @classmethod
    def _of(cls, layer: Layer) -> Policy:
        policy = object.__new__(cls)
        vars(policy)["_layer"] = layer
        return policy


def _read_keys(keys: dict[str, object]) -> Layer:
    """A run with no policy file and no flags never loads the readers."""
    from kidglove.policy.keys import read_layer
    from kidglove.policy.values import Origin

    return read_layer(keys, Origin())


def _discover(workspace: str, chosen_file: str | None) -> Layer:
    """The defaults, then the user's file, then the project's."""
    base = discovery.user_layer()
    if chosen_file is not None:
        return _over_user_file(base, discovery.chosen_layer(chosen_file), chosen_file)
    path = discovery.find_project_file(workspace)
    if path is None or path == discovery.location_of(discovery.user_file()):
        return base

    from kidglove.policy.trust import require_trust

    project = discovery.read_project_file(path)
    require_trust(project, base)
    return _over_user_file(base, project.layer, path)


def _over_user_file(base: Layer, layer: Layer, path: str) -> Layer:
    try:
        return overlay(base, layer)
    except PolicyError as conflict:
        raise PolicyError(printable(f"{discovery.user_file()} and {path}: {conflict}")) from None
