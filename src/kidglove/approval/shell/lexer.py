"""Words, blanks and heredocs."""

from __future__ import annotations

import re

from kidglove.approval.shell.expansions import Expansions
from kidglove.approval.shell.script import GAP, Number, Numbers, Script, Several, Split, Variable

WORD_ENDS = " \t\n;&|()<>"
_BLANKS = re.compile(r"(?>(?:[ \t]++|\\\n)*)(?:#[^\n]*+)?")
_CUT_OPERATOR = re.compile(r"[<>&|(;](?>(?:\\\n)+)[-<>&|(;]")
_BARE = re.compile(r"[^ \t\n;&|()<>'\"\\$`]++")
_ANSI_C = re.compile(r"\$'((?>(?:[^'\\]++|\\.)*))'", re.S)
_ANSI_ESCAPE = re.compile(r"\\(x[0-9A-Fa-f]{1,2}|[0-7]{1,3}|.)", re.S)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_NUMBER_RANGE = re.compile(r"\{-?[0-9]+\.\.-?[0-9]+(?:\.\.[0-9]+)?\}")
_MIXED_RANGE = re.compile(r"\{(?:[A-Z]\.\.[a-z]|[a-z]\.\.[A-Z])")
_OTHER_TILDE = re.compile(r"~[^/]+")
_DELIMITER = re.compile(r"""(?>(?:[\w.,:+=@%/!-]++|'[^'\n\\]*+'|"[^"\n\\$`]*+"|\\\w)+)(?=[ \t\n;&|)]|[<>](?!\()|\Z)""")
_QUOTING = re.compile(r"""'([^']*)'|"([^"]*)"|\\""")
_JOINED_LINE = re.compile(r"(?>(?:[^\\\n]++|\\.?)*)", re.S)
_CONTINUATION = re.compile(r"(\\\\)|\\\n")


class Heredoc:
    def __init__(self, delimiter: str, *, expands: bool, strips_tabs: bool) -> None:
        self.delimiter = delimiter
        self.expands = expands
        self.strips_tabs = strips_tabs
        self.body: list[str] = []


