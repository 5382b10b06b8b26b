"""The parser against real bash. `M` is a marker that only logs its arguments. All cases are model-written."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kidglove import approval
from kidglove.approval.matching import Matcher, joined
from kidglove.approval.programs import ParsedCommand

EXAMPLES = int(os.environ.get("KIDGLOVE_FUZZ", "300"))
TOOLS = ("bash", "sh", "cat", "env", "timeout", "nice", "xargs", "find")


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    """Runs a text where it can reach only harmless programs. Returns the arguments of each run of the marker."""
    root = tmp_path_factory.mktemp("bash")
    (root / "bin").mkdir()
    for tool in TOOLS:
        (root / "bin" / tool).symlink_to(shutil.which(tool))
    # `bash M` runs a script, which is an ordinary command and no run of the marker. It lacks the -u.
    log = f"IFS='\1'; printf '%s\\0' \"$#\1$*\" >> '{root}/log'"
    (root / "bin/M").write_text(f"#!/bin/sh -u\ncase $- in *u*) {log};; esac\n")
    (root / "bin/M").chmod(0o755)

    def run(text):
        (root / "log").write_text("")
        shutil.rmtree(root / "work", ignore_errors=True)
        (root / "work").mkdir()
        with subprocess.Popen(
            [root / "bin/bash", "-c", text],
            cwd=root / "work",
            env={"PATH": str(root / "bin"), "FUNCNEST": "4", "HOME": "~"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # which background jobs hold open too
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                process.communicate(timeout=2)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        runs = [run.split("\1") for run in (root / "log").read_text(errors="replace").split("\0")[:-1]]
        return [["M", *arguments[: int(count)]] for count, *arguments in runs]

    return run


def missed(reading, runs):
    return [run for run in runs if not any(Matcher([joined(run)]).could_match(c.words) for c in reading.calls)]


SEEN = [
    "cat <<E\n  $(M)\nE",
    "cat <<-E\n\t$(M)\n\tE",
    "cat <<E\n `M`\nE",
    "echo $'a\\\\'; M # '",
    "echo a\n\\\nM",
    "x=a; echo ${x#$(M)}",
    "echo ${x:-`M`}",
    "echo `echo \\`M\\``",
    "cat <<A <<B\na\nA\n$(M)\nB",
    "cat <<E; M\nE",
    "M <>f",
    "M >f push",
    "time M",
    "time -p ! M",
    "[[ -n $(M) && a =~ (a|$(M b)) ]]",
    "cat <(M)",
    "case a in (b|a) M;; esac",
    'echo "$(cat <<\'E\'\n)"\nE\nM)"',
    "cat <<E\na\\\nE\n'$(M)'\nE",
    "a=(1 $(M)) b=$(M b)",
    "f() { M; }; f",
    "for ((i=0; i<2; i++)); do M $((i+1)); done",
    "trap 'M' EXIT",
    "echo a | xargs -I{} M {} b",
    "find . -exec M {} +",
    "env -u x a=b timeout -s 9 5 nice -n 1 bash -ec 'command M a'",
    "echo ${x:-'}'}; M",
    "M >&-a",
    "$'\\x4d' $'a\\tb'",
]
OPAQUE = [
    "echo a\\\n#b; M",
    'echo "$\\\n(M)"',
    "coproc M; wait",
    "M <() push",
    'M "${x:-"{a,b}"}"',
    "x='a[$(M)]'; echo $((x))",
    "x='a[$(M)]'; echo $(($x))",
    "x='a[$(M)]'; [[ x -eq 1 ]]",
    "x='a[$(M)]'; y=ab; echo ${y:x}",
    "x='a[$(M)]'; y[x]=1",
    "x='a[$(M)]'; let x",
    "x='a[$(M)]'; echo ${!x}",
    "x='a[$(M)]'; echo $[x]",
    "x='a[$(M)]'; declare -i y; y=x",
    "x='a[$(M)]'; RANDOM=x",
    "x=0; for i in 1 2; do echo $((x)); read x <<<'a[$(M)]'; done",
    ": 'a[$(M)]'; echo $((_))",
    "wc() { echo 'a[$(M)]'; }; echo $(( $(wc -l) ))",
    "printf -v 'a[$(M)]' x",
    "read 'a[$(M)]' <<<x",
    "a=(1); unset 'a[$(M)]'",
    "[[ -v 'a[$(M)]' ]]",
    "test -v 'a[$(M)]'",
    "declare 'a[$(M)]=1'",
    "declare -a a='($(M))'",
    "declare -n r='a[$(M)]'; echo $r",
    "x='$(M)'; echo ${x@P}",
    "x='$(M)'; echo {$,}{x@P}",
    "PS4='$(M)'; set -x; :",
    "BASH_ENV='$(M)' bash -c :",
    "env 'BASH_FUNC_ls%%=() { M; }' bash -c ls",
    "shopt -s expand_aliases\nalias ls=M\nls",
    "mapfile -C M -c 1 <<<a",
    "compgen -W '$(M)'",
    "jobs -x M",
    "eval M",
    "x=M; $x",
    "{M,a}",
    "echo M | sh",
    "source <(echo M)",
    "echo M | bash /dev/stdin",
    "env -S 'M a'",
    "echo ${x:-<(M)}",
    "echo \"${x:-'$(M)'}\"",
    "echo >&'$(M)'",
    "time\\\n x=1 M",
    "sh -c 'echo &>f M; wait'",
    "echo 'a; M' | xargs -I{} sh -c 'echo {}'",
]
DOUBTFUL = [
    "x='a -o -v a[$(M)]'; [ -f $x ]",
    'x=-v y=\'a[$(M)]\'; [ "$x" "$y" ]',
    "x=-v; printf \"$x\" 'a[$(M)]' b",
    "x='-exec M ;'; find . $x",
    "bash <<'E'\nread -n 5\necho M\nE",
]


@pytest.mark.parametrize("text", SEEN)
def test_awkward_commands_are_seen(text, bash):
    reading, runs = ParsedCommand(text), bash(text)
    assert runs and not missed(reading, runs)
    assert reading.script.opaque + reading.script.doubts == []


@pytest.mark.parametrize("text", OPAQUE + DOUBTFUL)
def test_what_bash_evaluates_at_run_time_is_opaque(text, bash):
    if text.startswith("sh -c") and "bash" in os.path.realpath("/bin/sh"):
        pytest.skip("sh is bash here")
    script = ParsedCommand(text).script
    assert bash(text)
    assert script.opaque if text in OPAQUE else script.doubts


@pytest.mark.parametrize("text", ["echo hi; done", "if a; then b", "a &&", "a | | b", "(a", "a 'b", "{ a }", "a;; b"])
def test_syntax_errors_are_opaque(text):
    assert subprocess.run(["bash", "-nc", text], capture_output=True).returncode
    assert ParsedCommand(text).script.opaque


def test_a_continued_word_is_one_word():
    assert [call.words for call in ParsedCommand("ec\\\nho a").calls] == [["echo", "a"]]


# No piece has a slash, so that no generated redirect can leave the test's folder.
WORDS = [
    *("a", "''", '"a b"', "$x", '"$x"', "\\;", "'#'", "a#b", "$'\\''", "{a,b}", "*", "$((1+2))", "${#x}", '"$@"'),
    *("$(%)", '"$(%)"', "`M N`", '"`M N`"', "<(%)", "${x:-$(%)}", '"${x:-"$(%)"}"', "${x#$(%)}", "'$(M N)'"),
    *('"\\$(M N)"', "${x:-'$(M N)'}", "\"${x%%'a'}\"", "$(($(M N)+1))", "'a[$(M N)]'", "\\\n", '"a\\\nb"'),
]
FORMS = [
    *("%; %", "% && %", "% || %", "% | %", "%\n%", "% & %", "( % )", "{ %; }", "! %", "time %", "% # M N\n%"),
    *("if %; then %; else %; fi", "for x in @ @; do %; done", "until :; do %; done", "fN() { %; }; fN"),
    *("case @ in a) %;; *) %;& b) %;; esac", "[[ @ == @ || -n @ ]]", "[[ a =~ (a|@) ]]", "x=@; %", "y=(@ @)"),
    *("echo @ @", "M N @ @", "x=@ M N", "M N >f @", "2>&1 M N", "cat <<<@", "((x+1))", "export x=@", "[ @ = @ ]"),
    *("{ cat <<E\n@ @\nE\n}", "{ cat <<'E'\n@\nE\n}", "{ cat <<-E; M N\n\t@\n\tE\n}", "command M N @", "read x <<<@"),
    *("env a=@ M N", "timeout 5 M N @", "echo a | xargs M N", "find . -exec M N {} \\;", "bash -c &", "sh -c &"),
]
NOISE = [
    *"'\"`\\$(){}[]<>|&;#!=\n\t -",
    "\\\n",
    "$(",
    "${x",
    "$'",
    "<<E",
    "\nE\n",
    "E",
    " M N ",
    ";M N;",
    "((",
    "))",
    "]]",
]


@st.composite
def scripts(draw):
    random = draw(st.randoms(use_true_random=True))

    def fill(template, depth):
        def piece(slot):
            if slot[0] == "@":
                return fill(random.choice(WORDS), depth)
            inner = fill(random.choice(FORMS), depth - 1) if depth > 0 and random.random() < 0.7 else "M N"
            return inner if slot[0] == "%" else "'" + inner.replace("'", "'\\''") + "'"

        return re.sub(r"(?<![x%])%|(?<!\$)@|(?<=-c )&", piece, template)

    text = fill(random.choice(FORMS), 2)
    for _ in range(random.choice([0, 1, 1, 2, 3])):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice([*NOISE, "", "", ""]) + text[at + random.randrange(2) :]
    numbers = itertools.count()
    return re.sub("N", lambda _: f"n{next(numbers)}", text)


def test_bash_runs_no_command_that_the_parser_lacks(bash):
    compared = []

    @settings(max_examples=EXAMPLES)
    @given(scripts())
    def compare(text):
        reading = ParsedCommand(text)
        if not (reading.script.opaque or reading.script.doubts):
            runs = bash(text)
            assert not missed(reading, runs), text
            compared.extend(runs)

    compare()
    assert len(compared) > EXAMPLES // 4  # calling everything opaque would not pass


@given(st.lists(st.sampled_from([*NOISE, *WORDS, *FORMS, "\0", "\ud800", "é"])).map("".join) | st.text())
def test_any_text_is_read_without_an_exception(text):
    assert ParsedCommand(text).text == text


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5 matches those wrongly, which hid the substitutions in heredocs."""
    files = list(Path(approval.__file__).parent.rglob("*.py"))
    code = [line for file in files for line in file.read_text().splitlines() if not line.startswith("#")]
    assert code and [line for line in code if re.search(r"(?<!\\)\)[*+?]\+", line)] == []
