"""What E2B's users expect of the template `base`, and of envd."""

import io
import json
import tarfile
import zipfile

import pytest
from e2b import CommandExitException, InvalidArgumentException, Sandbox, SandboxNotRunningException
from service.serving import said
from support import eventually, missing


def wheel():
    files = {
        "greeter.py": "def main(): print('from pip')",
        "greeter-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1\n",
        "greeter-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeter-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
        "greeter-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(made := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return made.getvalue()


def npm_package(manifest):
    files = {"package.json": json.dumps(manifest), "greet.js": "#!/usr/bin/env node\nconsole.log('from npm')"}
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return made.getvalue()


def online_with(program):
    box = Sandbox.create("online")
    try:
        box.commands.run(f"command -v {program}")
    except CommandExitException:
        missing(f"{program} in /usr/bin")
    return box


def test_python_exists(box):
    assert said(box, "python -c 'import sys; print(sys.version_info[0])'") == "3\n"


@pytest.mark.slow
def test_pip_installs_a_program(sdk, origin):
    name = "greeter-1-py3-none-any.whl"
    origin.pages["/simple/greeter/"] = ("text/html", f'<a href="/{name}">{name}</a>'.encode())
    origin.pages[f"/{name}"] = ("application/zip", wheel())
    index = f"--index-url http://one.test:{origin.port}/simple --trusted-host one.test --disable-pip-version-check"
    box = online_with("pip")
    box.commands.run(f"pip install {index} greeter")
    assert said(box, "greet; python -c 'import greeter'") == "from pip\n"
    box.commands.run(f"sudo pip install {index} greeter")
    assert said(box, "greet", user="root") == "from pip\n"


@pytest.mark.slow
def test_npm_installs_a_program(sdk, origin):
    registry = f"http://one.test:{origin.port}"
    manifest = {"name": "greeter", "version": "1.0.0", "bin": {"greet": "greet.js"}}
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"{registry}/greeter.tgz"}}}
    listing = {"name": "greeter", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    origin.pages["/greeter"] = ("application/json", json.dumps(listing).encode())
    origin.pages["/greeter.tgz"] = ("application/gzip", npm_package(manifest))
    box = online_with("npm")
    box.commands.run(f"npm i -g --registry {registry} --no-audit --no-update-notifier greeter")
    assert said(box, "greet") == "from npm\n"


def test_a_link_is_described_by_where_it_ends(box):
    box.commands.run("mkdir -m 1777 d; touch f; ln -s ../f d/one; ln -s d/one two; ln -s loop loop")
    assert [box.files.get_info(name).symlink_target for name in ("two", "loop")] == ["/home/user/f", "/home/user/loop"]
    assert [box.files.get_info(name).permissions for name in ("two", "d")] == ["Lrwxrwxrwx", "dtrwxrwxrwx"]


def test_metadata_is_envds_attributes_and_the_former_ones_are_still_read(box):
    def python(code):
        return said(box, f'python -c "import os; {code}"')

    box.files.write("f", "", metadata={"sent": "1"})
    python("os.setxattr('f', 'user.e2b.set', b'2'); os.setxattr('f', 'user.kidglove.label.old', b'3')")
    assert box.files.get_info("f").metadata == {"sent": "1", "set": "2", "old": "3"}
    box.files.write("f", "", metadata={"last": "4"})
    assert python("print(os.listxattr('f'))") == "['user.e2b.last']\n"


def test_a_write_to_a_new_file_gives_envds_events(box):
    box.files.make_dir("w")
    watcher, events = box.files.watch_dir("w"), []
    box.files.write("w/f", "x")
    eventually(lambda: events.extend(each.type.value for each in watcher.get_new_events()) or "write" in events)
    assert events == ["create", "chmod", "write"]


def test_a_folder_over_a_file_is_said_to_exist(box):
    box.files.write("f", "")
    with pytest.raises(InvalidArgumentException, match="already exists but it is not a directory: /home/user/f"):
        box.files.make_dir("f")
    with pytest.raises(InvalidArgumentException, match="f/beneath: Not a directory"):
        box.files.make_dir("f/beneath")


def test_a_sandbox_killed_under_a_command_gives_e2bs_error(box):
    running = box.commands.run("sleep 100", background=True)
    box.kill()
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life"):
        running.wait()
