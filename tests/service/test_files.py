"""Files, through E2B's SDK."""

import gzip
import hashlib
import io
import random
import time

import pytest
from e2b import (
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
    SandboxException,
)
from service.serving import said
from support import eventually, write

NOISE = random.Random(1).randbytes(3 << 20)


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_what_is_written_is_read(box, how):
    for name, content in (("new folder/é+&.bin", NOISE), ("empty", b""), ("zeros", bytes(2 << 20))):
        written = box.files.write(name, io.BytesIO(content), **how)
        assert (written.path, written.type) == (f"/home/user/{name}", FileType.FILE)
        assert box.files.read(name, format="bytes", gzip="gzip" in how) == content
    assert said(box, "sha256sum < new*/*").startswith(hashlib.sha256(NOISE).hexdigest())


def test_several_files_in_one_request(box):
    names = ["/tmp/a", "~/b", "deep/é; x.txt", "../user/./c"]
    written = box.files.write_files([{"path": name, "data": f"text of {name}"} for name in names])
    assert [each.path for each in written] == ["/tmp/a", "/home/user/b", "/home/user/deep/é; x.txt", "/home/user/c"]
    assert [box.files.read(name) for name in names] == [f"text of {name}" for name in names]


def test_odd_names_arrive_as_they_are(box):
    names = ['a"b', "C:\\c\\d", "\\\\e\\f", "g\nh", " i%20 ", "j\\"]
    box.files.write_files([{"path": name, "data": name} for name in names])
    assert [box.files.read(name) for name in names] == names


def test_too_much_metadata_is_refused_before_the_file_is_touched(box):
    most = {"n" * 200: "v" * 3560}
    box.files.write("f", "kept", metadata=most)
    for metadata in ({"n" * 201: "v"}, {"n": "v" * 9000}):
        with pytest.raises(InvalidArgumentException, match="metadata can take"):
            box.files.write("f", "lost", metadata=metadata)
    assert (box.files.read("f"), box.files.get_info("f").metadata) == ("kept", most)


