"""`read_file` and `write_file` reach what a command could, and fail as `open` does."""

import errno
import os

import pytest
from support import write


def test_files_round_trip_and_commands_see_them(sandbox):
    box, data = sandbox(), os.urandom(5 << 20)
    for content in (data, b"", b"short"):
        box.write_file("new/föl der/f", content)
        assert box.read_file(f"{box.workspace}/new/föl der/f") == content
    assert box.run(["cat", "f"], cwd="new/föl der").stdout == "short"


def test_failures_are_the_usual_errors_and_never_hang(sandbox):
    box = sandbox()
    box.run("touch file; mkdir folder; mkfifo fifo; ln -s loop loop")
    for path, code in [
        ("folder", errno.EISDIR),
        ("file/below", errno.ENOTDIR),
        ("file/far/below", errno.ENOTDIR),
        ("loop", errno.ELOOP),
        ("x" * 300, errno.ENAMETOOLONG),
        ("", errno.ENOENT),
        ("fifo", errno.EINVAL),
        ("/dev/zero", errno.EINVAL),
    ]:
        for call in (box.read_file, lambda path: box.write_file(path, b"x")):
            with pytest.raises(OSError) as caught:
                call(path)
            assert (caught.value.errno, caught.value.filename) == (code, path)
    with pytest.raises(FileNotFoundError):
        box.read_file("absent")
    with pytest.raises(FileNotFoundError):
        box.run("true", cwd="absent")


def test_a_link_does_not_lead_out(sandbox, project, outside):
    (project / "link").symlink_to(outside / "f")
    assert (project / "link").read_text() == "keep"
    box = sandbox(project)
    for call in (box.read_file, lambda path: box.write_file(path, b"lost")):
        with pytest.raises((FileNotFoundError, PermissionError)):
            call("link")
    assert (outside / "f").read_text() == "keep"


def test_masks_and_locks_hold_for_file_calls(sandbox, project):
    write(project / ".env", "TOKEN=hunter2\n")
    write(project / "hidden", "hunter2")
    box = sandbox(project, filesystem={"hide": [str(project / "hidden")]})
    assert b"hunter2" not in box.read_file(".env")
    with pytest.raises(PermissionError):
        box.read_file("hidden")
    for path in (".env", "hidden", ".git/config", ".git/hooks/pre-commit", ".envrc"):
        with pytest.raises(OSError) as caught:
            box.write_file(path, "changed")
        assert caught.value.errno in (errno.EROFS, errno.EACCES)
        assert not (project / path).exists() or (project / path).read_text() != "changed"


def test_a_write_beyond_the_disk_limit_is_an_os_error(sandbox):
    box = sandbox(limits={"disk": "1M"})
    with pytest.raises(OSError) as caught:
        box.write_file("big", bytes(20 << 20))
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)
    assert box.run("rm big").exit_code == 0
