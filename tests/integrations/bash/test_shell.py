"""The shell keeps its state, and nothing that a command does hangs or confuses it."""

import os
import shutil
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, missing, processes_with

from kidglove import BashTool, SandboxError

SHORT = 0.15
each_backend = pytest.mark.parametrize("backend", ["native", "landlock"])


def nap():
    """A `sleep` that can be told from any other on the host."""
    return f"900.{int.from_bytes(os.urandom(4))}"


def said(bash, command, **options):
    result = bash.run(command, **options)
    return result.exit_code, result.stdout


@each_backend
def test_state_carries_over(bash, project):
    bash.run("mkdir sub; cd sub; x=1; declare -A m=([k]=v); f() { echo f$1; }; alias a='echo al'; set -o pipefail")
    assert said(bash, "pwd; echo $x ${m[k]}; f 2; a; false | true") == (1, f"{project}/sub\n1 v\nf2\nal\n")
    assert said(bash, "echo $?") == (0, "1\n")


def test_jobs_carry_over(bash):
    time = nap()
    pid = bash.run(f"ls >/dev/null; (sleep {time}; :) & echo $!").stdout
    assert said(bash, "echo $!; jobs -p") == (0, pid * 2)
    eventually(lambda: processes_with(time))
    assert bash.run("kill %1; wait $!").exit_code == 143
    eventually(lambda: not processes_with(time))
    bash.run("(exit 7) &")
    assert bash.run("wait $!").exit_code == 7


def test_both_streams_come_in_order(bash):
    assert said(bash, "echo 1; echo 2 >&2; printf 3") == (0, "1\n2\n3")


ENDLESS = [
    "sleep NAP",
    "sleep NAP | cat",
    "while :; do :; done",
    "while :; do sleep NAP; done",
    "f() { while :; do g; done; }; g() { :; }; f",
    "(while :; do :; done)",
    'touch "$(sleep NAP)after"',
    "wait",
    "mkfifo p; read < p",
    "setsid -f sleep NAP; (sleep NAP &); sleep NAP",
    "set -e; sleep NAP",
    "trap '' INT TERM; sleep NAP",
    "trap : INT; while :; do :; done",
    "kill -STOP $$; sleep NAP",
    "ulimit -m unlimited; sleep NAP",
    "yes",
]


@pytest.mark.parametrize("command", ENDLESS)
def test_a_timeout_ends_the_command_and_keeps_the_shell_and_its_jobs(bash, project, command):
    earlier, own = nap(), nap()
    identity = bash.run(f"x=kept; sleep {earlier} & echo $$ $x $!").stdout
    result = bash.run(command.replace("NAP", own) + "; touch after", timeout=SHORT)
    assert (result.exit_code, result.limit) == (124, "timeout")
    assert not processes_with(own)
    assert said(bash, "/bin/echo $$ $x $(jobs -p)") == (0, identity)
    assert processes_with(earlier) and not (project / "after").exists()


@each_backend
def test_a_timeout_keeps_the_output_so_far(bash):
    assert said(bash, "echo so far; sleep 900", timeout=0.5) == (124, "so far\n")


def test_a_timeout_that_races_with_the_commands_end_leaves_no_trace(bash):
    bash.run("x=kept")
    for step in range(1, 40):
        assert bash.run("/bin/true", timeout=step / 20_000).exit_code in (0, 124)
        assert said(bash, "echo $x") == (0, "kept\n")


def test_a_shell_that_cannot_be_interrupted_is_replaced_and_its_jobs_live_on(bash, monkeypatch):
    monkeypatch.setattr("kidglove.sandbox.local.shell.bash._ATTEMPTS", (0.05, 0.05))
    time = nap()
    bash.run(f"export A=1; sleep {time} &")
    result = bash.run("trap '' {1..64}; while :; do :; done", timeout=SHORT)
    assert result.exit_code == 124 and "shell ended" in result.stderr
    assert said(bash, "echo $A") == (0, "1\n") and processes_with(time)


def test_the_policys_timeout_is_a_ceiling_for_each_command(tool):
    bash = tool(limits={"timeout": 0.3})
    bash.run("x=kept")
    result = bash.run("sleep 900", timeout="1h")
    assert result.limit == "timeout" and "most that the policy allows" in bash.describe(result)
    assert said(bash, "echo $x") == (0, "kept\n")


