"""`Sandbox(server=...)` against a real server."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys

import pytest
from service.serving import key_of
from support import eventually

from kidglove import Access, AsyncSandbox, BashTool, Policy, PolicyError, Pty, Sandbox, SandboxError


@pytest.fixture
def url(sdk, monkeypatch):
    monkeypatch.setenv("KIDGLOVE_API_KEY", key_of("default"))
    return sdk.url


@pytest.fixture
def remote(url):
    with Sandbox(server=url) as box:
        yield box


@pytest.fixture(scope="module", autouse=True)
def mortal_client(server):
    """It outlives its first lease and dies. That is all waiting, so it goes on beside the other tests."""
    program = """if True:
        import os, sys, time
        sys.modules.update(dict.fromkeys(("starlette", "uvicorn", "prometheus_client", "httpx", "kidglove.service")))
        from kidglove import Sandbox
        box = Sandbox(server=sys.argv[1])
        held = box.snapshot()
        time.sleep(3.2)
        box.reset(held)
        os._exit(box.run("exit 7").exit_code)
    """
    variables = os.environ | {"KIDGLOVE_API_KEY": key_of("brief")}
    with subprocess.Popen([sys.executable, "-c", program, server.url], env=variables) as client:
        yield client
        client.kill()


def listed(server, what="/v2/sandboxes", name="default"):
    return server.request("GET", what, name).json()


def call(server, operation, name="default", **fields):
    answer = server.request("POST", f"/kidglove/v1/{operation}", name, content=json.dumps(fields) + "\n")
    return json.loads(answer.content.partition(b"\n")[0])


def test_the_same_calls_give_the_same_results_here_and_there(url):
    policy = Policy(commands={"deny": ["shred *"]}, limits={"output": 1000}, env={"set": {"A": "a"}})

    def outcomes(box):
        box.write_file("sub/file", b"\xff\0")
        results = [
            box.run("printf hello; printf '\\377' >&2; exit 3"),
            box.run(["cat", "file"], cwd="sub"),
            box.run("cat; echo $A$B", stdin="in", env={"B": "b"}),
            box.run("echo started; sleep 60", timeout=1),
            box.run("yes"),
            box.run("shred sub/file"),
            box.run(["no-such-program"]),
            box.start("echo 1; echo 2 >&2; echo 3", merge_stderr=True).wait(),
        ]
        assert results[3].duration >= 1
        errors = []
        for bad in (
            lambda: box.read_file("missing"),
            lambda: box.write_file("sub", "x"),
            lambda: box.run([]),
            lambda: box.run("true", timeout=0),
            lambda: box.run(7),
            lambda: box.run("true", cwd="missing"),
            lambda: (box.close(), box.run("true")),
        ):
            with pytest.raises(Exception) as caught:
                bad()
            errors.append((SandboxError if isinstance(caught.value, SandboxError) else caught.type, caught.value.args))
        return [each._replace(duration=0) for each in results], errors

    with Sandbox(policy=policy) as here, Sandbox(policy=policy, server=url) as there:
        results, errors = outcomes(there)
        assert (results, errors) == outcomes(here)
    assert [each.limit for each in results[3:5]] == ["timeout", "output"] and results[5].denials


def test_streams_terminals_and_signals(remote):
    with remote.start("trap 'echo caught; exit 9' TERM; read x; echo got $x; while :; do sleep 0.05; done") as process:
        process.write("it\n")
        assert next(process.output()) == ("stdout", b"got it\n") and process.poll() is None
        process.send_signal(signal.SIGTERM)
        result = process.wait()
        assert (result.exit_code, result.stdout) == (9, "caught\n")
        with pytest.raises(BrokenPipeError):
            process.write("more")
    with remote.start("stty size; read; stty size", pty=Pty(10, 20)) as process:
        assert next(process.output())[1].startswith(b"10 20")
        process.resize(30, 40)
        process.write("\n")
        assert "30 40" in process.wait().stdout


def test_data_larger_than_one_call(remote):
    content = os.urandom(3 << 20)
    remote.write_file("big", content)
    assert remote.read_file("big") == content
    assert remote.run("cat", stdin=content).stdout_bytes == content


def test_users(remote, has_users):
    if has_users:
        assert [remote.run("whoami", user=user).stdout for user in (None, 0)] == ["user\n", "root\n"]
        with pytest.raises(PermissionError):
            remote.write_file("/etc/mine", "x")
        remote.run("echo late:x:4321:user >> /etc/group", user="root")
        with remote.fork() as twin:
            assert [box.run("id -Gn").stdout for box in (remote, twin)] == ["user late\n"] * 2
    with pytest.raises(SandboxError, match="user"):
        remote.run("true", user="nobody-here")


def test_snapshot_reset_and_fork(remote, sdk, url):
    remote.write_file("a", "1")
    base, named = remote.snapshot(), remote.snapshot("kept")
    remote.write_file("a", "2")
    with remote.fork() as twin:
        twin.write_file("a", "3")
        twin.reset()
        assert twin.read_file("a") == b"2"
    sleeper = remote.start("sleep 60")
    remote.reset(base)
    assert remote.read_file("a") == b"1" and sleeper.wait().exit_code == 137
    remote.reset()
    assert remote.run("test -e a").exit_code == 1
    with Sandbox(snapshot="kept", server=url) as other:
        assert other.read_file("a") == b"1"
    for refused in (lambda: Sandbox(snapshot=base), lambda: remote.snapshot(memory=True), lambda: named.size):
        with pytest.raises(PolicyError):
            refused()
    named.remove()
    base = twin = None
    gc.collect()
    assert listed(sdk, "/snapshots") == []


def test_a_workspace_is_sent_as_a_copy_without_its_secrets(url, tmp_path):
    (tmp_path / ".env").write_text("TOKEN=hunter2\n")
    (tmp_path / "notes").write_text("hunter3")
    (tmp_path / "tool").write_text("#!/bin/sh\necho works")
    (tmp_path / "tool").chmod(0o755)
    (tmp_path / "link").symlink_to("tool")
    with Sandbox(tmp_path, Policy(filesystem={"hide": ["notes"]}), server=url) as box:
        assert box.run("./link").stdout == "works\n"
        assert box.run("grep -rl -e hunter -e works .", user="root").stdout == "./tool\n"
        assert box.run("rm tool").exit_code == 0 and (tmp_path / "tool").exists()
        box.reset()
        assert box.run("./link").stdout == "works\n"


def test_a_policy_narrows_the_template(url, origin):
    def fetch(box, host):
        return box.run(f"curl -sf http://{host}:{origin.port}/page")

    online = f"{url}?template=online"
    with Sandbox(server=online) as box:
        assert fetch(box, "two.test").stdout == "from outside"
    policy = Policy(network={"allow": [f"one.test:{origin.port}", "two.test"]}, limits={"memory": "64M"})
    with Sandbox(policy=policy.merge(Policy(commands={"allow": ["shred *"]})), server=online) as box:
        box.reset()
        assert fetch(box, "one.test").stdout == "from outside"
        assert [each.kind for each in fetch(box, "two.test").denials] == ["network"]
        assert box.run("shred made").exit_code == 126
    with Sandbox(policy=Policy(), server=online) as box:
        assert fetch(box, "one.test").denials


@pytest.mark.parametrize(
    "keys",
    [
        {"limits": {"memory": "3G"}},
        {"limits": {"pids": 100_000}},
        {"network": {"allow": ["one.test"]}},
        {"isolation": "own-kernel"},
        {"backend": "gvisor"},
        {"sandbox": "read-only"},
        {"sandbox": "danger-full-access"},
        {"filesystem": {"read": ["/srv"]}},
        {"image": "host"},
    ],
)
def test_a_policy_that_cannot_be_kept_is_refused(url, sdk, keys):
    with pytest.raises(PolicyError, match="template"):
        Sandbox(policy=Policy(**keys), server=url)
    assert listed(sdk) == []


def test_what_cannot_work_says_so(remote, url, monkeypatch):
    for refused in (
        lambda: remote.publish(80),
        remote.diff,
        lambda: BashTool(remote),
        lambda: remote.run("true", setup=True),
        lambda: remote.run("true", access=Access(unsandboxed=True)),
        lambda: Sandbox(server=url, approver=print),
    ):
        with pytest.raises(PolicyError, match="server"):
            refused()
    for bad in ("127.0.0.1:1", "ftp://127.0.0.1", f"{url}?other=1", url.replace("//", "//me:secret@")):
        with pytest.raises(ValueError, match="takes a URL"):
            Sandbox(server=bad)
    for key in ("", "wrong"):
        monkeypatch.setenv("KIDGLOVE_API_KEY", key)
        with pytest.raises(SandboxError, match="KIDGLOVE_API_KEY"):
            Sandbox(server=url)


def test_the_server_does_not_rely_on_the_client(remote, sdk):
    own, snapshot = remote._id, remote.snapshot()
    handle = call(sdk, "start", sandbox=own, script="sleep 60")["handle"]
    for operation in ("start", "output", "kill", "read", "reset", "snapshot", "renew_sandbox", "end_sandbox"):
        assert call(sdk, operation, "rival", sandbox=own, handle=handle, script="true")["error"] == "ended"
    assert call(sdk, "create", "rival", snapshot=snapshot.id)["error"] == "ended"
    assert "not found" in call(sdk, "create", "rival", template="online")["message"]
    assert call(sdk, "write", sandbox=own, handle=handle)["error"] == "ended"
    for fields in ({"argv": []}, {"argv": "ls"}, {"script": "true", "timeout": []}, {"script": "\0"}):
        assert call(sdk, "start", sandbox=own, **fields)["error"] == "value"
    assert call(sdk, "create", terms={"limits": {"disk": "1P"}})["error"] == "policy"
    made = call(sdk, "create", terms={"filesystem": {"read": [str(sdk.folder)]}})["sandbox"]
    assert call(sdk, "read", sandbox=made, path=str(sdk.config))["error"] == "os"


def test_async_and_cancelling(url):
    async def main():
        async with AsyncSandbox(server=url) as box:
            running = asyncio.create_task(box.run("echo $$ > new; mv new pid; exec sleep 60"))
            await box.run("until test -e pid; do sleep 0.02; done")
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            assert (await box.run("while kill -0 $(cat pid); do sleep 0.02; done", timeout=30)).limit is None
            async with await box.fork() as twin, await twin.start("ls pid") as process:
                assert [piece async for piece in process.output()] == [("stdout", b"pid\n")]

    asyncio.run(main())


def test_a_client_needs_no_extra_and_leaves_nothing_when_it_dies(server, mortal_client):
    assert mortal_client.wait(100) == 7
    eventually(lambda: listed(server, name="brief") == listed(server, "/snapshots", "brief") == [], 60)
