"""Programs that run the command in their arguments."""

from __future__ import annotations

import os
from collections.abc import Callable

from kidglove.approval.matching import Options, Parsed
from kidglove.approval.shell.script import GAP, Script, Several, Split, could_be
from kidglove.approval.shell.variables import names


class Inner:
    """What a wrapper runs: `words`, or else the shell text `text`."""

    def __init__(self, offset: int, words: list[str], *, text: str | None = None, bash: bool = True) -> None:
        self.offset = offset  # where it starts among the wrapper's words
        self.words = words
        self.text = text
        self.bash = bash
        self.assignments: tuple[str, ...] = ()
        self.writes: tuple[str, ...] = ()
        self.moves = False  # it runs in another folder


class Wrapper:
    def __init__(self, short: str = "", long: str = "", *, operands: int = 0, idle: str = "", acts: str | None = None):
        self.options = Options(short, long + " help version")
        self.operands = operands  # how many come before the command
        self.idle = [*idle.split(), "help", "version"]  # options with which no command is run
        # Options with which it does something of its own, and so needs approval itself. None: it always does.
        self.acts = None if acts is None else acts.split()


_DIGITS = "0123456789"
WRAPPERS = {
    "builtin": Wrapper(acts=""),
    "command": Wrapper("pvV", idle="v V", acts=""),
    "exec": Wrapper("cla:", acts="a l"),
    "env": Wrapper("i0vu:C:S:", "ignore-environment null debug unset: chdir: split-string:", acts=""),
    "nice": Wrapper("n:" + _DIGITS, "adjustment:", acts=""),
    "stdbuf": Wrapper("i:o:e:", "input: output: error:", acts=""),
    "time": Wrapper("pvqaf:o:", "portability verbose quiet append format: output:", acts="o output"),
    "timeout": Wrapper("vfpk:s:", "verbose foreground preserve-status kill-after: signal:", operands=1, acts=""),
    "nohup": Wrapper(acts=""),
    "setsid": Wrapper("cfw", "ctty fork wait", acts=""),
    "xargs": Wrapper(
        "0rtxa:d:E:e?I:i?L:l?n:P:s:",
        "null no-run-if-empty verbose exit arg-file: delimiter: eof? replace? max-lines? max-args: max-procs:",
        acts="",
    ),
    "sudo": Wrapper(
        "AbBEHiknPSsKlvVC:D:g:p:R:T:u:U:",
        "askpass background preserve-env? set-home login non-interactive stdin shell list chdir: group: prompt: user:",
        idle="l list v V K",
    ),
    "doas": Wrapper("nsu:"),
    "busybox": Wrapper(long="list"),
    "chroot": Wrapper(long="userspec: groups: skip-chdir", operands=1),
    "chrt": Wrapper("bfiorRvmp", "batch fifo idle other rr", operands=1, idle="p m"),
    "flock": Wrapper("sxeunoFw:E:", "shared exclusive unlock nonblock close no-fork timeout: wait:", operands=1),
    "ionice": Wrapper("tc:n:p:P:u:", "ignore class: classdata:", idle="p P u"),
    "strace": Wrapper("cCfqrtTvxyze:o:p:s:P:u:E:"),
    "taskset": Wrapper("acp", "all-tasks cpu-list pid", operands=1, idle="p pid"),
    "unshare": Wrapper("cfimnpruCTU", "fork ipc mount net pid user uts map-root-user map-current-user mount-proc?"),
    "watch": Wrapper("bcegptwxd?n:", "beep color errexit chgexit precise no-title exec differences? interval:"),
}
SHELLS = names("bash rbash sh dash ash ksh mksh zsh fish csh tcsh")
_SHELL_FLAGS = frozenset("cefhlnsuvxBC")
_SHELL_OPTIONS = names("errexit nounset pipefail xtrace verbose noglob noclobber nullglob globstar dotglob extglob")
_SU = Options("lmpPc:s:g:G:", "login preserve-environment pty command: shell: group:")

FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_FIND_WRITES = ("-delete", "-fls", "-fprint", "-fprint0", "-fprintf")
_FIND_VALUED = names(
    """-name -iname -path -ipath -wholename -iwholename -regex -iregex -lname -ilname -type -xtype -size -perm -user
    -group -uid -gid -mtime -atime -ctime -mmin -amin -cmin -newer -anewer -cnewer -newermt -newerat -newerct -links
    -inum -samefile -maxdepth -mindepth -printf -regextype -fstype -used"""
)

# Each takes the words, the text on standard input if that is known, and the script to report to. It returns what is
# run, and whether the wrapper does nothing else that would need approval.
Opened = tuple[list[Inner], bool]
Opener = Callable[[str, list[str], str | None, Script], Opened]