def test_the_memory_limit_is_named_only_for_the_command_that_hit_it(tool):
    bash = tool(limits={"memory": "64M"})
    result = bash.run("python3 -c \"import time; x = b'x' * (300 << 20); time.sleep(20)\"")
    assert (result.exit_code, result.limit) == (137, "memory")
    result = bash.run("sh -c 'kill -9 $$'")
    assert (result.exit_code, result.limit) == (137, None)


AWKWARD = {
    "cat <<E\n$x\nE": (0, "kept\n"),
    "cat <<E\nnever closed": (0, "never closed\n"),
    "echo 'open": (2, "unexpected EOF"),
    "echo $(": (2, "unexpected EOF"),
    "if true; then": (2, "syntax error"),
    "}; done; esac": (2, "syntax error"),
    "echo a\\": (0, "a"),
    "": (0, ""),
    "# only a comment": (0, ""),
    "-x": (127, "not found"),
    "echo 'hi!there' \"a!b\"": (0, "hi!there a!b\n"),
    "cat; read line": (1, ""),
    "read line </dev/tty": (1, "/dev/tty"),
    "git log --format=%s; git commit --allow-empty": (128, "first\n"),
    "exec >&- 2>&- <&-": (0, ""),
    "exec >log 2>&1": (0, ""),
    "exec 9>f 10>f 40<&- 41>f 42>f 43>&-": (0, ""),
    "exec no-such-program": (127, "not found"),
    "set -u; echo $missing": (1, "unbound"),
    "set -e; false && true": (1, ""),
    "set -a; set -f; set -C; set -o posix": (0, ""),
    "set -n": (0, ""),
    "break; echo a": (0, ""),
    "continue 9": (0, ""),
    "return 4": (4, ""),
    "IFS=k PATH= TMOUT=0.001 PS1='$(exit)' PROMPT_COMMAND=exit": (0, ""),
    "read() { :; }; printf() { :; }; eval() { :; }; alias builtin=:": (0, ""),
    "trap 'echo bye' EXIT; trap : ERR DEBUG RETURN": (0, ""),
    "printf '\\0kidglove-report:%032d000' 0; echo end": (0, "end\n"),
    "printf '\\0%s000' $__kidglove_tag; printf '\\0kidglove-exit\\0/\\0\\0' >&42; echo end": (0, "end\n"),
}


def test_awkward_commands_neither_hang_nor_confuse_it(bash):
    for command, (status, text) in AWKWARD.items():
        bash.restart()
        bash.run("x=kept")
        result = bash.run(command)
        assert result.exit_code == status and text in result.stdout, (command, result)
        assert said(bash, 'echo "$x"; (exit 3) && :') == (3, "kept\n"), command


def test_an_editor_gives_up_by_itself(bash):
    if not shutil.which("vim"):
        missing("vim is not installed")
    result = bash.run("vim --not-a-term a.txt", timeout=20)
    assert (result.exit_code, result.limit) == (1, None)


def test_tracing_shows_only_the_command(bash):
    bash.run("set -x")
    assert bash.run("echo a").stdout.lstrip("+") == " echo a\na\n"


def test_a_descriptor_that_a_command_opens_stays_open(bash):
    bash.run("exec 3>three 10>ten")
    assert said(bash, "echo a >&3; echo b >&10; cat three ten") == (0, "a\nb\n")


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 3", 3), ("set -e; false; echo no", 1), ("exec true", 0), ("kill -9 $$", 137)]
)
def test_a_shell_that_dies_is_replaced_with_its_folder_and_exports(bash, project, ending, status):
    time = nap()
    bash.run(f"mkdir $'a\\n b'; cd a*b; export A=$'\\xff\\n\"x'; b=1; unset TERM; sleep {time} &")
    result = bash.run(ending)
    assert (result.exit_code, result.stdout) == (status, "") and "shell ended" in bash.describe(result)
    result = bash.run('pwd; echo "$A" ${b-gone} $(printenv TERM)')
    assert result.stdout_bytes == f"{project}/a\n b\n".encode() + b'\xff\n"x gone\n'
    assert "new shell" in bash.describe(result) and processes_with(time)


def test_what_changed_just_before_exit_is_kept_too(bash, project):
    bash.run("mkdir sub; cd sub; export A=1; exit")
    assert said(bash, "echo $PWD $A") == (0, f"{project}/sub 1\n")


