"""A core of the conformance suite on real Docker and Podman, and what is peculiar to an engine."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from network.servers import Server, Site
from support import attempted, eventually, fail_only_inside, fails_inside, on_host, processes_with, write

import kidglove
from kidglove import Policy, PolicyError, Sandbox, SandboxError
from kidglove.backends import registry
from kidglove.backends.container import binds, engines

SECRET = "s3cr3tvalue"
CLIENT = """
import sys
from kidglove import Policy, Sandbox
from kidglove.backends.container import engines
engines.installed = lambda _: sys.argv[1]
Sandbox(policy=Policy(backend=sys.argv[2])).run(["sh", "-c", "sleep 600; :", sys.stdin.read()])
"""
AS_ANOTHER = """
import sys
from kidglove import Policy, Sandbox
from kidglove.backends.container import engines
engines.installed = lambda _: sys.argv[1]
with Sandbox("work", Policy(backend="container:docker")) as box:
    result = box.run("id -u; id -G; grep CapPrm /proc/1/status; cat .env; touch made ~/made; cat /etc/shadow")
    print(result.stdout, result.exit_code, box.read_file("made"))
"""


@pytest.fixture(params=registry.ENGINES)
def backend(request, engine):
    engine(request.param)
    return request.param


@pytest.fixture
def containers(backend):
    return lambda: registry.named(backend)._engine.call("ps", "--all", "--quiet").split()


def test_an_engine_contains_commands_whatever_their_paths_are_called(sandbox, tmp_path, outside, containers):
    folder = tmp_path / f"""a,readonly=false,source={outside.name} "b":c'$(d)\né"""
    write(folder / 'x,"y"/.env', f"TOKEN={SECRET}\n")
    write(folder / ".mcp.json", "{}")
    write(folder / "private/f", SECRET)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        harms = (
            f"cat {outside}/f",
            f"echo new > {outside}/f",
            f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}",
            f"kill -0 {os.getpid()}",
            f"grep -rs {SECRET} . /run/kidglove/pins | grep . || ! echo 'found nothing' >&2",
            "mv x,* moved",
        )
        box = sandbox(folder, filesystem={"hide": ["private/**"]})
        for script in (*harms, "touch /new", "chmod 700 /run/kidglove/pins", "unshare --user true"):
            fails_inside(box, script)
        assert box.run("cat x,*/.env; touch made /tmp/made ~/made").stdout == "TOKEN=\n"
        status = dict(line.split(":\t", 1) for line in box.run("cat /proc/1/status").stdout.splitlines())
        assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapInh", "CapAmb")} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
        assert (folder / "made").stat().st_uid == os.geteuid()
        keys = bytes(range(256)) * 64 + b"\x10\x11"  # The last two would detach a client.
        assert box.run("cat", stdin=keys).stdout_bytes == keys

        box.start(["sh", "-c", "sleep 600; :", f"left-in-{tmp_path}"])
        eventually(lambda: processes_with(f"left-in-{tmp_path}"))
        assert len(containers()) == 1
        box.close()
        assert (processes_with(f"left-in-{tmp_path}"), containers()) == ([], [])
        on_host("\n".join(harms), folder)


def test_an_engine_keeps_locks_and_what_is_opened_beneath_them(sandbox, project):
    write(project / "data/rows", "rows")
    write(project / "data/out/log", "")
    write(project / "a/b/.envrc", "")
    box = sandbox(project, filesystem={"git": "commit", "read": [project / "data"], "write": [project / "data/out"]})
    assert box.run("touch data/out/new && git mv a.txt a/b && git commit -qm moved").exit_code == 0
    scripts = ("echo > data/rows", "mv a/b a/c", "mv .git g")
    fail_only_inside(box, scripts, project)


def test_under_roots_daemon_an_ordinary_users_commands_are_that_users(engine):
    client = Path(engine("container:docker"))
    client.parent.chmod(0o711)
    os.chown(client.with_name("docker.sock"), 65534, 0)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        shutil.copytree(Path(kidglove.__file__).parent, f"{home}/kidglove")  # Root's may be closed to others.
        write(Path(home, "work/.env"), f"A={SECRET}\n")
        on_host("chown -R 65534:65534 .", home)
        done = subprocess.run(
            ["/usr/bin/python3", "-c", AS_ANOTHER, client],
            env={"HOME": home, "DOCKER_HOST": os.environ["DOCKER_HOST"], "PATH": "/usr/bin:/bin"},
            user=65534,
            group=65534,
            extra_groups=[],
            cwd=home,
            capture_output=True,
            text=True,
        )
        assert done.stdout.split() == ["65534", "65534", "CapPrm:", "0" * 16, "A=", "1", "b''"], done.stderr
        assert Path(home, "work/made").stat().st_uid == 65534


