"""Reading git's index, and marking entries in it, as git itself does."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import on_host, write

from kidglove.workspace.git_index import GitIndex, assumed_unchanged, status_of

NAMES = ("a", "ab/c", "ab/cd", "é f", "x" * 200 + "/" + "y" * 200, "z")


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_marking_gives_the_file_that_git_writes(tmp_path, version, algorithm):
    for name in NAMES:
        write(tmp_path / name, name)
    extended = "touch new; git add -N new" if version > 2 else ":"
    on_host(
        f"""git init -q --object-format={algorithm} .; find . -type f -exec touch -d 2020-01-01 {{}} +; git add .
        {extended}; git update-index --index-version {version}""",
        tmp_path,
    )
    index = GitIndex(before := (tmp_path / ".git/index").read_bytes(), algorithm)
    assert index.paths - {"new"} == set(NAMES)
    assert index.blob("z") == on_host("git hash-object z", tmp_path).strip()
    on_host("git update-index --assume-unchanged ab/cd z", tmp_path)
    marked = {name: assumed_unchanged(index.status(name)) for name in ("ab/cd", "z")}
    assert index.with_statuses(marked) == (tmp_path / ".git/index").read_bytes()
    assert index.with_statuses({name: status_of((tmp_path / name).stat(), 0o100644) for name in NAMES}) == before


@given(st.sampled_from([2, 3, 4]), st.integers(0, 2**32 - 1), st.binary(max_size=300))
def test_any_content_is_read_or_refused_as_such(version, count, rest):
    content = b"DIRC" + version.to_bytes(4) + count.to_bytes(4) + rest
    with contextlib.suppress(ValueError):
        index = GitIndex(content)
        assert len(index.paths) <= count and len(index.with_statuses({})) >= 20
