"""What the person's set-up adds to one sandbox. No file or variable in it holds a secret."""

from __future__ import annotations

import os

from kidglove.backends.base import OWN_SHARES
from kidglove.host.shares import Share
from kidglove.host.untrusted_paths import follow
from kidglove.policy.hosts import Network
from kidglove.policy.layering import Filesystem, Layer
from kidglove.policy.paths import is_within
from kidglove.policy.patterns import Pattern
from kidglove.record import Record
from kidglove.workspace.file_rules import Rules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.backends.base import Backend
    from kidglove.policy.hosts import Credential, Login, Rule
    from kidglove.policy.model import Policy


class HomeFile(Record):
    """For the private home. A `document` is merged with the one that is there, and gets placeholders for `logins`."""

    name: str  # from the top of the home
    content: bytes = b""
    is_program: bool = False
    document: dict[str, Any] | None = None
    logins: tuple[Login, ...] = ()


class Additions:
    """It is filled before the sandbox starts, and only read afterwards."""

    def __init__(self, policy: Policy, backend: Backend, workspace: str | None) -> None:
        self.policy, self.backend, self.workspace = policy, backend, workspace
        self.files: dict[str, HomeFile] = {}
        self.shares: list[Share] = []  # read-only; one beneath the real home's path goes into the private home
        self.variables: dict[str, str] = {}  # The policy's own win.
        self.root_files: list[str] = []  # with certificates that the host's tools trust
        self.mirrors: dict[str, list[Rule]] = {}  # by preset
        self.notices: list[str] = []  # for the person
        self.sandbox_writable = [os.path.realpath(each) for each in (workspace, *policy.filesystem.write) if each]
        hide = (each.at(workspace or "/") for each in policy.filesystem.hide if workspace or each.anchor)
        self._rules = Rules(frozenset(), hide=tuple(hide))

    def real_path(self, path: str) -> str | None:
        """None if it is absent, hidden, or behind a link that a sandbox could have planted."""
        if not os.path.exists(path):
            return None
        real, links = follow(path)
        is_planted = any(is_within(link, top) for link in links for top in self.sandbox_writable)
        return None if is_planted or self._rules.hides(path) or self._rules.hides(real) else real

    def guard(self, real: str, *, has_secrets: bool) -> None:
        """A file of the host's agent may lie in the workspace, as in a repository of dotfiles."""
        if any(is_within(real, top) for top in self.sandbox_writable) and real not in self.sandbox_writable:
            patterns = (Pattern(real, ""),)
            self.widen(hide=patterns) if has_secrets else self.widen(protect=patterns)

    def share(self, source: str, name: str) -> str:
        """Returns its path inside."""
        path = inside_path(self.backend, source, name)
        self.shares.append(Share(path, source))
        return path

    def widen(
        self,
        *,
        allow: tuple[Rule, ...] = (),
        setup: tuple[Rule, ...] = (),
        mirrors: tuple[str, ...] = (),
        credentials: tuple[Credential, ...] = (),
        read: tuple[str, ...] = (),
        protect: tuple[Pattern, ...] = (),
        hide: tuple[Pattern, ...] = (),
    ) -> None:

        network = Network(allow=allow, setup=setup, mirrors=mirrors)
        layer = Layer(
            network=network, credentials=credentials, filesystem=Filesystem(read=read, protect=protect, hide=hide)
        )
        self.policy = self.policy.merge(self.policy._of(layer))


def inside_path(backend: Backend, source: str, name: str) -> str:
    """Of something of kidglove's own. Only with a supervisor can every back end show it under another name."""
    return OWN_SHARES + name if backend.has_supervisor else source