def _plain(name: str, words: list[str], stdin: str | None, script: Script) -> Opened:
    wrapper = WRAPPERS[name]
    parsed = wrapper.options.read(words)
    passive = wrapper.acts is not None and not parsed.values(*wrapper.acts)
    if parsed.values(*wrapper.idle):
        return [], passive and parsed.clear
    if not parsed.clear or any(isinstance(word, Several) for word in parsed.operands[: wrapper.operands]):
        script.opaque.append(f"the options of `{name}` are not understood, so neither is what it runs")
    rest = parsed.operands[wrapper.operands :]
    assignments: list[str] = []
    if name in ("env", "sudo"):
        count = skipped = int(rest[:1] == ["-"])
        while count < len(rest) and "=" in rest[count].partition(GAP)[0] and not isinstance(rest[count], Several):
            count += 1
        assignments, rest = rest[skipped:count], rest[count:]
    inner = Inner(len(words) - len(rest), rest)
    inner.assignments = tuple(assignments)
    inner.moves = name == "chroot" or bool(parsed.values("C", "D", "chdir") or (name == "sudo" and parsed.values("i")))
    starts_shell = name in ("sudo", "doas") and parsed.values("s", "i", "shell", "login")
    if name == "xargs":
        inner.words = _with_input(rest or ["echo"], parsed)
    elif name == "nohup":
        inner.writes = ("nohup.out",)  # when its output is a terminal
    elif name == "env" and (split := parsed.values("S", "split-string")):
        script.opaque.append("`env -S` splits its text by rules of its own")
        inner.text = " ".join([*split, *rest])
    elif name == "flock" and rest[:1] in (["-c"], ["--command"]):
        inner = Inner(inner.offset + 1, [], text=" ".join(rest[1:]), bash=False)
    elif name == "watch" and not parsed.values("x", "exec"):
        inner = Inner(len(words) - 1, [], text=" ".join(rest), bash=False)
    elif not rest and (starts_shell or name in ("chroot", "unshare")):
        return _from_stdin(name, len(words), stdin, script), False
    elif starts_shell and any("$" in word or GAP in word for word in rest):
        script.opaque.append(f"`{name}` hands its words to a shell, which expands them again")
    return [inner] if inner.words or inner.text else [], passive


def _with_input(words: list[str], parsed: Parsed) -> list[str]:
    marks = [mark or "{}" for mark in parsed.values("I", "i", "replace")]
    for mark in marks[-1:]:
        words = [Split(GAP) if GAP in mark else _filled(word, mark, GAP) for word in words]
    # A later -L or -n cancels the replacing.
    appends = not marks or parsed.values("L", "l", "n", "max-lines", "max-args")
    return [*words, Split(GAP)] if appends else words


def _filled(word: str, mark: str, filling: str) -> str:
    if mark not in word:
        return word
    text = word.replace(mark, filling if word.count(mark) < 10 else GAP)
    return type(word)(text) if isinstance(word, Several) else text


def _from_stdin(name: str, offset: int, stdin: str | None, script: Script) -> list[Inner]:
    if stdin is None:
        script.opaque.append(f"`{name}` reads its commands from a pipe or standard input")
        return []
    script.doubts.append(f"`{name}` shares its input with the commands in it, which can change what it reads next")
    return [Inner(offset, [], text=stdin, bash=name == "bash")]


def _is_stream(path: str) -> bool:
    folders = os.path.normpath(path).split("/")
    return folders[-1] == "stdin" or (folders[-2:-1] == ["fd"] and (folders[-1].isdigit() or GAP in folders[-1]))


def _shell(name: str, words: list[str], stdin: str | None, script: Script) -> Opened:
    flags, at = "", 1
    while at < len(words) and words[at].startswith(("-", "+")):
        word = words[at]
        at += 1
        if word in ("--version", "--help"):
            return [], False
        if word in ("-", "--"):
            break
        if word.startswith("--"):
            known = word in ("--login", "--norc", "--noprofile")
        else:
            flags += word[1:]
            values = words[at : at + word.count("o") + word.count("O")]
            at += len(values)
            known = _SHELL_FLAGS.issuperset(word[1:].replace("o", "").replace("O", ""))
            known &= _SHELL_OPTIONS.issuperset(values)
        if not known:
            script.opaque.append(f"the options of `{name}` are not understood, so neither is what it runs")
    if "c" in flags and at < len(words):
        if name in ("fish", "csh", "tcsh"):
            script.opaque.append(f"`{name}` has a syntax of its own")
        elif name in ("zsh", "ksh", "mksh"):
            script.doubts.append(f"`{name}` has ways to run a command that bash lacks")
        return [Inner(at, [], text=words[at], bash=name not in ("sh", "dash", "ash"))], name in ("bash", "sh", "dash")
    if "s" in flags or at >= len(words):
        return _from_stdin(name, len(words), stdin, script), name in ("bash", "sh", "dash")
    return _source(name, [name, *words[at:]], stdin, script)