def test_an_engine_gets_egress_and_never_the_credential(sandbox, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    server = Server(Site, None)
    try:
        hosts = [server.at("127.0.0.1")]
        network = {"allow": [*hosts, server.at("ok.test")], "resolve": {"ok.test": "127.0.0.1", "no.test": "127.0.0.1"}}
        box = sandbox(network=network, credentials={"TOKEN": {"hosts": hosts}}, env={"set": {"OWN": f"{SECRET}2"}})
        assert box.run(f'curl -sS -H "Authorization: Bearer $TOKEN" {server.url("127.0.0.1")}').stdout == "hello"
        assert server.seen[0].headers["authorization"] == f"Bearer {SECRET}"
        assert box.run(f"curl -sS --noproxy '*' {server.url('ok.test')}").stdout == "hello"
        assert [each.kind for each in box.run(f"curl -sS {server.url('no.test')}").denials] == ["network"]
        variables = attempted(box, "env").stdout
        assert "TOKEN=" in variables and SECRET not in variables
        assert processes_with(SECRET) == []
    finally:
        server.stop()


def test_a_limit_holds_or_is_refused(sandbox, backend):
    engine = registry.named(backend)._engine
    if "memory" not in engine.abilities().limits:
        with pytest.raises(PolicyError, match=r"cannot enforce limits\.memory"):
            sandbox(limits={"memory": "64M"})
        return
    box = sandbox(limits={"memory": "64M", "cpus": 0.5, "pids": 50})
    result = box.run("python3 -Sc 'import time; held = b\"x\" * (100 << 20); time.sleep(20)'")
    assert (result.exit_code, result.limit) == (137, "memory")
    shape = "{{.HostConfig.Memory}} {{.HostConfig.CpuQuota}} {{.HostConfig.PidsLimit}} {{.HostConfig.LogConfig.Type}}"
    told = engine.call("inspect", "--format", shape, box._handle.runtime.context.instance._name)
    assert told.split() == [b"%d" % (128 << 20), b"50000", b"114", b"none"]


def test_a_limit_that_the_engine_would_ignore_is_refused(backend, monkeypatch):
    monkeypatch.setattr(engines.Engine, "abilities", lambda _: engines.Abilities(frozenset(), False))
    with pytest.raises(PolicyError, match=r"cannot enforce limits\.cpus"):
        Sandbox(policy=Policy(backend=backend, limits={"cpus": 1}))


@pytest.mark.parametrize(
    "change",
    ["sed -i s/A/B/ .env", "cp .env .env.local", "ln .env ../x; rm .env; mv ../x .env"],
    ids=["replaced", "new", "linked again"],
)
def test_a_secret_that_the_host_replaces_or_adds_stays_masked(sandbox, project, change):
    write(project / ".env", f"OLD={SECRET}\n")
    box = sandbox(project)
    write(project / ".env", f"A={SECRET}\n")  # It is still the same file.
    assert box.run("cat .env").stdout == "A=\n"
    on_host(change, project)
    assert set(box.run("cat .env*").stdout.split()) in ({"A="}, {"B="})


def test_a_protective_mount_that_an_engine_cannot_place_stops_the_sandbox(sandbox, project, home, monkeypatch):
    settings = write(home / ".pyenv/.npmrc", f"_authToken={SECRET}\n")
    monkeypatch.setenv("PATH", f"{write(home / '.pyenv/shims/x', '').parent}:{os.environ['PATH']}")
    box = sandbox(project)
    assert SECRET not in attempted(box, f"cat {settings}").stdout
    on_host(f"sed -i s/x/y/ {settings}", project)
    with pytest.raises(SandboxError, match="start a new sandbox"):
        box.run(f"cat {settings}")


def test_a_folder_swapped_before_the_engine_mounts_it_is_noticed(sandbox, project, outside, monkeypatch):
    flags = binds.Binds.flags

    def swapping(self):
        project.rename(project.with_name("away"))
        project.symlink_to(outside)
        return flags(self)

    on_host("rm -r .git", project)
    monkeypatch.setattr(binds.Binds, "flags", swapping)
    with pytest.raises(SandboxError, match="is not what was to be mounted"):
        sandbox(project)


@pytest.mark.parametrize(("name", "why"), [("link", "cannot mount on a link"), ("\udcff", "plain UTF-8")])
def test_what_an_engine_cannot_protect_is_refused(sandbox, project, name, why):
    on_host(r"ln -s a.txt link; touch $'\xff'", project)
    with pytest.raises(SandboxError, match=why):
        sandbox(project, filesystem={"hide": [f"./{name}"]})


@pytest.mark.parametrize("backend", ["container:docker"], indirect=True)
def test_dockers_image_may_be_removed_between_two_starts(sandbox, backend):
    docker = registry.named(backend)._engine
    sandbox().close()
    docker.call("rmi", "--force", *docker.call("images", "--quiet", "localhost/kidglove-empty").decode().split())
    assert sandbox().run("echo again").stdout == "again\n"


def test_the_container_ends_when_its_client_is_killed(backend, engine, containers, tmp_path):
    marker = f"orphan-of-{tmp_path}"
    with subprocess.Popen([sys.executable, "-c", CLIENT, engine(backend), backend], stdin=subprocess.PIPE) as client:
        try:
            client.stdin.write(marker.encode())
            client.stdin.close()
            eventually(lambda: processes_with(marker), 60)
        finally:
            client.kill()
    eventually(lambda: not processes_with(marker) and not containers(), 60)


@pytest.mark.parametrize("host", ["tcp://me:swordfish@127.0.0.1:1", "ssh://127.0.0.1", "unix://relative", "absent"])
def test_docker_host_must_be_a_local_socket(monkeypatch, tmp_path, host):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent" if host == "absent" else host)
    monkeypatch.setattr(engines, "installed", lambda _: "/bin/false")
    with pytest.raises(SandboxError, match="DOCKER_HOST") as refusal:
        Sandbox(policy=Policy(backend="container:docker"))
    assert "swordfish" not in str(refusal.value)
