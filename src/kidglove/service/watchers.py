"""A watch that a client polls: its changes wait here until they are fetched."""

from __future__ import annotations

from kidglove.service.problems import Problem, explained
from kidglove.service.runner import Entry, Runner

_MOST_BYTES = 4 << 20


class Watcher:
    def __init__(self, handle: int, folder: str, *, wants_entries: bool) -> None:
        self.handle = handle
        self.folder = folder
        self.wants_entries = wants_entries
        self._waiting: list[Entry] = []
        self._size = 0
        self._failure: Problem | None = None

    async def collect(self, runner: Runner, sandbox: str) -> None:
        try:
            while self._size <= _MOST_BYTES:
                changes = await runner.changes(sandbox, self.handle)
                self._waiting += changes
                self._size += sum(len(repr(change)) for change in changes)
            self._failure = Problem(500, "too many changes were not fetched, so later ones are lost: watch again")
        except Exception as error:
            self._failure = explained(error)
        await runner.release(sandbox, self.handle)

    def take(self) -> list[Entry]:
        if self._failure and not self._waiting:
            raise self._failure
        taken, self._waiting, self._size = self._waiting, [], 0
        return taken
