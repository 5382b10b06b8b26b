import os
import re
import subprocess
import sys

import pytest
from support import IS_ROOT, attempted, write

from kidglove.storage.images.host_copy import HostCopy
from kidglove.storage.layers.ids import why_one_user


def test_the_hosts_programs_run_and_its_folders_only_seem_to_change(sandbox, host_image, home):
    write(home / "diary", "dear")
    box = sandbox(image=host_image)
    changed = box.run("touch /usr/bin/kidglove-new /etc/kidglove-new && rm /usr/bin/tac && git --version")
    assert changed.stdout.startswith("git version"), changed.stderr
    assert [os.path.exists(path) for path in ("/usr/bin/kidglove-new", "/etc/kidglove-new")] == [False, False]
    with box.fork() as twin:
        assert twin.run(f"ls /usr/bin/kidglove-new /usr/bin/tac {home}/diary").stdout == "/usr/bin/kidglove-new\n"
    box.reset()
    assert box.run("ls /usr/bin/kidglove-new /usr/bin/tac").stdout == "/usr/bin/tac\n"


@pytest.mark.skipif(bool(why_one_user()), reason="this user has no subordinate ids")
def test_adduser_works_in_the_host_image(sandbox, host_image):
    box = sandbox(image=host_image)
    assert box.run("adduser --disabled-password --gecos '' kidglove-test").exit_code == 0
    assert box.run("touch ~/f && ! cat /etc/shadow && id -un", user="kidglove-test").stdout == "kidglove-test\n"


def test_what_the_policy_hides_is_hidden_in_the_host_image(sandbox, host_image):
    script = "cat /etc/passwd /usr/bin/ldd"
    assert sandbox(image=host_image).run(script).stdout
    hiding = sandbox(image=host_image, filesystem={"hide": ["/etc/passwd", "/usr/bin/ldd"]})
    assert attempted(hiding, script).stdout == ""


def test_only_public_settings_are_copied(tmp_path):
    host = tmp_path / "host"
    for name, (content, mode) in {
        "passwd": ("root:swordfish:0:0::/root:/bin/sh\n", 0o644),
        "shadow": ("root:swordfish:::::::\n", 0o644),
        "private": ("swordfish", 0o640),
        "closed/open": ("swordfish", 0o644),
        "pip.conf": ("[global]\nindex-url = https://me:swordfish@example.test/simple\n", 0o644),
        "motd": ("welcome", 0o644),
    }.items():
        write(host / "etc" / name, content).chmod(mode)
    (host / "etc").chmod(0o755)
    (host / "etc/closed").chmod(0o750)
    HostCopy(str(tmp_path / "copy"), [], [], str(host)).make()
    copied = {path.name: path.read_text() for path in (tmp_path / "copy/0/etc").rglob("*")}
    assert sorted(copied) == ["group", "gshadow", "motd", "passwd", "pip.conf", "shadow"]
    assert "swordfish" not in "".join(copied.values())


KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
OWN_OPT = """set -e
mount --bind "$1/opt" /opt
for emptied in /usr/share /usr/include /var/lib "$HOME"; do mount -t tmpfs none "$emptied"; done  # for speed
"""
CLOSING = """script='chmod -R a+rX /opt; mv /opt/key /opt/k; cat /opt/k* /opt/*/*; echo'
look() { "$0" -m kidglove run --image "$1" -c "$script" 2>/dev/null; }
cat /opt/key /opt/*/*; echo
look host
"$0" -m kidglove image build built --from host --run 'echo -n "built " > /opt/kept' >/dev/null
look built
chmod 700 /opt/later
look host
look built || echo refused
"""
LINKED_STORE = """mkdir -p "$HOME/.local/state/kidglove"
ln -s /opt/disk/images "$HOME/.local/state/kidglove/images"
"$0" -m kidglove run --image host -c 'ls /opt/disk'
"""


@pytest.fixture
def with_own_opt(tmp_path, project):
    """Runs a script that finds the test's folder `opt` at /opt."""
    if not IS_ROOT:
        pytest.skip("it takes root")
    if KERNEL < (6, 6):
        pytest.skip("a tmpfs cannot hold layers")
    if any(path.startswith("/opt/") for path in (sys.prefix, sys.base_prefix)):
        pytest.skip("this Python lies in /opt")

    def run(script):
        argv = ["unshare", "--mount", "--propagation=private", "sh", "-c", OWN_OPT + script, sys.executable, tmp_path]
        return subprocess.run(argv, cwd=project, input="", capture_output=True, text=True, timeout=90)

    return run


def test_a_store_that_is_linked_into_a_system_folder_stays_out_of_the_host_image(tmp_path, with_own_opt):
    write(tmp_path / "opt/disk/other", "")
    (tmp_path / "opt/disk/images").mkdir()
    done = with_own_opt(LINKED_STORE)
    assert done.stdout == "other\n", done.stderr
    assert any((tmp_path / "opt/disk/images").iterdir())


def test_the_host_image_shows_nothing_that_is_closed_to_others(tmp_path, with_own_opt):
    write(tmp_path / "opt/key", "key ").chmod(0o600)
    write(tmp_path / "opt/closed/f", "closed ").parent.chmod(0o700)
    write(tmp_path / "opt/later/f", "later ")
    done = with_own_opt(CLOSING)
    assert done.stdout.splitlines() == ["key closed later ", "later ", "built later ", "", "refused"], done.stderr
