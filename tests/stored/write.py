"""Writes the two archives beside it. It is for commit 9110e05, and uses only that commit's public interface.

The archives stand for what users have on their disks, so never write them again with later code. A new version of a
format gets an archive of its own. They were made as root, with the Python of an install of 9110e05:

    PYTHONPATH=tests python -m stored.write
"""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import e2b
from stored.account import BUSYBOX, HOME, KINDS, TAR, TOP, Account, archive_of

from kidglove import Access, Answer, Policy, Sandbox

KEY = "e2b_" + "0" * 40
POLICY = """\
version = 1
sandbox = "workspace-write"
approval = "on-request"
backend = "native"
isolation = "shared-kernel"
image = "tiny:1"
devices = ["/dev/fuse"]

[env]
pass = ["NODE_ENV", "RUST_*"]
set = { STAGE = "test" }

[filesystem]
read = ["~/data"]
write = ["../reports"]
hide = ["secrets/**"]
protect = ["Makefile"]
unprotect = [".envrc"]
git = "commit"

[network]
allow = ["api.example.test", { host = "files.example.test", methods = ["GET"], paths = ["/public/*"] }]
deny = ["bad.example.test"]
setup = ["mirror.example.test:8443"]
private = ["10.1.0.0/16"]
resolve = { "api.example.test" = "10.1.2.3" }

[credentials.MODEL_KEY]
hosts = ["api.example.test"]
from_file = "~/model-key"

[commands]
allow = ["make *"]
ask = ["git push *"]
deny = ["shred *"]

[mcp.tracker]
command = ["tracker", "stdio"]
env = ["TRACKER_TOKEN"]
tools = ["get_*"]

[limits]
memory = "2G"
cpus = 1.5
pids = 200
disk = "1G"
timeout = "10m"
output = "1M"
"""
SERVICE = f"""\
version = 1
drain = "5s"

[tenants.research]
keys = ["sha256:{hashlib.sha256(KEY.encode()).hexdigest()}"]
running = 2
kept = 10
rate = 1000
timeout = "1h"
templates = ["base"]
operator = true

[templates.base]
image = "tiny:1"
pool = 0
setup = ["echo prepared > from-setup"]
policy.filesystem.read = ["{TOP}/tools"]
policy.limits.memory = "256M"
"""
BEFORE = """
    echo old > edited; echo same > kept; echo doomed > deleted; echo 'exit 0' > script; ln -s kept link
    echo file > retyped; mkdir folder; echo inner > folder/inner; chmod 640 deleted
"""
CHANGE = """
    echo new > edited; rm deleted; chmod 755 script; ln -sfn edited link; rm retyped; mkdir retyped
    rm -r folder; mkdir -m 750 folder; echo other > folder/other; mkdir -m 700 empty; echo 'né' > 'new é'
"""
ODDITIES = """
    echo twin > one; ln one two; mkfifo -m 600 fifo; echo closed > closed; chmod 400 closed
    truncate -s 1M sparse; echo end >> sparse; touch -d @1000000000.5 one
    python3 -c 'import os; os.setxattr("one", "user.note", b"kept")'
    echo home > ~/in-home; echo tmp > /tmp/in-tmp; echo var > /var/tmp/in-var-tmp; echo shm > /dev/shm/in-shm
"""


def shell(script):
    subprocess.run(["bash", "-ec", script], check=True)


def kidglove(*arguments, status=0):
    assert subprocess.run([sys.executable, "-m", "kidglove", *arguments]).returncode == status


def enter(name, script=""):
    os.makedirs(f"{HOME}/{name}", exist_ok=True)
    os.chdir(f"{HOME}/{name}")
    shell(script)


def succeed(box, script, **options):
    result = box.run(f"set -e\n{script}", **options)
    assert result.exit_code == 0, result


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def policies():
    enter("policies")
    kidglove("init")
    Path("every-key.toml").write_text(POLICY)
    Policy.load("every-key.toml")


