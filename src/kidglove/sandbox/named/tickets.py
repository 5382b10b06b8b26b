"""Commands that a hook has judged, waiting for the agent to run them, and the folder that the last one ended in.

The agent's own shell runs on the host, so it is given only a ticket: no text of the model's ever reaches it.
"""

import os
import threading

from kidglove.errors import SandboxError
from kidglove.policy.layering import FULL_ACCESS
from kidglove.record import Record
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.text import printable, shell_word

_MOST_WAITING = 256  # A refused prompt leaves its ticket behind.
_LONGEST_PATH = 4096

# Bash reads this first, through BASH_ENV, so the command itself is judged, logged and run exactly as written.
_PROLOGUE = """unset BASH_ENV
trap '{{ [[ $PWD == "$_kidglove_start" ]] || builtin pwd -P >| "$_kidglove_note"; }} 2>/dev/null' EXIT
_kidglove_start=$PWD _kidglove_note={note}
"""


class Ticket(Record):
    command: str
    folder: str
    is_approved: bool  # it is run only if a person says yes to the agent's own prompt
    keeps_folder: bool


class Tickets:
    def __init__(self, handle: LocalHandle) -> None:
        self._handle = handle
        self._waiting: dict[str, Ticket] = {}
        self._lock = threading.Lock()
        temp = os.fsdecode(handle.runtime.context.environment.get(b"TMPDIR", b"/tmp"))
        self._prologue = f"{temp}/.kidglove-{os.urandom(8).hex()}"
        self._note = f"{self._prologue}.cwd"
        self._base: str | None = None

    def issue(self, ticket: Ticket) -> str:
        number = os.urandom(16).hex()
        with self._lock:
            self._waiting[number] = ticket
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
        return number

    def redeem(self, number: str) -> Ticket:
        with self._lock:
            ticket = self._waiting.pop(number, None)
        if ticket is None:
            raise SandboxError("this ticket is used up or unknown: send the command itself again")
        return ticket

    def prepare(self, ticket: Ticket) -> dict[str, str] | None:
        """The variables that its command needs. SandboxError if its folder is not there."""
        try:
            self._handle.read_file(f"{ticket.folder}/.")
        except (FileNotFoundError, NotADirectoryError):
            self._write(self._note, self._handle.workspace)
            raise SandboxError(
                f"{printable(ticket.folder)} does not exist in the sandbox, so the command was not run."
                " The next one starts in the workspace"
            ) from None
        except OSError:
            pass  # A folder cannot be read, but it is there.
        if ticket.keeps_folder and self._write(self._prologue, _PROLOGUE.format(note=shell_word(self._note))):
            return {"BASH_ENV": self._prologue}
        return None

    def folder(self, base: str) -> str:
        """Where the next command starts. When the agent's own folder, `base`, changes, that wins."""
        with self._lock:
            if self._base != base:
                self._base = base
                self._write(self._note, base)
                return base
        try:
            noted = self._handle.read_file(self._note).removesuffix(b"\n")
        except OSError:
            return base
        is_path = noted.startswith(b"/") and len(noted) < _LONGEST_PATH and b"\0" not in noted
        return os.path.normpath(os.fsdecode(noted)) if is_path else base

    def close(self) -> None:
        if self._handle.runtime.policy.sandbox == FULL_ACCESS:  # The temporary folder is then the host's.
            for path in filter(os.path.lexists, (self._prologue, self._note)):
                os.unlink(path)

    def _write(self, path: str, text: str) -> bool:
        """A full /tmp must not stop the command that would empty it."""
        try:
            self._handle.write_file(path, os.fsencode(text))
        except OSError:
            return False
        return True
