"""Variables whose values matter.

Bash evaluates the value of a variable in arithmetic as more arithmetic, and runs substitutions in the subscripts
that it meets there: `x='a[$(cmd)]'; echo $((x))` runs `cmd`. So arithmetic is clear only on known numbers.
"""

from __future__ import annotations

from kidglove.approval.shell.script import Command, Script, is_numeric


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Bash runs the value, or lets it change what a later command name means.
_EXECUTED = names("BASH_ENV ENV PROMPT_COMMAND PS0 PS1 PS2 PS4 BASH_ALIASES BASH_CMDS SHELLOPTS BASHOPTS BASH_COMPAT")
_INTEGERS = names(
    "RANDOM SRANDOM SECONDS LINENO OPTIND HISTCMD BASHPID PPID UID EUID EPOCHSECONDS PIPESTATUS MAILCHECK"
)
_FILLED_BY_BASH = names("_ REPLY OPTARG MAPFILE PWD OLDPWD DIRSTACK FUNCNAME")
# These change how output looks or what is logged, and never which program runs.
_HARMLESS = names(
    """LANG LANGUAGE TZ TERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR CI DEBUG NODE_ENV RUST_LOG RUST_BACKTRACE
    PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONUTF8 CGO_ENABLED GOOS GOARCH IFS
    LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_NUMERIC LC_TIME"""
)
# Read by bash itself or commonly exported already, so that a bare assignment reaches later commands.
_STEERING = names(
    "HOME SHELL ENV TMPDIR EDITOR VISUAL EXECIGNORE GLOBIGNORE POSIXLY_CORRECT HISTFILE PWD OLDPWD CC CXX"
)
_STEERING_STARTS = ("LD_", "BASH", "GIT_", "XDG_", "PYTHON", "NODE_", "NPM_", "npm_", "PIP_", "PERL", "RUBY", "LESS")
_STEERING_ENDS = ("PATH", "PAGER", "_HOME", "_PROXY", "_proxy", "FLAGS", "_OPTIONS", "_OPTS", "_CONFIG")


def is_harmless(assignment: str) -> bool:
    """Whether a program is still the same program with this in its environment."""
    return assignment.partition("=")[0] in _HARMLESS or assignment in ("PAGER=cat", "GIT_PAGER=cat")


def steers(name: str) -> bool:
    return name not in _HARMLESS and (
        name in _STEERING or name.startswith(_STEERING_STARTS) or name.endswith(_STEERING_ENDS)
    )


def record(script: Script, name: str, value: str) -> None:
    numeric = is_numeric(value)
    (script.numbers if numeric else script.texts).add(name)
    if name in _EXECUTED or name.startswith("BASH_FUNC_") or (name in _INTEGERS and not numeric):
        script.opaque.append(f"bash evaluates what is put in {name}")


def assign(script: Script, name: str, value: str) -> None:
    """For an assignment that is not written NAME=VALUE. If it matters, it is listed as one that is."""
    record(script, name, value)
    if steers(name):
        command = Command()
        command.source = f"{name}=..."
        command.assignments = (f"{name}={value}",)
        command.fed = True
        script.commands.append(command)


def evaluate(script: Script, name: str) -> None:
    if name in _INTEGERS:
        return
    if name in _FILLED_BY_BASH or name.startswith("BASH") or not name.isidentifier():
        script.texts.add(name)
    elif name not in script.numbers:
        script.doubts.append(f"arithmetic on `{name}`, which is not set to a number here, can run commands")
    script.evaluated.add(name)


def settle(script: Script) -> None:
    """Called at the end, because in a loop an assignment reaches the arithmetic above it."""
    if suspects := script.evaluated & script.texts:
        script.opaque.append(f"arithmetic on `{min(suspects)}`, which may hold any text, can run commands")
    if unsure := script.tested - (script.numbers - script.texts):
        script.doubts.append(f"`${min(unsure)}` is unquoted in a test, where it can turn into `-v` and run commands")
    if script.reopens_output and script.swaps_output:
        script.doubts.append("/dev/stdout or /dev/stderr may stand for a file that was opened for reading")
    if shadowed := script.printers & script.functions:
        script.opaque.append(f"`{min(shadowed)}` is redefined, so its output may be any text")


def prints_number(command: Command) -> bool:
    words = command.words
    if not words or command.assignments:
        return False
    if words[0] == "wc":
        return all(word in ("-l", "-c", "-w", "-m") for word in words[1:])
    if words[0] == "seq":
        return len(words) > 1 and words[1].isdigit()  # no option can follow an operand
    return words in (["nproc"], ["date", "+%s"], ["date", "+%s%N"], ["id", "-u"], ["id", "-g"])
