import os
from functools import partial

import pytest
from image_fixtures import imported
from storage.images.image_files import digest
from support import kidglove, on_host, write

from kidglove.storage.images import layout
from kidglove.storage.layers.ids import why_one_user

RANDOM = "head -c 8 /dev/urandom | od -x > /random"


@pytest.fixture
def cli(tmp_path, busybox_archive):
    imported("base", busybox_archive)
    return partial(kidglove, cwd=tmp_path)


def test_steps_are_cached_by_base_and_command(cli, sandbox):
    assert cli("image", "build", "one", "--from", "base", "--run", RANDOM, "--run", "rm /bin/yes").returncode == 0
    second = cli("image", "build", "two", "--from", "base", "--run", RANDOM, "--run", "echo x > /tmp/x; echo said")
    assert ("step 1 of 2 is cached" in second.stderr, "2 of 2 is cached" in second.stderr) == (True, False)
    assert ("said\n" in second.stderr, second.stdout) == (True, f"{layout.named('two:latest')}\n")
    one, two = sandbox(image="one"), sandbox(image="two")
    assert one.read_file("/random") == two.read_file("/random")
    assert [box.run("ls /bin/yes /tmp/x").stdout for box in (one, two)] == ["", "/bin/yes\n"]


def test_a_step_reaches_only_allowed_hosts(cli, serve):
    address = serve(lambda request: request.answer(200, b"fetched")).address
    arguments = ["image", "build", "net", "--from", "base", "--run", f"wget -qO- http://{address}/"]
    refused = cli(*arguments)
    assert (refused.returncode, "fetched" in refused.stderr) == (1, False)
    assert "fetched" in cli(*arguments, "--allow-host", address).stderr


def test_a_failed_step_makes_no_image(cli):
    done = cli("image", "build", "broken", "--from", "base", "--run", "exit 3")
    assert (done.returncode, "step 1 of 1 failed" in done.stderr) == (3, True)
    assert (list(layout.names()), len(layout.ids())) == (["base:latest"], 1)


def test_a_build_sees_no_variable_or_folder_of_the_host(cli, tmp_path, sandbox):
    policy = write(tmp_path / "policy.toml", '[env]\nset = { KEY = "swordfish" }')
    script = f"env; cat {policy}; true"
    assert cli("run", "--image", "base", "--policy", policy, "-c", script).stdout.count("swordfish") == 2
    done = cli("image", "build", "clean", "--from", "base", "--policy", policy, "--run", f"({script}) > /seen")
    assert "left out of a build" in done.stderr
    assert b"swordfish" not in sandbox(image="clean").read_file("/seen")


def test_an_image_in_use_is_not_removed(cli, sandbox):
    box = sandbox(image="base")
    assert "a running process uses" in cli("image", "rm", "base").stderr
    box.snapshot("kept")
    assert "a snapshot needs" in cli("image", "rm", "base").stderr
    assert box.run("true").exit_code == 0


@pytest.fixture
def repository(tmp_path, serve):
    """An apt repository on loopback. Its one package, greeter, adds a user."""
    control = (
        "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Dev <dev@example.test>\nDescription: greets\n"
    )
    write(tmp_path / "deb/DEBIAN/control", control)
    write(tmp_path / "deb/DEBIAN/postinst", "#!/bin/sh -e\nadduser --system greeter\n").chmod(0o755)
    write(tmp_path / "deb/usr/bin/greet", "#!/bin/sh\necho hello $(id -un)\n").chmod(0o755)
    on_host("chmod -R go+rX deb; dpkg-deb --root-owner-group -Zgzip -b deb greeter.deb", tmp_path)
    package = (tmp_path / "greeter.deb").read_bytes()
    listed = f"{control}Filename: greeter.deb\nSize: {len(package)}\nSHA256: {digest(package)[7:]}\n".encode()
    files = {"Packages": listed, "greeter.deb": package}

    def answer(request):
        content = files.get(request.path.rpartition("/")[2])
        request.answer(200 if content else 404, content or b"")

    return serve(answer).address


@pytest.mark.timeout(600)  # The first to ask for Debian waits for mmdebstrap.
@pytest.mark.parametrize("base", ["debian_image", "host_image"])
def test_apt_installs_from_an_allowed_repository(request, base, repository, sandbox):
    script = f"""set -e; rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] http://{repository} ./' > /etc/apt/sources.list
        apt-get update -qq; apt-get install -qy greeter"""
    box = sandbox(image=request.getfixturevalue(base), network={"allow": [repository]})
    installed = box.run(script)
    assert installed.exit_code == 0, installed.stderr
    user = "root" if why_one_user() else "greeter"
    assert box.run("greet", user=user).stdout == f"hello {user}\n"
    assert box.run("dpkg --purge greeter && ! test -e /usr/bin/greet").exit_code == 0
    assert not os.path.exists("/usr/bin/greet")
