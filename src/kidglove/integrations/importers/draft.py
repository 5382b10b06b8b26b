"""The policy as it is being put together, with what could not be carried over."""

from __future__ import annotations

from kidglove.integrations.importers.secrets import names_secret
from kidglove.policy.layers import READ_ONLY
from kidglove.record import Record

DENY, ASK, ALLOW = "deny", "ask", "allow"


class Site(Record):
    """Where the source's settings apply."""

    project: str  # a real path: the folder in which the other tool is started
    passed_by_default: frozenset[str] = frozenset()  # the variables that every sandbox gets from the host


class Draft:
    """Starts as narrow as a policy can be. Grants keep their place in the source, since they may yet be dropped."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.sandbox = READ_ONLY
        self.approval = "never"
        self.passed: list[str] = []
        self.blanked: list[str] = []
        self.read: dict[str, str] = {}
        self.write: dict[str, str] = {}
        self.hide: list[str] = []
        self.protect: list[str] = []
        self.hosts: list[str | dict[str, object]] = []
        self.denied_hosts: list[str] = []
        self.credentials: dict[str, list[str]] = {}
        self.commands: dict[str, list[str]] = {DENY: [], ASK: [], ALLOW: []}
        self.secrets: set[str] = set()
        self._notes: dict[str, dict[str, None]] = {}

    def note(self, place: str, what: str) -> None:
        """Neither part may hold a value from the source."""
        self._notes.setdefault(what, {})[place] = None

    def notes(self) -> list[str]:
        return [f"{', '.join(places)}: {what}" for what, places in self._notes.items()]

    def leave_values(self, place: str, variables: list[tuple[str, object]]) -> None:
        """For variables that the source sets, in place of the host's."""
        for name, value in variables:
            self.withhold(name)
            self.note(place, "values are never copied, since they may be secrets: add the others to env.set")
            if isinstance(value, str) and names_secret(name):
                self.secrets.add(value)

    def withhold(self, name: str) -> None:
        """Keep the host's value of a variable out. Only those that pass by default need anything done."""
        if name in self.site.passed_by_default:
            self.blanked.append(name)
