"""What a tenant asks to have built, and each of its steps as a Dockerfile's instruction. Pure."""

import json
import re
from dataclasses import dataclass, field

from kidglove.errors import KidgloveError
from kidglove.text import excerpt
from kidglove.training.dockerfile import Instruction

SHELL = ("/bin/bash", "-l", "-c")  # as the SDK runs a command
FILES_HASH = re.compile(r"[0-9a-f]{16,128}")
MOST_STEPS = 200
_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,), "ENV": range(2, 4097, 2)}
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Step:
    kind: str
    arguments: tuple[str, ...]
    files: str = ""  # of a COPY: the client's name for its upload
    is_forced: bool = False  # whatever the cache holds

    def __post_init__(self) -> None:
        if self.kind not in _ARGUMENTS:
            raise KidgloveError(f"{excerpt(self.kind)} is not supported: use {', '.join(_ARGUMENTS)}")
        if len(self.arguments) not in _ARGUMENTS[self.kind] or not self.arguments[0].strip():
            raise KidgloveError(f"{self.kind} has the wrong number of arguments, or an empty one")
        if self.kind == "COPY" and not FILES_HASH.fullmatch(self.files):
            raise KidgloveError("COPY needs the filesHash of an upload")
        if self.kind == "ENV" and not all(map(_VARIABLE.fullmatch, self.arguments[::2])):
            raise KidgloveError("a variable's name has letters, digits and ._-, and starts with a letter or _")

    def __str__(self) -> str:
        """For the build's log, which gets no variable's value."""
        shown = self.arguments[::2] if self.kind == "ENV" else self.arguments[: 2 if self.kind == "COPY" else 1]
        return f"{self.kind} {excerpt(' '.join(shown))}"

    @property
    def user(self) -> str:
        """Whom a RUN acts as, or a COPY gives its files to, if it says."""
        return "".join({"RUN": self.arguments[1:2], "COPY": self.arguments[2:3]}.get(self.kind, ()))

    def instruction(self) -> Instruction:
        first, *rest = self.arguments
        if self.kind == "RUN":
            return Instruction("RUN", json.dumps([*SHELL, first]))
        if self.kind == "COPY":
            flags = tuple(("--chmod", mode) for mode in rest[2:] if mode)
            return Instruction("COPY", json.dumps([_quoted(first).replace("$", r"\$"), _quoted(rest[0])]), flags=flags)
        if self.kind == "ENV":
            pairs = zip(self.arguments[::2], self.arguments[1::2], strict=True)
            return Instruction("ENV", " ".join(f"{name}={_quoted(value)}" for name, value in pairs))
        return Instruction(self.kind, _quoted(first))


@dataclass(frozen=True)
class Definition:
    template: str  # the operator's, whose policy holds for the build and for its sandboxes
    steps: tuple[Step, ...]
    image: str | None = None  # to start from, in place of the template's files
    login: str = field(default="", repr=False)  # the tenant's own, for that image's registry
    is_forced: bool = False


def _quoted(text: str) -> str:
    """One word, in which only variables are expanded."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
