"""Everything that starts with `$` or a backtick, and arithmetic."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod

from kidglove.approval.shell import variables
from kidglove.approval.shell.script import GAP, Number, Numbers, Script, Split, Unreadable

# Groups repeat as (?>(?:...)*), never as (?:...)*+, which Python before 3.11.5 matches wrongly.
NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_PARAMETER = re.compile(rf"{NAME}|[0-9@*#?$!-]")
_BRACED = re.compile(rf"([#!](?!\}}))?({NAME}|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?")
_OPERAND_TEXT = re.compile(r"(?>(?:[^}$`'\"\\<>]++|\\[^\n]|[<>](?![(\\]))*)")
_INERT_QUOTES = re.compile(r"'[^'\"$`\\}]*+'|\$'(?>(?:\\[nrt])+)'")
_QUOTED_TEXT = re.compile(r'(?>(?:[^"$`\\]++|\\.){0,1000})', re.S)
_HEREDOC_TEXT = re.compile(r"(?>(?:[^$`\\]++|\\.?|\$(?=[ \t\n\"'])){0,1000})", re.S)
_QUOTED_ESCAPE = re.compile(r'\\(?:\n|([$`"\\]))')
_ESCAPE = re.compile(r"\\(?:\n|([$`\\]))")
_BACKTICKS = re.compile(r"`((?>(?:[^`\\]++|\\.)*))`", re.S)
_ARITHMETIC = re.compile(rf"(?>(?:[-+*/%<>=!~&|^?:,; \t\n]++|[0-9][0-9A-Za-z_#@]*+)*)({NAME})?")
_ASSIGNS = re.compile(r"[ \t]*=(?!=)")
_SIMPLE_REFERENCE = re.compile(rf"\$(?:({NAME})|\{{({NAME})(?::?-[0-9]+)?\}}|\{{({NAME})(?=\[[\w$]+\]\}}))", re.A)
_NUMBER = Number(GAP)


class Expansions(ABC):
    """Each method starts at `at`, and leaves it after what it has read."""

    def __init__(self, text: str, script: Script, *, bash: bool = True) -> None:
        self.text = text
        self.at = 0
        self.script = script
        self.nested_quotes = 0  # how often double quotes were met within double quotes
        self.bash = bash  # false for `sh`, which may be a shell that reads bash's own syntax differently

    @abstractmethod
    def substitution(self, text: str | None = None) -> str:
        """Read commands up to `)`, or those of another text. Returns the word that stands for their output."""

    def unreadable(self, what: str = "") -> Unreadable:
        rest = self.text[self.at : self.at + 20].partition("\n")[0]
        where = f"at `{rest}`" if rest else "at the end of a line"
        return Unreadable(what or f"it has a syntax error, or unsupported syntax, {where}")

    def bash_only(self, syntax: str) -> None:
        if not self.bash:
            self.script.opaque.append(f"shells differ on {syntax}")

    def take(self, literal: str) -> bool:
        if self.text.startswith(literal, self.at):
            self.at += len(literal)
            return True
        return False

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise self.unreadable()

    def scan(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def double_quoted(self, *, heredoc: bool = False) -> str:
        """After the opening quote. The body of a heredoc is the same, but runs to the end of the text."""
        plain, escape = (_HEREDOC_TEXT, _ESCAPE) if heredoc else (_QUOTED_TEXT, _QUOTED_ESCAPE)
        parts = []
        while True:
            self.script.step()
            if (found := self.scan(plain)) and (piece := found[0]):
                parts.append(escape.sub(r"\1", piece) if "\\" in piece else piece)
                if len(piece) >= 1000:  # the pattern stops now and then, to bound its memory
                    continue
            char = self.text[self.at : self.at + 1]
            if char == "$":
                parts.append(self.dollar(quoted=True))
            elif char == "`":
                parts.append(self.backticks(None if heredoc else _QUOTED_ESCAPE))
            elif heredoc or self.take('"'):
                break
            else:
                raise self.unreadable("a double quote is never closed")
        if len(parts) == 1:
            return GAP if type(parts[0]) is Numbers else parts[0]
        return Split("".join(parts)) if Split in map(type, parts) else "".join(parts)

    def backticks(self, escape: re.Pattern[str] | None = _ESCAPE) -> str:
        found = self.scan(_BACKTICKS)
        if not found:
            raise self.unreadable("a backtick is never closed")
        self.nested_quotes += escape is not _ESCAPE and '"' in found[1]
        if escape is None and '\\"' in found[1]:
            self.script.opaque.append("an escaped quote in backticks can be read in two ways")
        return self.substitution((escape or _ESCAPE).sub(r"\1", found[1]))

    def dollar(self, *, quoted: bool) -> str:
        """Returns a gap, or "$" for a plain dollar sign. It is Split only where quotes do not prevent that."""
        self.at += 1
        if found := self.scan(_PARAMETER):
            return _NUMBER if found[0] in "#?$" else Split(GAP) if found[0] == "@" else GAP
        self.script.descend()
        if self.take("(("):
            self.arithmetic("))")
            value: str = _NUMBER
        elif self.take("("):
            value = self.substitution()
        elif self.take("{"):
            value = self._braced(quoted)
        elif self.text.startswith(("[", "\\\n"), self.at):
            raise self.unreadable()
        else:
            value = "$"
        self.script.depth -= 1
        return value

    def _braced(self, quoted: bool) -> str:
        found = self.scan(_BRACED)
        if not found:
            raise self.unreadable()
        prefix, name = found.groups()
        several = name == "@" or self.text.startswith("[@]", self.at)
        whole_array = self.take("[@]") or self.take("[*]")
        if not whole_array and self.take("["):
            self.arithmetic("]")
        if prefix == "!" and not (whole_array and self.text.startswith("}", self.at)):
            self.script.opaque.append(f"`${{!{name}}}` evaluates a name that is only known at run time")
        if self.take("}"):
            return _NUMBER if prefix == "#" else Split(GAP) if several else GAP
        if found := self.scan(_OPERATOR):
            if found[0].endswith("="):
                variables.assign(self.script, name, GAP)
            several |= self._operand(quoted)
        elif self.take(":"):
            self.arithmetic("}")
        elif self.take("@") and self.text.startswith(tuple("QEAKakUuLP"), self.at):
            if self.text[self.at] == "P":
                self.script.opaque.append(f"`${{{name}@P}}` runs the substitutions in a value")
            self.at += 1
            self.expect("}")
        else:
            raise self.unreadable()
        return Split(GAP) if several else GAP

    def _operand(self, quoted: bool) -> bool:
        """Quoting here depends on the operator and on the quotes around, so only what reads one way is taken."""
        several = False
        while True:
            self.script.step()
            self.scan(_OPERAND_TEXT)
            start = self.at
            if self.take("}"):
                return several
            if self.scan(_INERT_QUOTES):
                continue
            if self.take('"'):
                several |= type(self.double_quoted()) is Split
                self.nested_quotes += quoted
                inside = self.text[start : self.at]
                if quoted and ("\\" in inside or inside.endswith('$"')):
                    self.script.opaque.append("quotes within a quoted `${...}` can be read in two ways")
            elif self.text.startswith("`", start):
                self.backticks(None)
            elif self.text.startswith("$", start) and not self.text.startswith(("$'", '$"'), start):
                several |= type(self.dollar(quoted=quoted)) is Split
            elif not quoted and self.take("'") and (end := self.text.find("'", self.at)) >= 0:
                self.at = end + 1
            else:
                raise self.unreadable()

    def arithmetic(self, closer: str) -> None:
        """An empty closer stands for the end of the text."""
        script, text = self.script, self.text
        awaited: list[str] = []
        while True:
            script.step()
            if (found := self.scan(_ARITHMETIC)) and (name := found[1]):
                if text.startswith(("$", '"', "`"), self.at):
                    script.opaque.append("arithmetic on a computed name can run commands")
                if _ASSIGNS.match(text, self.at):
                    variables.assign(script, name, _NUMBER)
                else:
                    variables.evaluate(script, name)
                continue
            char = text[self.at : self.at + 1]
            if not awaited and (self.take(closer) if closer else not char):
                return
            if char in ("(", "["):
                awaited.append(")" if char == "(" else "]")
                self.at += 1
            elif awaited and self.take(awaited[-1]):
                awaited.pop()
            elif char in ("$", "`"):
                self._arithmetic_expansion()
            elif char == '"' and not closer:
                self.at += 1
            else:
                raise self.unreadable()

    def _arithmetic_expansion(self) -> None:
        reference = _SIMPLE_REFERENCE.match(self.text, self.at)
        value = self.backticks(None) if self.text[self.at] == "`" else self.dollar(quoted=True)
        if reference:
            variables.evaluate(self.script, reference[1] or reference[2] or reference[3])
        elif not isinstance(value, Number | Numbers):
            self.script.opaque.append("arithmetic on text that is only known at run time can run commands")