def test_a_transfer_is_streamed_in_both_directions(box):
    def upload():
        yield NOISE
        eventually(lambda: box.files.exists("big") and box.files.get_info("big").size > len(NOISE) // 2)
        yield NOISE

    box.files.write("big", upload())
    box.commands.run("truncate -s 8G big")
    with box.files.read("big", format="stream") as stream:
        first = next(stream)
    assert first and NOISE.startswith(first[: len(NOISE)])


def test_entries(box, has_users):
    box.files.write("top/sub/f.txt", "12345", metadata={"Colour": "deep red"})
    box.commands.run("chmod 640 top/sub/f.txt; ln -s sub top/link; ln -s nowhere top/broken")
    info = box.files.get_info("top/sub/f.txt")
    assert (info.name, info.size, info.mode, info.permissions) == ("f.txt", 5, 0o640, "-rw-r-----")
    assert (info.owner, info.metadata) == ("user" if has_users else "root", {"colour": "deep red"})
    assert abs(info.modified_time.timestamp() - time.time()) < 100
    assert [(each.path[11:], each.type.value, each.symlink_target) for each in box.files.list("top", depth=2)] == [
        ("top/broken", "symlink", "/home/user/top/broken"),
        ("top/link", "symlink", "/home/user/top/sub"),
        ("top/sub", "dir", None),
        ("top/sub/f.txt", "file", None),
    ]
    assert len(box.files.list("top")) == 3
    box.files.write("top/sub/f.txt", "")
    assert box.files.get_info("top/sub/f.txt").metadata is None


def test_making_moving_and_removing(box):
    assert [box.files.make_dir("a/b"), box.files.make_dir("a/b")] == [True, False]
    box.commands.run(
        "echo hi > a/b/f; chmod 750 a/b/f; ln -s b a/link; mkdir other; touch other/f; ln -s ~/other a/out"
    )
    assert box.files.rename("a", "new/a").path == "/home/user/new/a"
    assert box.files.rename("new/a", "/tmp/far").type == FileType.DIR
    assert said(box, "cat /tmp/far/link/f; stat -c %a /tmp/far/b/f; ls -A new") == "hi\n750\n"
    box.files.remove("/tmp/far")
    box.files.remove("/tmp/far")
    assert [box.files.exists(path) for path in ("/tmp/far", "other/f", "other/f/beneath")] == [False, True, False]


def test_file_errors_raise_the_proper_exceptions(box):
    files = box.files
    for call in (files.read, files.list, files.get_info, files.watch_dir, lambda path: files.rename(path, "b")):
        with pytest.raises(FileNotFoundException):
            call("absent")
    box.commands.run("touch file; mkfifo pipe")
    for call, path in ((files.read, "/tmp"), (files.read, "pipe"), (files.list, "file"), (files.make_dir, "file")):
        with pytest.raises(InvalidArgumentException):
            call(path)
    with pytest.raises(InvalidArgumentException):
        files.write("/tmp", NOISE)


def test_file_calls_have_their_users_rights(box, has_users):
    if not has_users:
        pytest.skip("this server's sandboxes have one user id")
    assert box.files.write("private", "secret", user="root").path == "/root/private"
    for call in (box.files.read, box.files.remove, lambda path: box.files.write(path, "x")):
        with pytest.raises(SandboxException, match="Permission denied"):
            call("/root/private")
    assert box.files.read("private", user="root") == "secret"


def test_file_calls_cannot_reach_the_host(box, tmp_path):
    outside = write(tmp_path / "outside", "keep")
    box.commands.run(f"ln -s {outside} link")
    for path in ("link", str(outside), f"../../../..{outside}"):
        with pytest.raises(FileNotFoundException):
            box.files.read(path, user="root" if path != "link" else None)
    box.files.write(str(outside), "changed", user="root")
    assert outside.read_text() == "keep"


def test_a_full_disk_is_reported(sdk):
    box = Sandbox.create("online")
    with pytest.raises(NotEnoughSpaceException):
        box.files.write("/tmp/big", bytes(30 << 20))
    assert said(box, "rm /tmp/big; echo alive") == "alive\n"


def test_watching(box):
    box.files.make_dir("w/old")
    flat, deep = box.files.watch_dir("w"), box.files.watch_dir("w", recursive=True, include_entry=True)
    box.commands.run("cd w; echo x > f; chmod 600 f; mv f g; rm g; mkdir -p new/er; touch old/a new/er/b; mkdir last")

    def until_last(watcher):
        events = []
        eventually(lambda: events.extend(watcher.get_new_events()) or any(each.name == "last" for each in events))
        return events

    assert [f"{each.type.value} {each.name}" for each in until_last(flat)] == [
        *("create f", "write f", "chmod f", "rename f", "create g", "remove g", "create new", "create last")
    ]
    created = {each.name: each.entry for each in until_last(deep) if each.type.value == "create"}
    assert {"old/a", "new/er", "new/er/b"} <= created.keys()
    assert created["last"].path == "/home/user/w/last"
    flat.stop()
    deep.stop()
    eventually(lambda: said(box, "ps -e --no-headers -o pid | wc -l") == "4\n")  # init, bash, ps and wc


def test_signed_links(sdk, box):
    other = Sandbox.create()
    assert sdk.follow("POST", box.upload_url("f", use_signature_expiration=600), files={"file": b"mine"}).is_success
    link = box.download_url("f")
    answer = sdk.follow("GET", link)
    assert (answer.content, answer.headers["content-type"]) == (b"mine", "application/octet-stream")
    assert sdk.follow("GET", other.download_url("f")).status_code == 404
    refused = [
        sdk.follow("POST", link, content=b"a link to read is none to write"),
        sdk.follow("GET", link.replace("path=f", "path=/etc/passwd")),
        sdk.follow("GET", link + "&username=root"),
        sdk.follow("GET", box.download_url("f", use_signature_expiration=-5)),
        sdk.request("GET", "/files?path=f"),
    ]
    assert [each.status_code for each in refused] == [401] * 5
    assert "colon" in sdk.follow("GET", link + "&username=read:root").text
    assert "signature=" not in sdk.log_file.read_text()


def test_a_damaged_upload_is_not_acknowledged(sdk, box):
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nhalf'
    for headers, content in (
        ({"Content-Encoding": "gzip"}, gzip.compress(NOISE[:9999])[:-5]),
        ({"Content-Encoding": "gzip"}, gzip.compress(b"one") + b"more"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, form),
        ({"Content-Type": "multipart/form-data"}, form),
        (
            {"Content-Type": "multipart/form-data; boundary=b", "Content-Encoding": "gzip"},
            gzip.compress(form.replace(b'"file"', b'"note"') + bytes(9 << 20) + b"\r\n--b--\r\n"),
        ),
    ):
        answer = sdk.follow("POST", box.upload_url("f"), headers=headers, content=content)
        assert answer.status_code == 400, answer.text