def test_a_command_is_not_run_in_another_folder_than_it_was_meant_for(bash, project):
    bash.run("mkdir sub; cd sub")
    bash.run("rmdir ../sub; exit")
    result = bash.run("rm a.txt")
    assert result.exit_code == 1 and "was not run" in result.stderr and (project / "a.txt").exists()
    assert said(bash, "pwd") == (0, f"{project}\n")


def test_a_job_that_holds_the_output_is_heard_in_a_later_call(bash, project):
    assert said(bash, "mkfifo go; { read < go; echo late; touch done; sleep 900; } &") == (0, "")
    (project / "go").write_text("\n")
    eventually((project / "done").exists)
    assert said(bash, "echo now") == (0, "late\nnow\n")


def test_a_job_that_floods_the_output_does_not_stop_later_calls(bash):
    bash.run("yes &")
    assert [bash.run(f"(exit {status})").exit_code for status in range(5)] == list(range(5))
    bash.run("kill %1; wait")
    assert said(bash, "echo quiet") == (0, "quiet\n")


def test_binary_output_arrives_whole_and_is_described_as_text(bash, project):
    (project / "bytes").write_bytes(data := bytes(range(256)) * 4)
    result = bash.run("cat bytes")
    assert result.stdout_bytes == data
    assert not {"\0", "\x1b", "\r"} & set(bash.describe(result))


def test_a_gigabyte_is_cut_in_the_middle_in_constant_memory(tool):
    bash = tool(max_output=1000)
    tracemalloc.start()
    try:
        result = bash.run("echo first; head -c 1G /dev/zero; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.exit_code, result.limit) == (0, None) and len(result.stdout) <= 1000 and peak < 16 << 20
    assert result.stdout.startswith("first\n") and result.stdout.endswith("last\n") and "bytes cut" in result.stdout


def test_a_command_can_hold_a_large_file(bash):
    assert said(bash, f"wc -c <<'E'\n{'é' * 200_000}\nE") == (0, "400001\n")


def test_threads_take_turns(bash):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: bash.run(f"count=$((count + 1)); echo {n}").stdout, range(80)))
    assert outputs == [f"{n}\n" for n in range(80)] and said(bash, "echo $count") == (0, "80\n")


def test_ctrl_c_in_the_caller_ends_the_command_and_keeps_the_shell(bash, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    time = nap()
    bash.run("x=kept")
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        main = threading.get_ident()
        pool.submit(lambda: eventually(lambda: processes_with(time)) and signal.pthread_kill(main, signal.SIGINT))
        bash.run(f"sleep {time}")
    assert not processes_with(time) and said(bash, "echo $x") == (0, "kept\n")


def test_restart_ends_the_jobs_and_forgets_everything(bash, project):
    time = nap()
    bash.run(f"cd /; export A=1; setsid -f sleep {time}")
    eventually(lambda: processes_with(time))
    bash.restart()
    assert not processes_with(time) and said(bash, "echo $PWD$A") == (0, f"{project}\n")


@pytest.mark.parametrize(("method", "status"), [("interrupt", 130), ("close", 137)])
def test_another_thread_can_end_a_command(bash, method, status):
    time = nap()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bash.run, f"sleep {time}")
        eventually(lambda: processes_with(time))
        getattr(bash, method)()
        assert running.result().exit_code == status and not processes_with(time)


def test_closing_either_the_tool_or_the_sandbox_is_final(sandbox):
    box = sandbox()
    with BashTool(box) as first:
        first.run("true")
    with pytest.raises(SandboxError, match="tool is closed"):
        first.run("true")
    with BashTool(box) as second:
        second.run("true")
        box.close()
        with pytest.raises(SandboxError, match="closed"):
            second.run("true")


def test_bad_arguments_name_their_cause(bash):
    for command, options, message in [
        ("a\0b", {}, "NUL"),
        ("x" * (5 << 20), {}, "4 MiB"),
        ("true", {"timeout": 0}, "more than zero"),
        ("true", {"timeout": "soon"}, "duration"),
    ]:
        with pytest.raises(ValueError, match=message):
            bash.run(command, **options)
    with pytest.raises(TypeError, match="must be a string"):
        bash.run(["ls"])
