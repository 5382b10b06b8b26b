import json
import lzma
import os
import tarfile
from pathlib import Path

import pytest
from image_fixtures import imported
from storage.images.image_files import Made, docker_archive, entry, files_of, hard_link, link, oci_archive, tar, zipped
from support import kidglove, write

from kidglove import KidgloveError
from kidglove.storage.images import image_store, layout, unpacking

LOWER = tar(entry("etc/a", b"a"), entry("etc/b", b"b"), entry("opt/old"), entry("srv/old"))
UPPER = tar(entry("etc/.wh.a"), entry("opt/.wh..wh..opq"), entry("opt/new"), entry("srv", b"file"))
MERGED = {"etc": None, "etc/b": b"b", "opt": None, "opt/new": b"", "srv": b"file"}


@pytest.fixture
def load(tmp_path):
    return lambda content, name="mine": image_store.find(
        imported(name, write(tmp_path / "archive", content)), progress=False
    )


def leftovers():
    return [name for kind in ("images", "layers", "drafts", "names") for name in os.listdir(layout.folder(kind))]


@pytest.mark.parametrize("compress", [bytes, zipped, lzma.compress])
@pytest.mark.parametrize("pack", [oci_archive, lambda image: docker_archive({"other:1": image})])
def test_layers_and_whiteouts_add_up(load, pack, compress):
    made = Made(LOWER, LOWER, UPPER)
    image = load(compress(pack(made)))
    assert (image.id, files_of(image)) == (made.id, MERGED)


def test_one_of_several_images_is_chosen_by_name(load):
    both = docker_archive({"one:1": Made(tar(entry("1"))), "two:2": Made(tar(entry("2")))})
    with pytest.raises(KidgloveError, match=r"several images.*one:1, two:2"):
        load(both)
    assert files_of(load(both, "two:2")) == {"2": b""}


HOSTILE = {
    "dots": lambda outside: [entry(f"{'../' * 20}{outside}/f", b"harm")],
    "through a link": lambda outside: [link("out", outside), entry("out/f", b"harm")],
    "hard link": lambda outside: [hard_link("f", f"{'../' * 20}{outside}/f")],
    "hard link through a link": lambda outside: [link("out", outside), hard_link("f", "out/f")],
    "whiteout through a link": lambda outside: [link("out", outside), entry("out/.wh.f")],
    "whiteout of the parent": lambda _: [entry(".wh...")],
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_an_archive_cannot_reach_outside_its_folder(load, outside, kind):
    with pytest.raises(KidgloveError, match="cannot unpack"):
        load(tar(*HOSTILE[kind](outside)))
    assert ((outside / "f").read_text(), (outside / "f").stat().st_nlink, leftovers()) == ("keep", 1, [])


def test_the_hostile_archive_harms_a_careless_reader(tmp_path, outside):
    with tarfile.open(write(tmp_path / "a.tar", tar(*HOSTILE["through a link"](outside)))) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(tmp_path / "careless")
    assert (outside / "f").read_text() == "harm"


def test_a_link_in_one_layer_does_not_lead_the_next_outside(load, outside):
    upper = tar(entry("out/.wh.f"), entry("out/new"), entry(f"{outside}/f", b"inside"))
    image = load(oci_archive(Made(tar(link("out", outside), link("to", outside)), upper, WorkingDir="/to/made")))
    assert files_of(image)["out/new"] == b""
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"f": "keep"}


def test_devices_and_setuid_bits_are_left_out(load):
    image = load(tar(entry("bin/su", mode=0o6755), entry("dev/disk", kind=tarfile.BLKTYPE, devmajor=8)))
    root = Path(image.mounts[0].layers[0])
    assert ((root / "bin/su").stat().st_mode & 0o7777, list(root.glob("dev/*"))) == (0o755, [])


@pytest.mark.parametrize("pack", [zipped, lambda layer: zipped(oci_archive(Made(layer)))])
def test_an_archive_cannot_expand_without_limit(load, monkeypatch, pack):
    monkeypatch.setattr(unpacking, "_ALWAYS_ALLOWED", 1 << 20)
    monkeypatch.setattr(unpacking, "_MOST_GROWTH", 20)
    with pytest.raises(KidgloveError, match="expands to more than"):
        load(pack(tar(entry("bin/zeros", bytes(8 << 20)))))
    assert leftovers() == []


BIG = tar(entry("bin/first"), entry("bin/big", b"x" * 5000))
BROKEN = {
    "empty": b"",
    "text": b"FROM debian\n" * 100,
    "no files": tar(),
    "cut in a file": BIG[:3000],
    "cut gzip": zipped(BIG)[:-20],
    "cut image": oci_archive(Made(LOWER))[:3000],
    "altered": oci_archive(Made(LOWER, compress=bytes)).replace(b"opt/old", b"opt/odd"),
    "no manifest in it": tar(entry("manifest.json", b"[]")),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_archive_is_refused(load, kind):
    with pytest.raises(KidgloveError):
        load(BROKEN[kind])
    assert leftovers() == []


def test_import_list_and_remove(tmp_path):
    def image(*arguments, **options):
        return kidglove("image", *arguments, cwd=tmp_path, **options)

    write(tmp_path / "root.tar", LOWER)
    made = image("import", "One", "root.tar").stdout.strip()
    assert image("import", "two:2", "-", input=LOWER.decode()).stdout.strip() == made
    listed = json.loads(image("ls", "--json").stdout)
    assert [(each["name"], each["id"], each["size"]) for each in listed] == [
        ("one:latest", made, 2),
        ("two:2", made, 2),
    ]
    assert image("rm", "one").returncode == 0
    assert image("ls").stdout.splitlines()[1].split()[:2] == ["two:2", made[:12]]
    for arguments, said in {
        ("rm", "one"): "no image is named one:latest",
        ("import", "x", "absent"): "cannot import absent",
        ("import", "host", "root.tar"): "cannot be named",
        ("pull", "a b"): "is not an image's name",
    }.items():
        done = image(*arguments)
        assert (done.returncode, said in done.stderr, done.stderr.count("\n")) == (125, True, 1)
    assert image("rm", made[:12]).returncode == 0
    assert leftovers() == []
