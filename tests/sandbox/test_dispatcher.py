"""What a client that is not trusted can make the far end hold."""

import asyncio
import gc
import threading

import pytest
from support import eventually, require

from kidglove import BashTool, Sandbox
from kidglove.sandbox.local.shell.bash import Bash
from kidglove.sandbox.rpc import dispatcher
from kidglove.sandbox.rpc.messages import PIECE
from kidglove.sandbox.rpc.opened import TooMuchOpen
from kidglove.sandbox.sandbox import local_handle_of


@pytest.fixture
def box(home):
    require("native")
    with Sandbox() as box:
        yield box


@pytest.fixture
def perform(box):
    return dispatcher.Dispatcher(local_handle_of(box), is_trusted=False).perform


def threads(name):
    return sum(each.name == name for each in threading.enumerate())


@pytest.mark.parametrize(("limit", "value"), [("MOST_CALLS", 3), ("MOST_HELD", 4 * PIECE)])
def test_calls_that_wait_are_bounded_and_can_still_be_ended(perform, monkeypatch, limit, value):
    monkeypatch.setattr(dispatcher, limit, value)

    async def main():
        command = {"ref": 1, "script": "kill -STOP $$", "has_input": True}
        await perform("start", command)
        waiting = []
        while len(waiting) < 3:  # The first few fit in the buffers.
            write = asyncio.create_task(perform("write", command, bytes(PIECE)))
            waiting += (await asyncio.wait([write], timeout=0.3))[1]
        with pytest.raises(TooMuchOpen, match="too many calls"):
            await perform("write", command, bytes(PIECE))
        await perform("release", command)
        await asyncio.gather(*waiting, return_exceptions=True)
        assert (await perform("describe", {}))[0]["workspace"]

    asyncio.run(main())


def test_a_command_starts_with_one_piece_of_input_at_most(perform):
    with pytest.raises(ValueError, match="at most 1 MiB"):
        asyncio.run(perform("start", {"script": "true", "has_data": True}, bytes(PIECE + 1)))


def test_calls_behind_a_snapshot_take_few_threads(box, perform):
    async def main():
        with local_handle_of(box).runtime.changing:
            before = threads("kidglove-async")
            calls = [asyncio.create_task(perform("lock", {"reason": "taken"})) for _ in range(100)]
            await asyncio.sleep(0.1)
            taken = threads("kidglove-async") - before
        await asyncio.gather(*calls)
        return taken

    assert 0 < asyncio.run(main()) <= 16


def test_a_command_that_is_released_while_its_output_is_fetched_leaves_no_thread(perform):
    async def main():
        for ref in range(1, 11):
            await perform("start", {"ref": ref, "script": "read; yes", "has_input": True})
            fetches = [asyncio.create_task(perform("output", {"ref": ref})) for _ in range(2)]
            await asyncio.sleep(0.01)
            with pytest.MonkeyPatch.context() as patch:  # The kill comes late, as on a busy machine.
                patch.setattr(
                    "kidglove.sandbox.rpc.opened.start_thread", lambda kill: threading.Timer(0.1, kill).start()
                )
                writing = asyncio.create_task(perform("write", {"ref": ref}, b"\n"))
                await asyncio.sleep(0)
                await perform("release", {"ref": ref})
            await asyncio.gather(writing, *fetches, return_exceptions=True)

    before = threads("kidglove-process")
    asyncio.run(main())
    eventually(lambda: threads("kidglove-process") <= before)


def test_shells_that_have_ended_are_not_kept_and_their_jobs_still_end_with_the_tool(box):
    def shells():
        gc.collect()
        return sum(type(each) is Bash for each in gc.get_objects())

    before = shells()
    with BashTool(box) as tool:
        job = tool.run("sleep 600 >/dev/null 2>&1 & echo $!; exit").stdout.split()[0]
        for _ in range(10):
            tool.run("exit")
        assert shells() - before <= 2
        assert box.run(f"grep -q . /proc/{job}/cmdline").exit_code == 0
    assert box.run(f"grep -q . /proc/{job}/cmdline").exit_code != 0
