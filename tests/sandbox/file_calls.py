"""What the file calls must do, whichever process runs the sandbox."""

import io
import os
import stat

import pytest
from support import write


def files_work(box, tmp_path):
    home = box.run("echo $HOME").stdout.strip()
    box.write_file("~/t/a", "one")
    assert box.run("cat ~/t/a; ls -d ./~").stdout == "one"
    assert (box.read_file("~/t/a"), box.stat("~/t/a").path) == (b"one", f"{home}/t/a")

    box.write_file("d/run", "#!/bin/sh\necho ran", mode=0o750)
    box.write_file("d/sub/fixed", b"x", mode=0o400)
    assert box.run("d/run; ln -s run d/link; stat -c %a d/sub/fixed; cat d/sub/fixed").stdout == "ran\n400\nx"
    run, link = box.stat("d/run"), box.stat("d/link")
    assert (run.path, run.name, run.kind, run.size, run.mode) == (f"{box.workspace}/d/run", "run", "file", 18, 0o750)
    assert (link.kind, link.link, run.link) == ("link", "run", None)
    assert [(each.name, each.kind) for each in box.list("d")] == [("link", "link"), ("run", "file"), ("sub", "folder")]
    assert [each.name for each in box.list("d", recursive=True)] == ["link", "run", "sub", "fixed"]
    with pytest.raises(FileNotFoundError, match="missing"):
        box.stat("missing")
    with pytest.raises(NotADirectoryError):
        box.list("d/run")

    large = os.urandom(3 << 20)
    box.write_file("large", io.BytesIO(large))
    pieces = list(box.stream_file("large"))
    assert len(pieces) > 1 and b"".join(pieces) == large

    source, odd = tmp_path / "source", os.fsdecode(b"caf\xe9\n")
    write(source / "bin" / "tool", "t").chmod(0o755)
    write(source / odd, "odd")
    write(source / ".env", "TOKEN=sk-9f8e7d6c5b4a39281706f5e4d3c2b1a0\n")
    (source / "empty").mkdir()
    (source / "bin" / "again").symlink_to("../bin/tool")
    box.upload(source, "in/here")
    box.upload(source / "bin" / "tool", "in/here/single")
    assert box.run("cat in/here/bin/again; grep -rc sk-9f8e in/here/.env").stdout == "t0\n"

    assert box.download("in/here", back := tmp_path / "back") == []
    assert sorted(os.listdir(back)) == sorted([".env", "bin", "empty", "single", odd])
    assert ((back / odd).read_text(), os.readlink(back / "bin" / "again")) == ("odd", "../bin/tool")
    assert all((back / name).stat().st_mode & stat.S_IXUSR for name in ("single", "bin/tool"))
    box.download("large", tmp_path / "new" / "copy")
    assert (tmp_path / "new" / "copy").read_bytes() == large

    with box.start("echo $$") as process:
        assert process.pid == int(process.wait().stdout)