def trust():
    enter("trusted", """printf '[env]\\nset = { GRANTED = "yes" }\\n' > kidglove.toml""")
    kidglove("trust")


def home():
    enter("with-home")
    kidglove("run", "-c", "cd; mkdir -m 700 .cache; echo cached > .cache/item; ln -s .cache/item link")


def answers():
    enter("answered", "git init -q --template= .; mkdir ../data ../reports; echo rows > ../data/table")
    policy = Policy(approval="on-request", commands={"ask": ["echo *"]})
    access = Access(read=[f"{HOME}/data"], write=[f"{HOME}/reports"], hosts=["api.example.test"], git_commit=True)
    with Sandbox(".", policy, approver=lambda question: Answer("always")) as box:
        assert box.run("echo asked").exit_code == 0
        assert box.run("true", access=access).exit_code == 0


def audit_log():
    enter("logged")
    policy = Policy(approval="on-request", commands={"ask": ["rm *"]}, network={"deny": ["bad.example.test"]})
    with Sandbox(".", policy, approver=lambda question: Answer("no", "keep it")) as box:
        box.run(["sh", "-c", "exit 3"])
        box.run("rm x")
        box.run(["touch", f"{HOME}/data/table"])
        box.run(["cat", f"{HOME}/data/table"])


def changes():
    enter("pending", BEFORE)
    time.sleep(0.1)  # A file of the run's own moment counts as changed during it.
    kidglove("run", "--review", "-c", f"{CHANGE}\necho 'echo planted' > .envrc")
    enter("applied", BEFORE)
    time.sleep(0.1)
    for script in (CHANGE, "echo newer > edited"):
        kidglove("run", "--review", "-c", script)
        kidglove("apply")


def snapshots():
    enter("exported")
    with Sandbox() as box:
        succeed(box, BEFORE)
        box.reset(box.snapshot("first"))
        succeed(box, CHANGE + ODDITIES)
        box.snapshot("second").export("second.snapshot")
    enter("beneath", BEFORE)
    time.sleep(0.1)
    with Sandbox(".", review=True) as box:
        succeed(box, CHANGE)
        box.snapshot("on-folder").export("../exported/on-folder.snapshot")


