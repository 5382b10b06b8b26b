import asyncio
import io
import os
import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox.file_calls import files_work
from support import write

from kidglove import AsyncSandbox, KidgloveError, Sandbox
from kidglove.sandbox import files


def test_files_and_folders_go_in_and_out(sandbox, tmp_path):
    files_work(sandbox(), tmp_path)


def test_a_download_writes_nothing_outside_its_folder(sandbox, tmp_path, outside):
    box, target = sandbox(), tmp_path / "target"
    made = box.run(
        f"mkdir -p d/.git/hooks d/sub; cd d; echo new > f; echo x > .git/hooks/pre-commit; chmod 4755 f; mkfifo pipe;"
        f" touch sub/.mcp.json;"
        f" ln -s {outside} out; ln -s ../.. sub/up; ln -s .. sub/top; ln -s top/.. sub/round; echo new > sub/f"
    )
    assert made.exit_code == 0
    target.mkdir()
    (target / "f").symlink_to(outside / "f")

    left_out = box.download("d", target)
    assert sorted(each.partition(":")[0] for each in left_out) == [
        ".git",
        "out",
        "pipe",
        "sub/.mcp.json",
        "sub/round",
        "sub/up",
    ]
    assert sorted(os.listdir(target)) == ["f", "sub"] and not (target / "f").stat().st_mode & 0o7000
    assert ((target / "f").read_text(), (outside / "f").read_text()) == ("new\n", "keep")

    linked = tmp_path / "linked"
    linked.mkdir()
    (linked / "sub").symlink_to(outside)
    assert "sub/f: Not a directory" in box.download("d", linked)
    assert os.listdir(outside) == ["f"] and (outside / "f").read_text() == "keep"
    (linked / "sub" / "f").write_text("new")  # The control: an ordinary write does follow that link.
    assert (outside / "f").read_text() == "new"


def test_a_round_trip_keeps_the_hosts_secrets_and_private_modes(sandbox, project):
    secret = "TOKEN=sk-9f8e7d6c5b4a39281706f5e4d3c2b1a0\n"
    write(project / ".env", secret)
    write(project / "private", "old").chmod(0o600)
    box = sandbox()
    box.upload(project, "up")
    assert (
        box.run("cd up; echo new > private; chmod 644 private; mkdir closed; touch closed/f; chmod 0 closed").exit_code
        == 0
    )
    assert sorted(each.partition(":")[0] for each in box.download("up", project)) == [".env", ".git", "closed"]
    assert ((project / ".env").read_text(), (project / "private").read_text()) == (secret, "new\n")
    assert (project / "private").stat().st_mode & 0o777 == 0o600
    box.download("up/private", project / "closed")
    assert (project / "closed" / "private").read_text() == "new\n"


@given(st.lists(st.sampled_from(["..", ".", "", "a", "b"]), min_size=1, max_size=6).map("/".join), st.integers(0, 3))
def test_a_link_that_is_kept_leads_within_the_folder(link, depth):
    if files._stays_within(link, depth):
        assert f"{posixpath.normpath(posixpath.join('/x/top', *'d' * depth, link))}/".startswith("/x/top/")


def test_a_download_that_fails_keeps_what_was_there(sandbox, tmp_path, monkeypatch):
    box, old = sandbox(), write(tmp_path / "to" / "f", "old")
    box.write_file("f", bytes(2000))
    monkeypatch.setattr(files, "MOST_DOWNLOADED", 1000)
    with pytest.raises(OSError, match="download less"):
        box.download("f", old)
    assert (old.read_text(), os.listdir(old.parent)) == ("old", ["f"])


def test_the_calls_have_only_a_commands_rights(sandbox, project, outside, tmp_path):
    write(project / ".env", "TOKEN=sk-9f8e7d6c5b4a39281706f5e4d3c2b1a0\n")
    box = sandbox(project)
    box.download(".", tmp_path / "copy")
    assert "TOKEN" in (text := (tmp_path / "copy" / ".env").read_text()) and "sk-9f8e" not in text
    with pytest.raises(OSError):
        box.upload(outside, "/usr/kidglove-test")
    with pytest.raises(OSError):
        box.download(outside, tmp_path / "stolen")


def test_bad_arguments_cost_nothing(sandbox, tmp_path):
    box = sandbox()
    box.write_file("f", "keep")
    for mode in (755, "755", -1, True):
        with pytest.raises(ValueError, match="0o755"):
            box.write_file("f", "x", mode=mode)
    with open(tmp_path / "w", "wb") as unreadable, pytest.raises(OSError):
        box.write_file("f", unreadable)
    with pytest.raises(FileNotFoundError):
        box.upload(tmp_path / "missing", "f")
    assert box.read_file("f") == b"keep"
    with pytest.raises(KidgloveError, match="no sandbox named"):
        Sandbox.attach(box.id)


def test_the_same_calls_are_coroutines(sandbox, tmp_path):
    async def use():
        async with AsyncSandbox() as box:
            await box.write_file("d/f", io.BytesIO(bytes(1 << 20)), mode=0o600)
            assert sum([len(piece) async for piece in box.stream_file("d/f")]) == 1 << 20
            await box.download("d", tmp_path / "d")
            await box.upload(tmp_path / "d", "e")
            assert [each.name for each in await box.list()] == ["d", "e"]
            assert (await box.stat("e/f")).mode == 0o600
            assert (await box.start("true")).pid and box.id

    asyncio.run(use())
