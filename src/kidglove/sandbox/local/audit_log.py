"""What the client of a sandbox writes in the audit log."""

from __future__ import annotations

import os

from kidglove.host import audit
from kidglove.text import shell_word

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from kidglove.approval.questions import Answer, Question
    from kidglove.sandbox.results import Denial, Result

_LONGEST_COMMAND = 4096
_SHORTEST_SECRET = 8  # Blanking every "1" or "true" would make the log useless.


class AuditLog:
    """Commands are recorded without their environment, and with the values of `conceal` blanked."""

    def __init__(self, workspace: str | None) -> None:
        self.log = audit.Log(audit.path_for(workspace), os.urandom(4).hex())
        self._concealed: list[bytes] = []

    def conceal(self, values: Iterable[bytes]) -> None:
        if new := set(values):
            self._concealed = sorted(new.union(self._concealed), key=len, reverse=True)

    def conceal_variables(self, values: Iterable[str]) -> None:
        self.conceal(os.fsencode(value) for value in values if len(value) >= _SHORTEST_SECRET)

    def concealed(self, text: str) -> str:
        for value in self._concealed:
            text = text.replace(os.fsdecode(value), "[concealed]")
        return text

    def decision(self, command: str, decision: str, reason: str) -> None:
        self.log.write("decision", command=self._short(command), decision=decision, reason=self._short(reason))

    def answer(self, question: Question, answer: Answer) -> None:
        asked = {"kind": question.kind, "command": self._short(question.command), "grants": question.grants}
        self.log.write("answer", **asked, choice=answer.choice, message=self._short(str(answer.message)))

    def _short(self, text: str) -> str:
        return self.concealed(text)[:_LONGEST_COMMAND]

    def as_typed(self, argv: list[bytes], variables: Iterable[str]) -> str:
        words = self._words(argv, variables)
        return words[-1] if words[-2:-1] == ["-c"] and words[0].endswith("sh") else " ".join(map(shell_word, words))

    def command(self, number: int, argv: list[bytes], variables: Iterable[str]) -> None:
        self.log.write("command", number=number, argv=self._words(argv, variables))

    def _words(self, argv: list[bytes], variables: Iterable[str]) -> list[str]:
        text = b"\0".join(argv)
        own = [os.fsencode(each) for each in variables if len(each) >= _SHORTEST_SECRET] if variables else []
        for value in self._concealed + own:
            text = text.replace(value, b"[concealed]")
        return os.fsdecode(text[:_LONGEST_COMMAND]).split("\0")

    def result(self, number: int, result: Result, already_recorded: list[Denial]) -> None:
        if result.denials:
            self.denials([denial for denial in result.denials if denial not in already_recorded])
        duration = round(result.duration, 4)
        self.log.write("exit", number=number, exit_code=result.exit_code, duration=duration, limit=result.limit)

    def denials(self, denials: list[Denial]) -> None:
        for denial in denials:
            self.log.write("denial", **denial._asdict())
