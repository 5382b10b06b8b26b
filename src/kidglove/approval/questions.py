"""What a person is asked, and what they can answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from kidglove.record import Record
from kidglove.text import printable

Approver = Callable[["Question"], "Answer | bool | Awaitable[Answer | bool | None] | None"]

ONCE, SANDBOX, ALWAYS, NO = CHOICES = ("once", "sandbox", "always", "no")
COMMAND, ACCESS, CONNECTION, UNSANDBOXED = "command", "access", "connection", "unsandboxed"

_HEADINGS = {
    COMMAND: "Run this command?",
    ACCESS: "Give this command more access? It stays in the sandbox.",
    CONNECTION: "Let the sandbox connect to this host?",
    UNSANDBOXED: "RUN THIS OUTSIDE THE SANDBOX? It will have all your files, keys and network.",
}


class Access(Record):
    """What a command asks for beyond the policy. Only a person can grant it."""

    read: Sequence[str] = ()  # paths, as for --read; a relative one starts at the command's folder
    write: Sequence[str] = ()
    hosts: Sequence[str] = ()  # as for --allow-host
    git_commit: bool = False
    unsandboxed: bool = False
    reason: str = ""  # the asker's own words


class Question(Record):
    """Its texts may come from a model or a sandbox: `str()` is safe to print."""

    kind: str  # "command", "access", "connection" or "unsandboxed"
    command: str  # empty for a connection
    reason: str
    grants: tuple[str, ...] = ()  # what a yes gives, as flags
    choices: tuple[str, ...] = CHOICES

    def __str__(self) -> str:
        # The bar keeps a command's own lines from passing for ours.
        lines = [f"  | {line}" for line in self.command.split("\n") if self.command]
        lines += [f"  why: {self.reason}", *(f"  grants: {grant}" for grant in self.grants)]
        return "\n".join([_HEADINGS[self.kind], *map(printable, lines)])


class Answer(Record):
    choice: str  # "once", "sandbox" (until it closes), "always" (saved for this workspace) or "no"
    message: str = ""  # with "no": what the model is told
