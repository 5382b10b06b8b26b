"""Choosing a back end, and what the docs and `doctor` say of each."""

import json
import os
import re
from pathlib import Path

import pytest
from support import kidglove, require, write

from kidglove import Policy, PolicyError, Sandbox, SandboxError
from kidglove.backends import features, registry
from kidglove.backends.gvisor import Gvisor
from kidglove.backends.microvm.backend import MicroVM
from kidglove.host import shares

PAGE = Path(__file__).parents[2] / "docs/backends.md"
KEYS = {
    "files": {"filesystem": {"read": ["/usr/share"]}},
    "masks": {"filesystem": {"hide": ["secrets"]}},
    "egress": {"network": {"allow": ["example.test"]}},
    "offline": {"network": {"deny": ["example.test"]}},
    "images": {"image": "host"},
    "devices": {"devices": ["/dev/null"]},
    **{
        name: {"limits": {name: value}} for name, value in (("memory", "1G"), ("cpus", 1), ("pids", 64), ("disk", "1G"))
    },
}


def table():
    listed = [registry.named(name) for name in registry.LISTED]
    rows = [
        ["", *(f"`{name}`" for name in registry.LISTED)],
        ["---"] * (len(listed) + 1),
        ["kernel", *(each.kernel for each in listed)],
        ["tested by this project", *("yes" if each.is_verified else "**no**" for each in listed)],
        *(
            [text, *("yes" if word in each.enforces else "" for each in listed)]
            for word, text in features.FEATURES.items()
        ),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_in_the_docs_is_the_codes():
    """With KIDGLOVE_REWRITE_DOCS=1 this writes it."""
    generated = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)
    if os.environ.get("KIDGLOVE_REWRITE_DOCS"):
        PAGE.write_text(generated.sub(table(), PAGE.read_text()))
    assert generated.search(PAGE.read_text())[0] == table()


@pytest.mark.parametrize("name", registry.LISTED)
def test_what_a_back_end_cannot_enforce_is_refused_by_name(name):
    backend = registry.named(name)
    for feature, keys in KEYS.items():
        policy = Policy(backend=name, **keys)
        [(key, _)] = features.asked_for(policy)
        if feature not in backend.enforces:
            with pytest.raises(PolicyError, match=f"cannot enforce {key}"):
                backend.check(policy)


@pytest.mark.parametrize(("minimum", "taken"), [("shared-kernel", "native"), ("own-kernel", "gvisor")])
def test_a_minimum_takes_the_cheapest_back_end_that_meets_it(minimum, taken):
    require(taken)
    assert registry.backend_for(Policy(isolation=minimum)).name == taken


def test_a_minimum_that_nothing_meets_refuses_the_run(monkeypatch):
    for kind in (Gvisor, MicroVM):
        monkeypatch.setattr(kind, "why_unusable", lambda _: "install it")
    with pytest.raises(SandboxError, match="gvisor: install it; microvm: install it"):
        Sandbox(policy=Policy(isolation="own-kernel"))


@pytest.mark.parametrize(
    "later",
    [{"backend": "native"}, {"backend": "container", "isolation": "shared-kernel"}, {"sandbox": "danger-full-access"}],
)
def test_nothing_later_lowers_a_minimum(later):
    with pytest.raises(PolicyError, match="isolation"):
        Sandbox(policy=Policy(isolation="own-kernel").merge(Policy(**later)))


def test_a_runtime_is_not_looked_for_on_the_path(project, monkeypatch):
    write(project / "bin/myrun", "#!/bin/sh\ntouch ran\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    with pytest.raises(SandboxError, match="install myrun"):
        Sandbox(project, Policy(backend="container:myrun"))


def test_a_misspelt_runtime_is_guessed():
    with pytest.raises(SandboxError, match="did you mean container:docker"):
        Sandbox(policy=Policy(backend="container:dockr"))


@pytest.mark.parametrize("backend", ["native", "container"])
def test_a_device_is_there_only_if_granted(sandbox):
    device = next(each for each in ("/dev/fuse", "/dev/net/tun", "/dev/kmsg") if os.path.exists(each))
    assert sandbox(devices=[device]).run(["test", "-c", device]).exit_code == 0
    assert sandbox().run(["test", "-e", device]).exit_code == 1


@pytest.mark.parametrize(("path", "why"), [("/dev/ptmx", "a terminal"), ("/dev/absent", "No such file")])
def test_some_devices_are_never_granted(sandbox, path, why):
    with pytest.raises(PolicyError, match=why):
        sandbox(devices=[path])


def test_a_disk_is_known_by_its_class_where_its_number_varies(tmp_path, monkeypatch):
    assert shares.find_devices(("/dev/null",))
    (tmp_path / "1:3").mkdir()
    (tmp_path / "1:3/subsystem").symlink_to("../../class/nvme")
    monkeypatch.setattr(shares, "_CLASSES", str(tmp_path))
    monkeypatch.setattr(shares, "_HARMLESS_MEMORY", ())
    monkeypatch.setattr(shares, "_NEVER", {})
    with pytest.raises(PolicyError, match="a raw disk"):
        shares.find_devices(("/dev/null",))


def test_doctor_lists_every_back_end(project):
    require("gvisor")
    said = kidglove("doctor", cwd=project).stdout
    assert all(re.search(rf"^{name}( \(unverified.*\))?: ", said, re.M) for name in registry.LISTED)
    assert re.search(r"gvisor: works.*\n  kernel +its own\n  enforces files, .*checkpoints", said)
    assert "microvm:firecracker (unverified" in said


def test_bench_times_a_back_end_beside_no_sandbox(project):
    require("container")
    done = kidglove("bench", "--backend", "container", "--runs", 1, "--json", "-c", "echo $$ >> runs", cwd=project)
    assert [(each["backend"], each["exit_code"]) for each in json.loads(done.stdout)] == [
        ("no sandbox", 0),
        ("container", 0),
    ]
    assert len((project / "runs").read_text().split()) == 4


@pytest.mark.parametrize("asked", ['isolation = "shared-kernel"', 'sandbox = "read-only"'])
def test_bench_does_not_run_outside_what_must_stay_inside(project, outside, asked):
    write(project / "kidglove.toml", asked)
    done = kidglove("bench", "--backend", "native", "--runs", 1, "--", "rm", outside / "f", cwd=project)
    assert re.search(r"no sandbox +not run.*\nnative .* ms", done.stdout)
    assert (outside / "f").exists()


def test_bench_does_not_run_outside_what_the_policy_refuses(project):
    write(project / "kidglove.toml", '[commands]\ndeny = ["touch *"]')
    done = kidglove("bench", "--runs", 1, "--", "touch", "ran", cwd=project)
    assert done.returncode == 1
    assert not (project / "ran").exists()
