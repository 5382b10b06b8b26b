"""Simple commands: assignments, words and redirects."""

from __future__ import annotations

import re

from kidglove.approval.shell import variables
from kidglove.approval.shell.expansions import NAME
from kidglove.approval.shell.lexer import WORD_ENDS, Lexer
from kidglove.approval.shell.script import GAP, Command, TooBig

MAX_WRITES = 100
DECLARERS = variables.names("declare typeset local export readonly")
# Most words are plain or wholly quoted, and one match reads them.
_EASY_WORD = re.compile(
    r"""[ \t]*+(?:([\w./:=,+%@^!-]++|\{\})|'([^']*+)'|"([^"$`\\]*+)"|\\(;))(?=[ \t\n;&|)]|\Z)""", re.A
)
_ASSIGNMENT = re.compile(rf"({NAME})(\+?=|\[)")
_REDIRECT = re.compile(rf"(?:([0-9]{{1,9}}|\{{{NAME}\}})?(<<<|<<-?|<[&>]|>[>&|]|[<>](?!\())|(&>>?))")
_DESCRIPTOR = re.compile(r"[0-9]+-?|-")
_OUTPUTS = ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2")
_SOCKETS = ("/dev/tcp/", "/dev/udp/")


class SimpleCommands(Lexer):
    def simple_command(self) -> Command:
        text, start, script = self.text, self.at, self.script
        script.step(3)
        command = Command()
        script.commands.append(command)  # now, so that what precedes a syntax error stays visible
        words = command.words
        end = start
        try:
            while True:
                if words and words[0] not in DECLARERS:
                    count, at = len(words), self.at
                    while found := _EASY_WORD.match(text, at):
                        words.append(found[found.lastindex or 0])
                        end = at = found.end()
                        if not len(words) % 1024:
                            script.step(len(words) - count)
                            count = len(words)
                    self.at = at
                    script.step(len(words) - count)
                char = self.skip_blanks()
                if char in "\n;|()" or (char == "&" and not text.startswith("&>", self.at)):
                    break
                if not (char in "<>&{0123456789" and self.redirect(command)):
                    self._assignment_or_word(command)
                end = self.at
        except BaseException:
            end = start + 200
            raise
        finally:
            command.source = text[start:end]
        if end == start:
            raise self.unreadable()
        return command

    def _assignment_or_word(self, command: Command) -> None:
        words = command.words
        self.script.step()
        if (not words or words[0] in DECLARERS) and (found := self.scan(_ASSIGNMENT)):
            if words:
                words.append(self._assignment(found))
            elif len(command.assignments) < 1000:
                command.assignments += (self._assignment(found),)
            else:
                raise TooBig("a command has more than 1,000 assignments")
        elif found := self.scan(_EASY_WORD):
            words.append(found[found.lastindex or 0])
        else:
            start = self.at
            words.append(self.word())
            if self.text[start] == "{" and self.text.startswith(("}<", "}>"), self.at - 1):
                self.script.opaque.append("a redirect stores its descriptor in an array")

    def _assignment(self, found: re.Match[str]) -> str:
        name = found[1]
        if found[2] == "[":
            self.script.arrays.add(name)
            self._subscript()
        if self.take("("):
            self.bash_only("arrays")
            self.script.arrays.add(name)
            variables.record(self.script, name, "")
            while self.skip_lines() != ")":
                if self.take("["):
                    self._subscript()
                variables.record(self.script, name, self.word())
            self.at += 1
            if self.text[self.at : self.at + 1] not in WORD_ENDS:
                raise self.unreadable()
            return ArrayAssignment(f"{name}=({GAP})")
        empty = self.text[self.at : self.at + 1] in WORD_ENDS and not self.text.startswith(("<(", ">("), self.at)
        value = "" if empty else self.word(splits=False)
        variables.record(self.script, name, value)
        return Assignment(f"{name}={value}")

    def _subscript(self) -> None:
        self.bash_only("arrays")
        self.arithmetic("]")
        self.take("+")
        self.expect("=")

    def redirect(self, command: Command) -> bool:
        found = self.scan(_REDIRECT)
        if not found:
            return False
        descriptor, operator = found[1], found[2] or found[3]
        if descriptor and descriptor[0] == "{":
            variables.assign(self.script, descriptor[1:-1], "10")
        if descriptor and len(descriptor) > 1:
            self.bash_only("descriptors above 9")
        self.skip_blanks()
        if operator in ("<<", "<<-"):
            body = self.heredoc(strips_tabs=operator == "<<-")
            command.fed = True
        elif operator == "<<<":
            body = [self.word(splits=False)]
        else:
            body = None
            self.script.swaps_output |= operator[0] == "<" and descriptor is not None
            self._target(command, operator)
        if operator[0] == "<" if descriptor is None else not descriptor.strip("0"):
            command.stdin = body
        if found[3] and self.skip_blanks() not in "\n;&|)":
            self.bash_only("words after &>")
        return True

    def _target(self, command: Command, operator: str) -> None:
        start = self.at
        duplicates = operator in (">&", "<&")
        if duplicates and self.take("-"):  # a token by itself, whatever follows
            return
        target = self.word()
        if duplicates and _DESCRIPTOR.fullmatch(target):
            self.script.swaps_output |= target not in ("1", "2")
            return
        if operator == ">&" and any(char in target for char in f"{GAP}$`<>"):
            self.script.opaque.append("bash expands the target of `>&` twice")
        if target == "/dev/fd/" + GAP and self.text[start] in "<>":  # its commands are listed already
            return
        if operator in ("<", "<&"):
            # Reading one of these opens a connection, which counts as a write.
            known = target.partition(GAP)[0]
            if not (known.startswith(_SOCKETS) or (GAP in target and any(s.startswith(known) for s in _SOCKETS))):
                return
        if target in _OUTPUTS:
            self.script.reopens_output = True
        elif target != "/dev/null":
            add_writes(command, (target,))


class Assignment(str):
    """NAME=VALUE that was read as an assignment, and is on record as one."""


class ArrayAssignment(Assignment):
    """NAME=(...), whose words were read too."""


def add_writes(command: Command, targets: tuple[str, ...]) -> None:
    command.writes += targets
    if len(command.writes) > MAX_WRITES:
        raise TooBig(f"a command has more than {MAX_WRITES} redirects")
