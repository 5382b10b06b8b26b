"""Lists, pipelines and compound commands."""

from __future__ import annotations

import re

from kidglove.approval.shell import variables
from kidglove.approval.shell.expansions import NAME
from kidglove.approval.shell.lexer import WORD_ENDS
from kidglove.approval.shell.script import GAP, Command, Number, Numbers, Script, Unreadable, is_numeric
from kidglove.approval.shell.simple_commands import SimpleCommands, add_writes

_END = r"(?=[ \t\n;&|()]|[<>](?!\()|\Z)"
_CLOSERS = variables.names("then elif else fi do done esac }")
RESERVED = _CLOSERS | variables.names("if while until for select case function coproc in { [[ ]] !")
_KEYWORD = re.compile(rf"(?:{'|'.join(map(re.escape, sorted(RESERVED - {'!'})))}){_END}")
_PIPELINE_PREFIX = re.compile(r"(?:!|time(?:[ \t]+-p)?(?:[ \t]+--)?)[ \t]++(?!-)")
_VARIABLE = re.compile(NAME + _END)
_FUNCTION_NAME = re.compile(r"[\w.:+@-]++" + _END)
_PARENTHESES = re.compile(r"\([ \t]*\)")
_CASE_END = re.compile(r";;&|;;|;&")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()]|[<>](?!\()")
_NEXT_COMMAND = re.compile(r"[\n;&|]+(?:[ \t]*(?:then|do|else)\b)?")
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_MAX_RESTARTS = 20


def parse(text: str, script: Script, *, bash: bool = True) -> None:
    """Add the text's commands to the script. May raise TooBig."""
    parser = Parser(text, script, bash=bash)
    depth = script.depth
    for _ in range(_MAX_RESTARTS):
        try:
            parser.whole_text()
            return
        except Unreadable as error:
            script.opaque.append(str(error))
            script.depth = depth
        # The text is opaque now. Reading on only finds more for deny rules to refuse.
        resume = _NEXT_COMMAND.search(text, parser.at)
        if not resume:
            return
        parser.at, parser.in_substitution = resume.end(), False


def parse_arithmetic(text: str, script: Script) -> None:
    depth = script.depth
    try:
        Parser(text, script).arithmetic("")
    except Unreadable:
        script.opaque.append("it has arithmetic that can run commands")
        script.depth = depth


class Parser(SimpleCommands):
    def whole_text(self) -> None:
        self._list()
        if self.at < len(self.text):
            raise self.unreadable()
        if self.heredocs:
            self.script.opaque.append("a heredoc is never closed")

    def substitution(self, text: str | None = None) -> str:
        script = self.script
        script.descend()
        first = len(script.commands)
        if text is not None:
            parse(text, script, bash=self.bash)
            last = None
        else:
            outer = self.heredocs, self.in_substitution
            self.heredocs, self.in_substitution = [], True
            start = self.at
            count, last = self._list()
            self.expect(")")
            if self.heredocs or (outer[0] and self.text.find("\n", start, self.at) >= 0):
                script.opaque.append("a heredoc crosses the edge of a substitution")
            self.heredocs, self.in_substitution = outer
            last = last if count == 1 else None
        script.depth -= 1
        for command in script.commands[first:]:
            command.fed = True
        if last and variables.prints_number(last):
            script.printers.add(last.words[0])
            return Numbers(GAP) if last.words[0] == "seq" else Number(GAP)
        return GAP

    def _list(self) -> tuple[int, Command | None]:
        """Read up to whatever closes a list. Returns how many pipelines it has, and its last simple command."""
        text, count, last = self.text, 0, None
        while (char := self.skip_lines()) not in ");":
            if char in "tefd}" and (found := _KEYWORD.match(text, self.at)) and found[0] in _CLOSERS:
                break
            while True:
                last = self._pipeline()
                count += 1
                if not text.startswith(("&&", "||"), self.at):
                    break
                self.at += 2
                self.skip_lines()
            char = text[self.at : self.at + 1]
            if char == "&" or (char == ";" and not text.startswith((";;", ";&"), self.at)):
                self.at += 1
            elif char != "\n":
                break
        return count, last

    def _pipeline(self) -> Command | None:
        text, commands = self.text, self.script.commands
        while self.scan(_PIPELINE_PREFIX):
            self.script.step()
            self.skip_blanks()
        last = self._command()
        while self.skip_blanks() == "|" and not text.startswith("||", self.at):
            self.at += 2 if text.startswith("|&", self.at) else 1
            self.skip_lines()
            first = len(commands)
            last = self._command()
            for command in commands[first:]:
                command.fed = True
        return last

    def _command(self) -> Command | None:
        if self.text.startswith("(", self.at) or _KEYWORD.match(self.text, self.at):
            self._compound()
            return None
        first = len(self.script.commands)
        command = self.simple_command()
        if self.text.startswith("(", self.at):
            if not (_FUNCTION_NAME.fullmatch(command.source) and self.scan(_PARENTHESES)):
                raise self.unreadable()
            del self.script.commands[first]
            self._function(command.source)
            return None
        return command

    def _keyword(self, *expected: str) -> str:
        found = _KEYWORD.match(self.text, self.at)
        if not found or found[0] not in expected:
            return ""
        self.at = found.end()
        return found[0]

    def _body(self, *closers: str) -> str:
        if not self._list()[0] or not (closer := self._keyword(*closers)):
            raise self.unreadable()
        return closer

    def _compound(self) -> None:
        script, start = self.script, self.at
        first = len(script.commands)
        script.descend()
        script.step()
        if self.take("(("):
            self.bash_only("((...))")
            self.arithmetic("))")
        elif self.take("("):
            if not self._list()[0]:
                raise self.unreadable()
            self.expect(")")
        else:
            self._after_keyword(self._keyword("{", "if", "while", "until", "for", "select", "case", "[[", "function"))
        script.depth -= 1
        inside = script.commands[first:]
        redirects = Command()
        while self.skip_blanks() and self.redirect(redirects):
            redirects.source = self.text[start : min(self.at, start + 200)]
        if redirects.source:
            if not inside:
                inside.append(redirects)
                script.commands.append(redirects)
            for command in inside:
                command.fed = True
                if command is not redirects:
                    add_writes(command, redirects.writes)

    def _after_keyword(self, keyword: str) -> None:
        if keyword == "{":
            self._body("}")
        elif keyword == "if":
            closer = "elif"
            while closer == "elif":
                self._body("then")
                closer = self._body("elif", "else", "fi")
            if closer == "else":
                self._body("fi")
        elif keyword in ("while", "until"):
            self._body("do")
            self._body("done")
        elif keyword in ("for", "select"):
            self._for()
        elif keyword == "case":
            self._case()
        elif keyword == "[[":
            self._test()
        elif keyword == "function" and self.skip_blanks() and (name := self.scan(_FUNCTION_NAME)):
            self.bash_only("`function`")
            self.skip_blanks()
            self.scan(_PARENTHESES)
            self._function(name[0])
        else:
            if self._keyword("coproc"):
                self.script.opaque.append("coproc is not supported")
                self.skip_blanks()
                self._command()
            raise self.unreadable()

    def _function(self, name: str) -> None:
        self.script.functions.add(name)
        self.skip_lines()
        self._compound()

    def _for(self) -> None:
        self.skip_blanks()
        if self.take("(("):
            self.arithmetic("))")
        elif name := self.scan(_VARIABLE):
            self.skip_lines()
            values = set()
            if self._keyword("in"):
                while self.skip_blanks() not in ";\n":
                    values.add(is_numeric(self.word()))
            variables.assign(self.script, name[0], Number(GAP) if values == {True} else GAP)
        else:
            raise self.unreadable()
        self.skip_blanks()
        self.take(";")
        self.skip_lines()
        if not self._keyword("do"):
            raise self.unreadable()
        self._body("done")

    def _case(self) -> None:
        self.skip_blanks()
        self.word(splits=False)
        self.skip_lines()
        if not self._keyword("in"):
            raise self.unreadable()
        while True:
            self.skip_lines()
            if self._keyword("esac"):
                return
            self.take("(")
            while True:
                self.skip_blanks()
                if self.word(splits=False) == "esac":
                    raise self.unreadable()
                self.skip_blanks()
                if not self.take("|"):
                    break
            self.expect(")")
            self._list()
            if not self.scan(_CASE_END):
                if not self._keyword("esac"):
                    raise self.unreadable()
                return

    def _test(self) -> None:
        """`[[ ... ]]`, in which both sides of a numeric comparison are arithmetic."""
        self.bash_only("[[...]]")
        previous = ""
        while True:
            self.skip_lines()
            if self._keyword("]]"):
                break
            start = self.at
            self.script.step()
            if previous in ("=~", "==", "!=", "="):
                self._test_pattern(regex=previous == "=~")
            elif not self.scan(_TEST_OPERATOR):
                self.word(splits=False)
            source = self.text[start : self.at].removesuffix("\\\n")
            if source in _COMPARISONS:
                parse_arithmetic(previous, self.script)
            elif previous in _COMPARISONS:
                parse_arithmetic(source, self.script)
            elif previous == "-v" and not source.isidentifier():
                self.script.opaque.append("`-v` evaluates a subscript in its operand")
            previous = source
        if not previous:
            raise self.unreadable()

    def _test_pattern(self, *, regex: bool) -> None:
        """One word, but for parentheses, which take in blanks and bars."""
        text, depth, start = self.text, 0, self.at
        while char := text[self.at : self.at + 1]:
            self.script.step()
            if char not in WORD_ENDS or text.startswith(("<(", ">("), self.at):
                self.word(splits=False)
            elif char == "(" or (depth and char in " )|") or (regex and char == "|"):
                depth += (char == "(") - (char == ")")
                self.at += 1
            else:
                break
        if depth or self.at == start:
            raise self.unreadable()
