"""The record of one apply: what each path was and became, with copies of the files that it replaced.

The ending of the folder's name says how far the apply got, so each advance is one atomic rename.
"""

from __future__ import annotations

import os
import time
from typing import Any

from kidglove.record import Record
from kidglove.storage.changes import change_store, file_nodes, flushing
from kidglove.storage.changes.file_nodes import Node
from kidglove.storage.changes.tree import Tree, join, parent_of

PREPARING = "preparing"  # The host is untouched.
APPLYING = "applying"  # If interrupted, it is rolled back.
APPLIED = "applied"  # The host is complete, and the change has yet to be tidied.
DONE = "done"
UNDOING = "undoing"  # If interrupted, it is finished.
KEPT = "kept"  # It was reverted except for paths edited meanwhile, whose old content is only here.


class Step(Record):
    path: str
    before: Node | None
    after: Node | None


class Journal:
    """`steps` has each folder before what it holds. The old content of step N is in the file N."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._stem, _, self.state = folder.rpartition(".")
        self.time_ns, _, self.id = os.path.basename(self._stem).partition("-")
        self.constraints: dict[str, Any] = {}
        self.steps: list[Step] = []
        self.folder_times: dict[str, list[int]] = {}
        self.commits: dict[str, str] = {}  # for each repository, the range that it brings
        self.staged: dict[str, str] = {}  # for each git index that it applies

    @classmethod
    def start(cls, applies: str, id: str) -> Journal:
        # The names give the order, even if the clock is set back.
        time_ns = max([time.time_ns(), *(int(each.time_ns) + 1 for each in journals(applies))])
        journal = cls(f"{applies}/{time_ns:020}-{id}.{PREPARING}")
        os.mkdir(journal.folder, 0o700)
        return journal

    def advance(self, state: str) -> None:
        os.rename(self.folder, f"{self._stem}.{state}")
        self.folder, self.state = f"{self._stem}.{state}", state
        flushing.flush_names(os.path.dirname(self.folder))

    def save(self) -> None:
        steps = [[s.path, s.before and s.before._asdict(), s.after and s.after._asdict()] for s in self.steps]
        record = {"terms": self.constraints, "steps": steps, "folder_times": self.folder_times}
        record |= {"commits": self.commits, "staged": self.staged}
        change_store.save(f"{self.folder}/apply.json", record)

    def load(self) -> Journal:
        record = change_store.load(f"{self.folder}/apply.json")
        self.constraints, self.folder_times = record["terms"], record["folder_times"]
        self.commits, self.staged = record.get("commits", {}), record.get("staged", {})
        self.steps = [Step(path, old and Node(**old), new and Node(**new)) for path, old, new in record["steps"]]
        return self

    def draft_for(self, path: str) -> str:
        """Where a file is written before it takes the path's place. A roll-back knows to look there."""
        return join(parent_of(path), f".kidglove-{self.time_ns}")

    def put(self, host: Tree, path: str, node: Node, source: Tree, source_path: str) -> None:
        draft = self.draft_for(path)
        file_nodes.draft(host, path if node.is_folder else draft, node, source, source_path)
        if not node.is_folder:
            parent, name = host.at(path)
            os.rename(os.path.basename(draft), name, src_dir_fd=parent, dst_dir_fd=parent)


def journals(applies: str) -> list[Journal]:
    """The latest comes last."""
    names = sorted(name for name in os.listdir(applies) if name.partition("-")[0].isdecimal())
    return [Journal(f"{applies}/{name}") for name in names]
