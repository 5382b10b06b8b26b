"""None of these gets as far as starting or joining Ray."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import write

from kidglove import KidgloveError, Policy, PolicyError
from kidglove.service.fleet import cluster, deny_rules, distribution
from kidglove.storage.images.layout import Stored
from kidglove.storage.images.staging import StagingArea


@pytest.fixture(autouse=True)
def _never_ray(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray must start only in the lab"))


@pytest.mark.parametrize("address", ["", "local", "head", "ray://head:10001", "head:port", "user:secret@head:6379"])
def test_what_is_no_address_never_starts_a_cluster(address):
    with pytest.raises(KidgloveError, match="HOST:PORT") as refusal:
        cluster.connect(address)
    assert "secret" not in str(refusal.value)


def test_a_cluster_without_a_token_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(KidgloveError, match="unset RAY_AUTH_MODE"):
        cluster.connect("auto")


@pytest.mark.parametrize(
    "keys",
    [
        {"backend": "process"},
        {"backend": "landlock"},
        {"sandbox": "danger-full-access"},
    ],
)
def test_a_back_end_that_shares_rays_sockets_is_refused(keys):
    with pytest.raises(PolicyError, match="would let a sandbox reach Ray"):
        deny_rules.kept_from_ray(Policy(**keys))


def test_a_policy_that_would_show_a_part_of_ray_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    private = [str(tmp_path / "ray")]
    (tmp_path / "link").symlink_to(tmp_path / "ray")
    deny_rules.check(Policy(filesystem={"read": [str(tmp_path / "rays")]}, env={"pass": ["RAYON_*"]}), private)
    for granted in (tmp_path, tmp_path / "ray/sockets", tmp_path / "link"):
        with pytest.raises(PolicyError, match="grant less"):
            deny_rules.check(Policy(filesystem={"read": [str(granted)]}), private)
    with pytest.raises(PolicyError, match=r"remove filesystem\.write"):
        deny_rules.check(Policy(filesystem={"write": [str(tmp_path / "other")]}), private)
    with pytest.raises(PolicyError, match="RAY_"):
        deny_rules.check(Policy(env={"pass": ["RAY*"]}), private)
    with pytest.raises(PolicyError, match="sandboxes see /etc"):
        deny_rules.check(Policy(), ["/etc/ray/token"])


def test_a_copy_of_host_is_only_for_a_node_with_the_same_packages(tmp_path, monkeypatch):
    (database := tmp_path / "status").write_text("bash 5.2")
    monkeypatch.setattr("kidglove.storage.images.host_image.PACKAGE_DATABASES", (str(database),))
    of_host, plain = (
        distribution.Wanted(each, distribution._traits(each)) for each in (Stored("a", host="stamp"), Stored("b"))
    )
    assert distribution.why_unfit(of_host) is None
    database.write_text("bash 5.3")
    assert "its packages" in distribution.why_unfit(of_host) and distribution.why_unfit(plain) is None


def test_a_copy_of_host_arrives_with_each_of_its_trees_or_not_at_all(tmp_path, monkeypatch):
    for name in ("put", "get"):  # A piece stands for itself, in place of the object store.
        monkeypatch.setattr(f"ray.{name}", bytes)
    with StagingArea() as staging:
        draft = Path(staging.draft())
        files = {"0/etc/motd": b"hello", "1/share/note": b"over /usr", "opened": b"/usr/share"}
        for name, content in files.items():
            write(draft / name, content)
        image = distribution.Wanted(staging.publish(str(draft), Stored("ab" * 32, ("/", "/usr"), host="stamp")), {})
    shipment = distribution.pack(image)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(KidgloveError, match="changed on its way"):
        distribution.receive(image, shipment._replace(file_ref=shipment.file_ref._replace(pieces=(b"other",))))
    assert not distribution.is_here(image.id)
    distribution.receive(image, shipment)
    assert distribution.is_here(image.id) and image.stored.folder.startswith(str(tmp_path))
    assert {name: Path(image.stored.folder, name).read_bytes() for name in files} == files


def test_one_machine_never_needs_ray():
    code = """import sys
sys.modules["ray"] = None
import kidglove.cli.env, kidglove.service.server
from kidglove import AsyncPool, KidgloveError, Pool
Pool(size=0, max_size=1).close()
try:
    Pool(cluster="auto")
except KidgloveError as error:
    print(error)"""
    assert "[fleet]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