def _source(name: str, words: list[str], _stdin: str | None, script: Script) -> Opened:
    for path in [word for word in words[1:3] if word != "--"][:1]:
        if _is_stream(path):
            script.opaque.append(f"`{name}` reads its commands from a pipe or standard input")
        elif could_be(path, "/dev/stdin") or could_be(path, "-c") or could_be(path, "/dev/fd/0"):
            script.doubts.append(f"what `{name}` runs is only known at run time")
    return [], False


def _su(name: str, words: list[str], stdin: str | None, script: Script) -> Opened:
    parsed = _SU.read(words, anywhere=True)
    if not parsed.clear or parsed.values("s", "shell") or len([word for word in parsed.operands if word != "-"]) > 1:
        script.opaque.append(f"the options of `{name}` are not understood, so neither is what it runs")
    inner = [Inner(len(words) - 1, [], text=text, bash=False) for text in parsed.values("c", "command")]
    return inner or _from_stdin(name, len(words), stdin, script), False


def _eval(name: str, words: list[str], _stdin: str | None, script: Script) -> Opened:
    script.opaque.append(f"`{name}` runs text that is put together at run time")
    return [Inner(len(words), [], text=" ".join(words[1 + (words[1:2] == ["--"]) :]))], False


def _trap(_name: str, words: list[str], _stdin: str | None, _script: Script) -> Opened:
    at = 1 + (words[1:2] == ["--"])
    if at >= len(words) or words[at] in ("-", "-l", "-p"):
        return [], False
    return [Inner(at, [], text=words[at])], False


def _find(_name: str, words: list[str], _stdin: str | None, script: Script) -> Opened:
    inner, passive, at = [], True, 1
    while at < len(words):
        word = words[at]
        at += 1
        if word in FIND_RUNS:
            start = at
            while at < len(words) and words[at] != ";" and words[at - 1 : at + 1] != ["{}", "+"]:
                at += 1
            if start < at:
                script.step(len(words) // 64)
                inner.append(_found_command(words, start, at))
                # One that turned out to be `;` would hand the words after it back to find.
                early = next((n for n in range(start, at) if could_be(words[n], ";")), at)
                if any(_could_act(later, FIND_RUNS + _FIND_WRITES) for later in words[early + 1 : at]) or any(
                    isinstance(each, Split) for each in words[start:at]
                ):
                    script.doubts.append("a word that is only known at run time can end `find -exec` early")
        elif word in _FIND_VALUED and at < len(words) and not isinstance(words[at], Several):
            at += 1
        elif word in _FIND_WRITES:
            passive = False
        elif GAP in word:
            script.step(len(words) // 16)
            passive &= not _could_act(word, FIND_RUNS + _FIND_WRITES)
            ended = isinstance(word, Several) or any(could_be(each, ";") or each == "+" for each in words[at:])
            if ended and _could_act(word, FIND_RUNS):
                script.doubts.append("a word of `find` that is only known at run time can be `-exec`")
    return inner, passive


def _could_act(word: str, actions: tuple[str, ...]) -> bool:
    return any(could_be(word, action) for action in actions)


def _found_command(words: list[str], start: int, end: int) -> Inner:
    """Each name that find passes begins with its starting point, so it is not an option."""
    moves = words[start - 1].endswith("dir")
    single = words[2].startswith("-") and not words[1].startswith(("-", "(", "!")) and "-files0-from" not in words
    name = ("./" if moves else words[1][:100].partition(GAP)[0].rstrip("/") if single else "") + GAP
    command = [_filled(word, "{}", name) for word in words[start:end]]
    if words[end : end + 1] == ["+"]:
        command[-1] = Several(name)
    inner = Inner(start, command)
    inner.moves = moves
    return inner


OPENERS: dict[str, Opener] = {
    **dict.fromkeys(WRAPPERS, _plain),
    **dict.fromkeys(SHELLS, _shell),
    **dict.fromkeys(("source", "."), _source),
    **dict.fromkeys(("su", "runuser"), _su),
    **dict.fromkeys(("eval", "parallel"), _eval),
    "trap": _trap,
    "find": _find,
}
