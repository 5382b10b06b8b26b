import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

from kidglove import Access, AsyncBashTool, AsyncSandbox, BashTool


def said(tool, **arguments):
    return tool.call({"type": "tool_use", "id": "t", "name": "bash", "input": arguments})["content"]


def until(tool, text, first):
    """A busy machine can make a program fall silent for long enough to end a wait."""
    shown = [first]
    eventually(lambda: text in "".join(shown) or shown.append(said(tool, input="", timeout=0.5)))
    return "".join(shown)


def test_a_model_talks_to_a_repl_in_the_shells_folder_and_environment(bash):
    bash.run("mkdir sub; cd sub; export WORD='two words'")
    assert "still running" in until(bash, ">>>", said(bash, command="python3 -q", input=""))
    until(bash, "sub two words", said(bash, input="import os; print(os.getcwd()[-3:], os.environ['WORD'])\n"))
    assert bash.run("echo meanwhile").stdout == "meanwhile\n"
    until(bash, "KeyboardInterrupt", said(bash, input="\x03"))
    until(bash, "[exit code 7]", said(bash, input="exit(7)\n"))
    assert not bash.is_waiting and "no program is waiting" in said(bash, input="1\n")


def test_a_pager_is_turned_and_left(bash):
    first = until(bash, "More", said(bash, command="seq 500 >long; more long", input=""))
    assert "\n60\n" not in first and "\ufffd" not in first
    until(bash, "\n60\n", said(bash, input=" "))
    said(bash, input="q")
    eventually(lambda: not bash.is_waiting or bash.send("", 0.2) is None)


def test_a_question_is_answered_in_one_call(bash):
    result = bash.run("read -p 'Name? ' name </dev/tty; echo hello $name", 30, input="you\n")
    assert (result.stdout, result.exit_code, bash.is_waiting) == ("Name? you\nhello you\n", 0, False)


def test_a_program_on_the_terminal_is_judged_and_gets_no_more_access(tool):
    bash = tool(commands={"deny": ["shred *"]})
    refused = bash.run("shred x", input="")
    assert (refused.exit_code, refused.denials[0].kind, bash.is_waiting) == (126, "command", False)
    with pytest.raises(ValueError, match="cannot ask for access"):
        bash.run("true", access=Access(unsandboxed=True), input="")


def test_a_program_that_never_reads_or_never_stops_holds_nothing_up(tool):
    bash = tool(max_output=200)
    assert "bytes cut" in bash.run("stty raw; yes", 2, input="x" * (1 << 20)).stdout
    assert "has been ended" in bash.run("sleep 600", 0.1, input="").stderr
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(bash.send, "", 60)
        eventually(lambda: bash.interrupt() or waiting.done())
    assert waiting.result().exit_code == 137 and not bash.is_waiting


def test_the_timeout_may_be_given_without_its_name(bash):
    assert bash.run("echo hi", 5).stdout == "hi\n"


def test_an_async_sandbox_gets_an_async_tool_whose_calls_can_be_cancelled(sandbox):
    async def use():
        async with AsyncSandbox() as box, BashTool(box, timeout=60) as bash:
            assert isinstance(bash, AsyncBashTool)
            await bash.run("kept=yes")
            running = asyncio.create_task(bash.run("touch begun; sleep 600"))
            while not await box.list():
                await asyncio.sleep(0.01)
            running.cancel()
            call = {"type": "tool_use", "id": "t", "name": "bash", "input": {"command": "echo $kept"}}
            assert (await bash.call(call))["content"] == "yes" and running.cancelled()

    asyncio.run(use())
    with pytest.raises(TypeError, match="takes a Sandbox"):
        BashTool(".")