def tar(*entries):
    """Each is a name, a mode, an owner and the content, which for a link is a str and for a folder None."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, mode, owner, content in entries:
            info = tarfile.TarInfo(name)
            info.mode, info.uid, info.gid = mode, owner, owner
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
                archive.addfile(info)
    return packed.getvalue()


def images():
    programs = ("cat", "chmod", "find", "id", "ln", "mkdir", "readlink", "rm", "sh", "stat")
    lower = tar(
        *((name, 0o755, 0, None) for name in ("bin", "etc", "home", "app", "app/replaced")),
        *((f"bin/{name}", 0o777, 0, BUSYBOX) for name in programs),
        ("bin/bash", 0o755, 0, b'#!/bin/sh\nexec /bin/sh "$@"\n'),
        ("etc/passwd", 0o644, 0, b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/app:/bin/sh\n"),
        ("etc/group", 0o644, 0, b"root:x:0:\napp:x:1000:\n"),
        ("app/deleted", 0o644, 0, b"lower\n"),
        ("app/replaced/lower", 0o644, 0, b"lower\n"),
        ("app/owned", 0o600, 1000, b"mine\n"),
    )
    upper = tar(
        ("app/.wh.deleted", 0o644, 0, b""),
        ("app/replaced/.wh..wh..opq", 0o644, 0, b""),
        ("app/replaced/upper", 0o755, 0, b"upper\n"),
        ("app/link", 0o777, 0, "owned"),
    )
    configuration = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Env": ["PATH=/bin", "FROM_IMAGE=yes"], "WorkingDir": "/app", "User": "app"},
        "rootfs": {"diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in (lower, upper)]},
    }
    manifest = [{"Config": "image.json", "RepoTags": ["tiny:1"], "Layers": ["lower.tar", "upper.tar"]}]
    files = {"lower.tar": lower, "upper.tar": upper}
    files |= {"image.json": json.dumps(configuration).encode(), "manifest.json": json.dumps(manifest).encode()}
    enter("exported")
    Path("tiny.tar").write_bytes(tar(*((name, 0o644, 0, content) for name, content in files.items())))
    kidglove("image", "import", "tiny:1", "tiny.tar")
    os.unlink("tiny.tar")
    with Sandbox(policy=Policy(image="tiny:1", filesystem={"read": [f"{TOP}/tools"]})) as box:
        succeed(box, "rm /app/link; echo added > /app/added; echo changed > /etc/motd", user="root")
        box.snapshot("on-image").export("on-image.snapshot")


def service():
    enter("served")
    Path("service.toml").write_text(SERVICE)
    argv = [sys.executable, "-m", "kidglove", "serve", "--port", "0", "--config", "service.toml"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as server:
        try:
            url = next(record["url"] for record in map(json.loads, server.stderr) if record["event"] == "listening")
            options = {"api_url": url, "sandbox_url": url, "domain": "localhost", "api_key": KEY}
            box = e2b.Sandbox.create(metadata={"job": "42"}, envs={"STAGE": "paused"}, **options)
            box.commands.run(BEFORE)
            box.create_snapshot(name="before")
            box.commands.run(CHANGE)
            box.pause()
            # What a client would have kept.
            Path("client.json").write_text(json.dumps({"id": box.sandbox_id, "token": box._envd_access_token}))
        finally:
            server.terminate()


def episodes():
    """In a state folder of its own, since the image `host` is a copy of the machine's files."""
    enter("training", "mkdir -p answer/tests answer/solution; touch answer/task.toml")
    Path("answer/instruction.md").write_text("Write 42 to the file answer.\n")
    Path("answer/solution/solve.sh").write_text("echo 42 > answer\n")
    Path("answer/tests/test.sh").write_text("grep -qx 42 answer; echo $(($? == 0)) > /logs/verifier/reward.txt\n")
    steps = """if 1:
        from kidglove import Environment
        with Environment("answer", max_steps=9) as environment:
            environment.reset(seed=7)
            environment.step("echo $KIDGLOVE_SEED | tee seed; ln -s seed link; mkdir -m 700 folder; false")
            environment.grade()
            with environment.fork() as fork:
                fork.step("rm seed")
                fork.solve()
                fork.grade()
                fork.save("steps.jsonl")
    """
    os.environ["XDG_STATE_HOME"] = f"{TOP}/scratch"
    kidglove("env", "run", "answer", "--seeds", "2", "--results", "results.jsonl", "--episodes", "episodes")
    subprocess.run([sys.executable, "-c", steps], check=True)
    del os.environ["XDG_STATE_HOME"]


def killed_sandbox():
    """The client is stopped first, so that it misses what the sandbox plants."""
    enter("killed", "git init -q --template= .; echo {} > .mcp.json")
    plant = "touch up; until test -e go; do sleep 0.01; done; mkdir a; echo planted | tee Makefile > a/.envrc; sleep 60"
    code = f"from kidglove import *; Sandbox('.', Policy(filesystem=dict(protect=['Makefile']))).run({plant!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as client:
        wait_for(Path("up").exists)
        client.send_signal(signal.SIGSTOP)
        os.waitpid(client.pid, os.WUNTRACED)
        shell("touch go; until test -s a/.envrc && test -s Makefile; do sleep 0.01; done; rm up go")
        client.kill()


def write_all():
    os.umask(0o022)
    for part in (policies, trust, home, answers, audit_log, changes, snapshots, images, service, episodes):
        part()
    killed_sandbox()  # last, or the next sandbox might clear it away


def main():
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            account = Account(kind, Path(folder))
            tests = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
            account.run(sys.executable, "-c", "from stored.write import write_all; write_all()", env=tests)
            pack = ["--format=posix", "--sparse", "--sort=name", "-cf", archive_of(kind), "-C", account.home, "."]
            subprocess.run([*TAR, *pack], check=True)


if __name__ == "__main__":
    main()
