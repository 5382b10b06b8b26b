"""`run_code`, with the real kernel."""

import asyncio
import sys
import threading

import pytest
from support import require

from kidglove import Answer, AsyncSandbox, Policy, Sandbox, SandboxError
from kidglove.sandbox.interpreter import installation
from kidglove.sandbox.interpreter.execution import output_of, parsed

pytestmark = pytest.mark.slow

VISIBLE = {"read": [sys.prefix, sys.base_prefix]}  # Nothing need then be copied.
WRITE_TO_CHANNEL = (
    "import gc; c = next(o for o in gc.get_objects() if type(o).__name__ == 'Channel'); w = c._replies\n"
    "w.write({}); w.flush()"
)


@pytest.fixture(scope="module")
def box():
    """Bare, and with this Python on no PATH."""
    require("native")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "/usr/bin:/bin")
        made = Sandbox(policy=Policy(limits={"output": "1M"}))
    with made:
        yield made


def test_variables_last_and_each_kind_of_output_is_apart(box):
    first = box.run_code("import os, sys\nx = 41\nprint('é'); print('err', file=sys.stderr); os.system('echo child');")
    assert (first.stdout, first.stderr, first.results, first.error) == ("é\nchild\n", "err\n", [], None)
    assert box.run_code("x + 1").text == "42"
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, x)").text == "41"
    assert box.run_code(f"len('{'a' * 300_000}')").text == "300000"


def test_only_the_extras_packages_are_copied(box):
    assert box.run_code("import pytest").error.name == "ModuleNotFoundError"
    assert box.run(["test", "-e", pytest.__file__]).exit_code == 1 or pytest.__file__.startswith(("/usr/", "/opt/"))


def test_an_error_has_a_plain_traceback(box):
    error = box.run_code("def f():\n    return 1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback and "\x1b" not in error.traceback
    assert box.run_code("1 +").error.name == "SyntaxError"
    assert box.run_code("input()").error.name == "StdinNotImplementedError"


def test_plots_and_data_frames(box):
    code = "import matplotlib.pyplot as plt, pandas\nplt.plot([1, 2]); plt.show()\npandas.DataFrame({'a': [1, None]})"
    plot, frame = box.run_code(code).results
    assert plot.png.startswith(b"\x89PNG") and not plot.is_main
    assert plot.chart["elements"][0]["points"] == [[0, 1], [1, 2]]
    assert frame.is_main and frame.data == {"a": [1, None]} and "<table" in frame.html


@pytest.mark.parametrize("wait", ["while True: pass", "import asyncio; await asyncio.sleep(99)", "!sleep 99"])
def test_output_streams_and_another_thread_interrupts(box, wait):
    def on_output(output):
        if output.kind == "stdout":
            threading.Timer(0.1, box.interrupt_code).start()

    execution = box.run_code(f"kept = 1; print('waiting')\n{wait}", on_output=on_output, timeout=30)
    assert execution.limit is None and (
        wait[0] == "!" or execution.error.name in ("KeyboardInterrupt", "CancelledError")
    )
    assert box.run_code("kept").text == "1"


def test_variables_survive_a_timeout_and_a_failing_callback(box):
    execution = box.run_code("y = 2\nwhile True: pass", timeout=0.3)
    assert (execution.error.name, execution.limit) == ("Timeout", "timeout")
    with pytest.raises(ZeroDivisionError):
        box.run_code("print(1)\nwhile True: pass", on_output=lambda _: 1 / 0)
    assert box.run_code("y").text == "2"


def test_output_is_bounded(box):
    execution = box.run_code("print('a' * 5_000_000)")
    assert execution.limit == "output" and 900_000 < len(execution.stdout) <= 1 << 20
    assert box.run_code("1").limit is None


@pytest.mark.parametrize(
    ("code", "name", "said"),
    [
        ("import os; os._exit(3)", "KernelDied", "exit code was 3"),
        (WRITE_TO_CHANNEL.format(r"b'[1]\n'"), "KernelDied", "no message"),
        (WRITE_TO_CHANNEL.format("b'a' * (40 << 20)"), "KernelDied", "over 32 MiB"),
        ("import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass", "Timeout", "had to be killed"),
    ],
    ids=["exit", "nonsense", "flood", "deaf"],
)
def test_a_death_is_told_and_the_next_cell_gets_a_new_kernel(box, code, name, said):
    error = box.run_code(f"z = 1\n{code}", timeout=0.5 if name == "Timeout" else 60).error
    assert error.name == name and said in error.value and "variables are lost" in error.value
    assert box.run_code("z").error.name == "NameError"


def test_bad_arguments(box):
    with pytest.raises(TypeError, match="code must be a string"):
        box.run_code(b"1")
    with pytest.raises(ValueError, match="timeout"):
        box.run_code("1", timeout="soon")
    with pytest.raises(SandboxError, match="on_output cannot run code"):
        box.run_code("1", on_output=lambda _: box.run_code("2"))


def test_messages_of_the_wrong_shape_are_harmless():
    result = output_of(
        parsed(b'{"type": "result", "formats": {"image/png": "a", "text/plain": 1, "kidglove/data": 2}}')
    )
    assert (result.result.png, result.result.text, result.result.data) == (None, None, None)
    assert output_of(parsed(rb'{"type": "stdout", "text": "\ud800"}')).text == "?"
    with pytest.raises(ValueError):
        parsed(b"[" * 100_000)


def test_a_reset_is_told_and_a_closed_sandbox_runs_nothing(sandbox):
    box = sandbox(filesystem=VISIBLE)
    box.run_code("x = 1")
    box.reset()
    execution = box.run_code("x")
    assert "variables are lost" in execution.stderr and execution.error.name == "NameError"
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.run_code("1")


def test_command_rules_judge_a_cell(sandbox):
    execution = sandbox(commands={"deny": ["python3 *"]}).run_code("print(1)")
    assert (execution.error.name, execution.stdout, execution.denials[0].kind) == ("Refused", "", "command")


def test_a_person_is_asked_about_each_cell(sandbox):
    asked = []

    def approver(question):
        asked.append(str(question))
        return Answer("no" if "second" in asked[-1] else "once")

    box = sandbox(approval="untrusted", approver=approver, filesystem=VISIBLE)
    assert box.run_code("first = 1").error is None
    assert box.run_code("second = 2").error.name == "Refused"
    assert len(asked) == 2 and "first = 1" in asked[0]


def test_python_itself_is_copied_where_the_sandbox_has_none_that_fits(sandbox, monkeypatch):
    monkeypatch.setattr(installation, "_PROBE", 'echo "$TMPDIR/copy"')
    execution = sandbox().run_code("import numpy, sys; print(sys.prefix, numpy.ones(2).sum())")
    assert execution.stdout == "/tmp/copy/python 2.0\n"


def test_without_the_extra_it_says_what_to_install(sandbox, monkeypatch):
    monkeypatch.setattr(installation, "_PROBE", "true")
    monkeypatch.setattr(installation, "is_installed", lambda: False)
    with pytest.raises(SandboxError, match=r"kidglove\[interpreter\]"):
        sandbox().run_code("1")


def test_async():
    async def main():
        async with AsyncSandbox(policy=Policy(filesystem=VISIBLE)) as box:
            await box.run_code("x = 1")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run_code("while True: pass"), 0.3)
            return await box.run_code("x")

    require("native")
    assert asyncio.run(main()).text == "1"
