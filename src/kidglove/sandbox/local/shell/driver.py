"""The bash program that a persistent shell runs, and the messages that it takes. Pure.

The shell is interactive, because only then does SIGINT abandon a command wherever it has got to (in a builtin
loop, a function, half-way through `rm -r "$(slow)/x"`) and leave the shell alive. It has no terminal and never
shows a prompt: the driver is its PROMPT_COMMAND, which bash enters afresh after each interruption.

Messages end in NUL. A command is data for `eval`, so no text in it can unbalance the driver. After it comes a
request for a report, with a random tag that the shell reads only once the command is over. The tag and status
then go to standard output, behind the command's last byte. The folder and exports go to standard error.
"""

import os
import re
import shlex

from kidglove.core.protocol import FIRST_CALL_MARK
from kidglove.record import Record

ARGV = ("bash", "--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i")
# For a command that traps SIGINT. Its own trap removes that one, and interrupts again.
INSIST = 63
EXIT_TAG = b"kidglove-exit"
STATUS_DIGITS = 3
# After an interruption. Otherwise bash would announce the jobs that it killed in the next call's output.
SETTLE_MESSAGE = b"\0\0kidglove-settle\0"

# Nobody is there to page, edit or type a password.
UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",  # which accepts the message that a merge or rebase proposes
    "GIT_TERMINAL_PROMPT": "0",
    "VIMINIT": "autocmd VimEnter * cquit",  # Vim waits for keys even at the end of its input.
}

# Descriptor 40 brings messages, 41 takes output and 42 takes reports. A command finds /dev/null there, and bash puts
# them back afterwards. The driver's own 1 and 2 lead nowhere, so neither `set -x` nor a DEBUG trap shows it.
_REPORT = r"""
builtin printf '\0%s\0' "$__kidglove_tag" >&42;
builtin pwd -P >&42 || builtin :;
builtin printf '\0' >&42;
builtin export -p >&42;
builtin printf '\0%s\0' "$__kidglove_tag" >&42;
"""
_ON_INSIST = '[[ ! ${__kidglove_running-} ]] || { builtin trap - INT; builtin kill -INT "$$"; }'
_ON_EXIT = f"{{ __kidglove_tag={EXIT_TAG.decode()}{_REPORT}}} >/dev/null 2>&1"
_READ = "IFS= TMOUT= builtin read -r -d '' -u 40"
# `builtin eval ... && :` lets `set -e` act within the command, but not on the status that it ends with.
# The function sets `$?` without a fork, which a sandbox full of processes would refuse.
# The `for` catches a stray `break` or `continue`. All is on one line, from which bash numbers the command's.
_LOOP = rf"""
__kidglove_running=;
while {_READ} __kidglove_tag || builtin exit; do
  case $__kidglove_tag in
  kidglove-run:*)
    {_READ} __kidglove_command || builtin exit;
    PROMPT_COMMAND=$__kidglove_entry;
    builtin export -n PROMPT_COMMAND __kidglove_command __kidglove_tag;
    builtin ulimit -S -m "${{__kidglove_tag#*:}}" || builtin :;
    builtin trap {shlex.quote(_ON_INSIST)} {INSIST};
    for __kidglove_running in 1; do
      __kidglove_recall() {{ builtin unset -f __kidglove_recall; builtin return "${{__kidglove_status-0}}"; }};
      __kidglove_recall && builtin :;
      builtin eval -- "$__kidglove_command" <&43 >&41 2>&41 40<&43 41<&43 42<&43 && builtin :;
    done 43</dev/null;
    __kidglove_status=$? __kidglove_running= ;;
  kidglove-settle) builtin jobs; __kidglove_status=130 ;;
  kidglove-report:*)
    builtin export -n __kidglove_tag __kidglove_status __kidglove_running;
    {_REPORT}
    builtin printf '\0%s%0{STATUS_DIGITS}d' "$__kidglove_tag" "$__kidglove_status" >&41 ;;
  esac;
done
""".replace("\n", " ")
# Outside a sourced file, bash would keep every finished program in its table of jobs until the next prompt.
_ENTRY = """
while __kidglove_status=$?; do builtin source /dev/fd/44 44<<<"$__kidglove_loop" && builtin :; done
builtin kill -INT "$$"
"""
# With `set -m` each job is a process group, so that `kill %1` ends all of it.
_SETUP = f"""
source /dev/fd/44 44<<<: || exit
exec 40<&0 41>&1 42>&2 </dev/null >/dev/null 2>&1
export -n PROMPT_COMMAND __kidglove_entry __kidglove_loop
readonly __kidglove_entry __kidglove_loop
PROMPT_COMMAND=$__kidglove_entry
unset HISTFILE MAILCHECK
set -m
shopt -s execfail
trap {shlex.quote(_ON_EXIT)} EXIT
{_ENTRY}"""
VARIABLES = {"PROMPT_COMMAND": _SETUP, "__kidglove_entry": _ENTRY, "__kidglove_loop": _LOOP, "HISTFILE": os.devnull}

