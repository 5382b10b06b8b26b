"""Each part of the API, sync and async, in calls that every supported version of the SDK has. A program too."""

import asyncio
import io
from importlib.metadata import version

import e2b


async def _result(value):
    return await value if asyncio.iscoroutine(value) else value


async def _raises(kind, call):
    try:
        await _result(call())
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


async def _until(condition):
    async with asyncio.timeout(30):
        while not await _result(condition()):
            await asyncio.sleep(0.01)


async def _commands(box):
    commands = box.commands
    assert (await _result(commands.run("printf $WORD"))).stdout == "hello"
    assert (await _result(commands.run("whoami", user="root"))).stdout == "root\n"
    assert (await _raises(e2b.CommandExitException, lambda: commands.run("exit 3"))).exit_code == 3
    await _raises(e2b.TimeoutException, lambda: commands.run("sleep 100", timeout=0.3))
    first = await _result(commands.run("cat", background=True, stdin=True))
    await _result(first.disconnect())
    assert first.pid in [each.pid for each in await _result(commands.list())]
    again = await _result(commands.connect(first.pid))
    await _result(commands.send_stdin(first.pid, "typed"))
    await _result(commands.close_stdin(first.pid))
    assert (await _result(again.wait())).stdout == "typed"
    sleeper = await _result(commands.run("sleep 100", background=True))
    assert [await _result(sleeper.kill()), await _result(sleeper.kill())] == [True, False]
    await _result(box.git.init("/home/user/repo", initial_branch="main"))
    assert (await _result(box.git.status("/home/user/repo"))).is_clean


async def _terminal(box, is_async):
    seen = bytearray()
    terminal = await _result(box.pty.create(e2b.PtySize(24, 80), **({"on_data": seen.extend} if is_async else {})))
    await _result(box.pty.send_stdin(terminal.pid, b"touch /tmp/busy; read; stty size; exit\n"))
    await _until(lambda: box.files.exists("/tmp/busy"))  # Readline can undo a resize while it prepares a prompt.
    await _result(box.pty.resize(terminal.pid, e2b.PtySize(30, 100)))
    await _result(box.pty.send_stdin(terminal.pid, b"\n"))
    await _result(terminal.wait(**({} if is_async else {"on_pty": seen.extend})))
    assert b"30 100" in seen


async def _files(box, is_async):
    files, events = box.files, []
    assert [await _result(files.make_dir("d")), await _result(files.make_dir("d"))] == [True, False]
    watch = await _result(files.watch_dir("d", **({"on_event": events.append} if is_async else {})))
    await _result(files.write("d/a", "text"))
    await _until(lambda: events.extend([] if is_async else watch.get_new_events()) or events)
    assert (events[0].name, events[0].type) == ("a", e2b.FilesystemEventType.CREATE)
    await _result(watch.stop())
    await _result(files.write_files([{"path": "d/b", "data": b"\xff"}, {"path": "d/c", "data": io.BytesIO(b"c")}]))
    await _result(files.write("d/z", "zipped", gzip=True))
    await _result(files.rename("d/a", "d/moved"))
    await _result(files.remove("d/c"))
    await _result(box.commands.run("ln -s moved d/link"))
    assert [each.name for each in await _result(files.list("d"))] == ["b", "link", "moved", "z"]
    assert (await _result(files.get_info("d/link"))).symlink_target == "/home/user/d/moved"
    assert await _result(files.read("d/b", format="bytes")) == b"\xff"
    assert await _result(files.read("d/z")) == "zipped"
    assert not await _result(files.exists("d/c"))
    await _raises(e2b.NotFoundException, lambda: files.read("d/c"))


async def tour(kind):
    is_async = kind is e2b.AsyncSandbox
    await _raises(e2b.AuthenticationException, lambda: kind.create(api_key="e2b_" + "0" * 40))
    box = await _result(kind.create(envs={"WORD": "hello"}, metadata={"tour": "a b"}))
    await _commands(box)
    await _terminal(box, is_async)
    await _files(box, is_async)
    await _result(box.set_timeout(100))
    await _result(box.update_network({"deny_out": [e2b.ALL_TRAFFIC]}))
    assert (await _result(box.get_metrics()))[0].mem_total == 2 << 30
    listed = await _result(kind.list(e2b.SandboxQuery(metadata={"tour": "a b"})).next_items())
    assert [each.sandbox_id for each in listed] == [box.sandbox_id]

    snapshot = await _result(box.create_snapshot())
    assert await _result(box.list_snapshots().next_items()) == [snapshot]
    await _result(box.pause())
    assert (await _result(box.get_info())).state == e2b.SandboxState.PAUSED
    copies = [await _result(kind.connect(box.sandbox_id)), await _result(kind.create(snapshot.snapshot_id))]
    copies += await _result(box.fork()) if hasattr(kind, "fork") else []
    for copy in copies:
        assert await _result(copy.files.read("d/moved")) == "text"
        assert await _result(copy.kill())
    assert await _result(kind.delete_snapshot(snapshot.snapshot_id))
    assert not await _result(box.is_running())
    await _raises(e2b.NotFoundException, box.get_info)


if __name__ == "__main__":
    for each in (e2b.Sandbox, e2b.AsyncSandbox):
        asyncio.run(tour(each))
    print(version("e2b"), e2b.__file__)
