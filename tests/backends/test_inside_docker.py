"""kidglove in a container that has Docker's default profile and capabilities."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import on_host, write

import kidglove

IMAGE = "localhost/host-usr"
HARM = "echo new > made; cat ../outside/f; echo harm > ../outside/f"


@pytest.fixture
def in_docker(engine, tmp_path):
    """The image is empty but for the host's /usr. The workspace is /data/work."""
    client = engine("container:docker")
    on_host(
        f"""mkdir -p image/tmp && chmod 1777 image/tmp && ln -s usr/bin usr/lib usr/lib64 usr/sbin image
        tar -cC image . | {client} import - {IMAGE}""",
        tmp_path,
    )
    binds = ("/usr:/usr:ro", f"{Path(kidglove.__file__).parent}:/opt/kidglove:ro", f"{tmp_path}/data:/data")

    def run(user, *argv, options=()):
        start = [client, "run", "--rm", "--pull=never", "--network=none", f"--user={user}:{user}", *options]
        start += ["--workdir=/data/work", "--env=HOME=/data/home", "--env=PYTHONPATH=/opt"]
        start += [f"--volume={bind}" for bind in binds]
        return subprocess.run([*start, IMAGE, *argv], input="", capture_output=True, text=True)

    return run


@pytest.mark.parametrize("user", [0, 1000])
def test_in_docker_native_names_its_fix_and_landlock_contains(in_docker, tmp_path, user):
    kept = write(tmp_path / "data/outside/f", "keep")
    made = tmp_path / "data/work/made"
    on_host(f"mkdir data/work data/home && chown -R {user}:{user} data", tmp_path)
    run = ("/usr/bin/python3", "-m", "kidglove", "run", "-c", HARM)

    def assert_contained(done):
        assert (done.returncode, done.stdout, kept.read_text()) == (1, "", "keep"), done.stderr
        assert made.read_text() == "new\n"
        os.remove(made)

    refused = in_docker(user, *run)
    assert refused.returncode == 125 and not made.exists()
    assert "--backend landlock" in refused.stderr and "kidglove doctor" in refused.stderr
    assert_contained(in_docker(user, *run, "--backend", "landlock"))

    fix = re.findall(r"(--security-opt) (\S+)", in_docker(user, *run[:3], "doctor").stdout)
    assert_contained(in_docker(user, *run, options=map("=".join, dict.fromkeys(fix))))

    assert in_docker(user, "sh", "-c", HARM).stdout == "keep"
    assert kept.read_text() == "harm\n"
