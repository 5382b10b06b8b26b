"""The tools that must work on any sandbox, whichever process runs it."""

import os
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, missing

from kidglove import BashTool, Desktop, SandboxError
from kidglove.integrations.desktop import needs


def bash_tool_works(box):
    """The sandbox's policy must deny `shred *`."""
    with BashTool(box, max_output=200) as tool:
        assert tool.run("mkdir sub; cd sub; A=1; f() { echo $A; }; sleep 600 & job=$!").exit_code == 0
        assert tool.run("f; pwd; echo err >&2; (exit 3)").stdout == f"1\n{box.workspace}/sub\nerr\n"
        assert "bytes cut" in tool.run("seq 10000").stdout
        refused = tool.run("shred x")
        assert (refused.exit_code, refused.denials[0].kind) == (126, "command")

        late = tool.run("echo begun; sleep 600", timeout=0.3)
        assert (late.limit, late.stdout) == ("timeout", "begun\n") and "timed out after" in late.stderr
        with ThreadPoolExecutor() as threads:
            running = threads.submit(tool.run, "touch begun; sleep 600")
            eventually(lambda: box.run("test -e sub/begun").exit_code == 0)
            tool.interrupt()
            assert running.result(60).exit_code == 130
        job = tool.run("kill -0 $job && echo $job").stdout.strip()
        assert job.isdigit()

        tool.run("export B=2")
        assert tool.run("read -p '? ' c; echo $B$c ${PWD##*/}", 30, input="3\n").stdout == "? 3\n23 sub\n"

        call = {"type": "tool_use", "id": "t", "name": "bash", "input": {"restart": True, "command": "echo ${A-gone}"}}
        assert tool.call(call)["content"].endswith("gone")
        assert box.run(f"grep -q sleep /proc/{job}/cmdline").exit_code in (1, 2)  # a zombie, or gone
        box.reset()
        assert tool.run("echo again").stdout == "again\n"
    with pytest.raises(SandboxError, match="closed"):
        tool.run("true")


def publish_works(box):
    """It closes the sandbox."""
    port = box.publish(8123, 0)
    with socket.create_connection(("127.0.0.1", port)) as early:
        assert early.recv(1) == b""  # Nothing listens inside yet.
    with pytest.raises(SandboxError, match="choose another port"):
        box.publish(8123, port)

    def fetch(_=None):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/f") as page:
            return page.read()

    for _ in ("at first", "after a reset"):
        box.write_file("f", content := os.urandom(3 << 20))
        box.start("exec /usr/bin/python3 -m http.server -b 127.0.0.1 8123")
        box.run("until (: </dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.02; done")
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(fetch, range(4))) == [content] * 4
        box.reset()

    box.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    eventually(lambda: not [each for each in threading.enumerate() if each.name == "kidglove-publish"])


def require_desktop():
    if absent := needs.missing():
        missing(f"apt-get install {' '.join(absent)}")


def desktop_works(box):
    from integrations.desktop.tools import RED, TERMINAL, find

    with Desktop(box, size=(800, 600)) as screen:
        terminal = screen.launch(TERMINAL)
        screen.act("left_click", coordinate=find(screen, RED))
        screen.act("type", text="from afar\n")
        eventually(lambda: box.read_file("typed") == b"from afar\n")

        screen.take_over()
        assert terminal.wait(60).exit_code == 137
        assert "a person has control" in box.run("true").denials[0].reason
        for refused in (screen.screenshot, lambda: box.read_file("typed"), box.reset):
            with pytest.raises(SandboxError, match="a person has control"):
                refused()
        screen.hand_back()
        assert box.read_file("typed") == b"from afar\n"

        box.reset()
        assert screen.screenshot().startswith(b"\x89PNG")