# Prints a script that rebuilds this shell's state in another. Options come before functions, which may need
# `extglob` to be parsed, and those of `set` come last, so that `set -e` cannot cut the script short.
DESCRIBE_STATE = rb"""{ (
builtin trap - DEBUG ERR RETURN
__kidglove_options=$(builtin set +o) __kidglove_flags=$-
builtin set +eux
builtin printf '\0state\0'
IFS=$'\n' builtin read -r -d '' -a __kidglove_names < <(builtin compgen -v)
for __kidglove_name in "${__kidglove_names[@]}"; do
  case $__kidglove_name in
  __kidglove_* | BASH | BASHOPTS | BASHPID | BASH_[ACELSV]* | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME) ;;
  GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID | PROMPT_COMMAND | PWD | RANDOM | SECONDS | SHELLOPTS) ;;
  SRANDOM | UID | _) ;;
  *) builtin declare -p "$__kidglove_name" ;;
  esac
done
builtin shopt -p; builtin declare -f; builtin alias -p; builtin umask -p
builtin printf '%s\n' "$__kidglove_options"
[[ $__kidglove_flags != *e* ]] || builtin echo set -e
builtin printf '\0end\0'
) >&3; } 3>&1 >/dev/null 2>&1"""


# Prints the exported variables between the same marks, each as NAME=VALUE and a NUL.
DESCRIBE_EXPORTS = rb"""{ (
builtin trap - DEBUG ERR RETURN
builtin set +eux
builtin printf '\0state\0'
IFS=$'\n' builtin read -r -d '' -a __kidglove_names < <(builtin compgen -e)
for __kidglove_name in "${__kidglove_names[@]}"; do
  builtin printf '%s=%s\0' "$__kidglove_name" "${!__kidglove_name}"
done
builtin printf '\0end\0'
) >&3; } 3>&1 >/dev/null 2>&1"""

_JOB_NOTICE = re.compile(rb"(?:\n\[\d+\][+-]? +Stopped  .*|Killed\n)\Z", re.DOTALL)
_LONGEST_NOTICE = 2048


class State(Record):
    """What a new shell can take over. It came from a sandbox, so only a shell in that sandbox may run `script`."""

    folder: str
    script: bytes = b""


def run_message(call: int, command: bytes) -> bytes:
    # An interruption can swallow the start of a message, so each begins with an empty one.
    return b"\0\0kidglove-run:%d\0%s\0" % (FIRST_CALL_MARK + call, command)


def new_tag() -> bytes:
    return b"kidglove-report:" + os.urandom(16).hex().encode()


def report_message(tag: bytes) -> bytes:
    return b"\0\0" + tag + b"\0"


def parse_report(reports: bytes, tag: bytes) -> State | None:
    """The last whole report with this tag."""
    parts = reports.split(b"\0" + tag + b"\0")
    for part in reversed(parts[1:-1]):
        folder, separator, exports = part.partition(b"\0")
        if separator and b"\0" not in exports:
            return State(os.fsdecode(folder.removesuffix(b"\n")), exports)
    return None


def without_job_notice(output: bytes) -> bytes:
    """Bash announces how an interrupted program was stopped or killed, which would only mislead."""
    notice = _JOB_NOTICE.search(output, max(0, len(output) - _LONGEST_NOTICE))
    return output[: notice.start()] if notice else output


def as_a_script_says_it(output: bytes) -> bytes:
    """A refused redirection is known by its line number, which an interactive bash leaves out."""
    return output.replace(b"bash: ", b"bash: line 1: ")


def restoring(state: State, first_names: list[str]) -> bytes:
    """A command that takes over `state`, silently. Of the variables that it began with, some may have been unset."""
    forget = f"builtin unset {shlex.join(first_names)}\n" if state.script else ""
    script = shlex.quote(forget + os.fsdecode(state.script))
    steps = f"builtin cd -- {shlex.quote(state.folder)}; builtin eval {script}; [[ $PWD -ef . ]] || builtin cd -P ."
    return os.fsencode(f"{{ {steps}; }} >/dev/null 2>&1 || builtin :")


def parse_exports(output: bytes) -> dict[str, str]:
    """What `DESCRIBE_EXPORTS` printed."""
    pairs = os.fsdecode(output.partition(b"\0state\0")[2].partition(b"\0end\0")[0]).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in pairs) if name.isidentifier()}


def parse_description(output: bytes) -> bytes | None:
    """The script that `DESCRIBE_STATE` printed, if it is whole and no background job wrote into it."""
    script = output.partition(b"\0state\0")[2].partition(b"\0end\0")
    return script[0] if script[1] and b"\0" not in script[0] else None