class Lexer(Expansions):
    def __init__(self, text: str, script: Script, *, bash: bool = True) -> None:
        super().__init__(text, script, bash=bash)
        self.heredocs: list[Heredoc] = []  # their bodies start after the next newline
        self.in_substitution = False
        # Bash drops a backslash and newline before it looks for operators, so the pair can sit inside one.
        self._continues = "\\\n" in text

    def skip_blanks(self) -> str:
        """Also skips a comment. Returns the next character."""
        text, at = self.text, self.at
        char = text[at : at + 1]
        if char in " \t\\#":
            if self._continues and at and _CUT_OPERATOR.match(text, at - 1):
                self.script.opaque.append("a line is continued in the middle of an operator")
            self.scan(_BLANKS)
            return text[self.at : self.at + 1]
        return char

    def skip_lines(self) -> str:
        while (char := self.skip_blanks()) == "\n":
            self.script.step()
            self.at += 1
            if self.heredocs:
                waiting, self.heredocs = self.heredocs, []
                for heredoc in waiting:
                    heredoc.body.append(self._heredoc_body(heredoc))
        return char

    def word(self, *, splits: bool = True) -> str:
        """`splits` is false where bash neither splits nor globs, as in an assignment."""
        text, start = self.text, self.at
        parts: list[str] = []
        bare: list[str] = []  # the same, with whatever is quoted blanked out
        split, nested = False, self.nested_quotes
        while True:
            self.script.step()
            if found := self.scan(_BARE):
                parts.append(found[0])
                bare.append(found[0])
            char = text[self.at : self.at + 1]
            if char in WORD_ENDS and not text.startswith(("<(", ">("), self.at):
                break
            expands = char in "$`" and not text.startswith(("$'", '$"'), self.at)
            part = self._quoted_or_expanded(char)
            split |= type(part) is Split or (expands and part == GAP and not isinstance(part, Number | Numbers))
            parts.append(part)
            bare.append("$" if expands and part == "$" else "_" * len(part))
        if self.at == start:
            raise self.unreadable()
        value = parts[0] if len(parts) == 1 else "".join(parts)
        if not splits:
            return value if type(value) is Number else str(value)
        if self.nested_quotes > nested and "{" in text[start : self.at].replace("${", ""):
            self.script.opaque.append("brace expansion takes nested quotes for no quotes")
        if text[start] == "$" and text[start + 1 : self.at].isidentifier() and value == GAP:
            variable = Variable(GAP)
            variable.name = text[start + 1 : self.at]
            return variable
        value = self._with_patterns(value, "".join(bare))
        return Split(value) if split or (len(parts) > 1 and Numbers in map(type, parts)) else value

    def _quoted_or_expanded(self, char: str) -> str:
        text, start = self.text, self.at
        if char == "'":
            end = text.find("'", start + 1)
            if end < 0:
                raise self.unreadable("a single quote is never closed")
            self.at = end + 1
            return text[start + 1 : end]
        if self.take('"'):
            return self.double_quoted()
        if self.take("\\\n"):
            if text[self.at : self.at + 1] not in " \t\n":
                self.script.opaque.append("a line is continued in the middle of a word")
            return ""
        if char == "\\":
            self.at = min(start + 2, len(text))
            return text[self.at - 1]
        if char == "`":
            return self.backticks()
        if char != "$":
            self.at += 2
            before = len(self.script.commands)
            self.substitution()
            if len(self.script.commands) == before:
                self.script.opaque.append("an empty process substitution leaves no word behind")
            return "/dev/fd/" + GAP
        if found := self.scan(_ANSI_C):
            self.bash_only("$'...'")
            self.script.step(found[1].count("\\"))
            decoded = _ANSI_ESCAPE.sub(_decode, found[1])
            return decoded[: decoded.index(GAP) + 1] if GAP in decoded else decoded
        if self.take('$"'):
            self.script.opaque.append('$"..." is translated at run time')
            return self.double_quoted()
        return self.dollar(quoted=False)

    def _with_patterns(self, value: str, bare: str) -> str:
        """Put one gap from the first glob or brace to the last."""
        spans = [(bare.find(char), bare.rfind(char)) for char in "*?" if char in bare]
        if 0 <= bare.find("[") < bare.rfind("]"):
            spans.append((bare.find("["), bare.rfind("]")))
        first, last = bare.find("{"), bare.rfind("}")
        if 0 <= first < last and ("," in bare[first:last] or ".." in bare[first:last]):
            if _NUMBER_RANGE.fullmatch(bare):
                return Numbers(GAP)
            # Braces expand first, so they can assemble other expansions.
            if "$" in bare or _MIXED_RANGE.search(bare):
                self.script.opaque.append("its braces can expand to shell syntax")
            spans.append((first, last))
        if spans:
            return Several(value[: min(spans)[0]] + GAP + value[max(end for _, end in spans) + 1 :])
        if tilde := _OTHER_TILDE.match(bare):
            return GAP + value[tilde.end() :]
        return value

    def heredoc(self, *, strips_tabs: bool) -> list[str]:
        found = self.scan(_DELIMITER)
        if not found or len(found[0]) > 200:
            raise self.unreadable()
        self.script.step(50)
        delimiter = _QUOTING.sub(r"\1\2", found[0])
        self.heredocs.append(Heredoc(delimiter, expands=delimiter == found[0], strips_tabs=strips_tabs))
        return self.heredocs[-1].body

    def _heredoc_body(self, heredoc: Heredoc) -> str:
        text, start = self.text, self.at
        end, self.at = self._heredoc_end(heredoc)
        body = text[start:end]
        if self.in_substitution and heredoc.delimiter in body:
            # There, bash also ends the body at a line that starts with the delimiter and has a parenthesis.
            lines = body.replace("\\\n", "").split("\n") + body.split("\n")
            if any(line.lstrip("\t").startswith(heredoc.delimiter) and ")" in line for line in lines):
                self.script.opaque.append("the end of a heredoc can be read in two ways")
        if heredoc.expands and "\\\n" in body:
            body = _CONTINUATION.sub(r"\1", body)
        if heredoc.strips_tabs:
            body = "\n".join(line.lstrip("\t") for line in body.split("\n"))
        if heredoc.expands:
            return type(self)(body, self.script, bash=self.bash).double_quoted(heredoc=True)
        return body

    def _heredoc_end(self, heredoc: Heredoc) -> tuple[int, int]:
        """Where the body ends, and where the commands go on."""
        text, start = self.text, self.at
        tabs = "\t*+" if heredoc.strips_tabs else ""
        found = re.compile(rf"^{tabs}{re.escape(heredoc.delimiter)}$", re.M).search(text, start)
        if heredoc.expands and text.find("\\\n", start, found.start() if found else len(text)) >= 0:
            # Lines are joined before they are compared with the delimiter.
            while start < len(text) and (joined := _JOINED_LINE.match(text, start)):
                self.script.step()
                line = joined[0].replace("\\\n", "")
                if (line.lstrip("\t") if heredoc.strips_tabs else line) == heredoc.delimiter:
                    if "\n" in joined[0]:
                        self.script.opaque.append("a line is continued in the delimiter of a heredoc")
                    return start, min(joined.end() + 1, len(text))
                start = joined.end() + 1
        elif found:
            return found.start(), min(found.end() + 1, len(text))
        self.script.opaque.append("a heredoc is never closed")
        return len(text), len(text)


def _decode(escape: re.Match[str]) -> str:
    """A gap stands for what depends on the locale, and for NUL, which cuts the string short."""
    code = escape[1]
    if code[0] in "01234567" or len(code) > 1:
        number = int(code[1:], 16) if code[0] == "x" else int(code, 8)
        return chr(number) if 0 < number < 128 else GAP
    return _ANSI_LETTERS.get(code, GAP if code in "uUcx" else escape[0])
