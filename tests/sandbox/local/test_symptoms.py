import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.sandbox.local.symptoms import READ_ONLY, Excerpt, symptoms

PIECES = [b": ", b"'", b'"', b"/", b"\n", b"\0", b"Permission denied", b"No such file", b"could not resolve", b"a.b"]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=8)).map(b"".join))
def test_any_output_yields_names_that_can_be_looked_up(output):
    assert all(name and "\0" not in name for each in symptoms(output) for name in each.names)


@given(
    st.text("abé ._-", min_size=1).map(lambda name: f"/x/{name}z"),
    st.sampled_from(
        [
            "bash: line 1: %s: Read-only file system",
            "sh: 1: cannot create %s: Read-only file system",
            "touch: cannot touch '%s': Read-only file system",
            "OSError: [Errno 30] Read-only file system: '%s'",
            "Error: EROFS: read-only file system, open '%s'",
        ]
    ),
)
def test_the_path_is_found_in_each_tools_wording(path, wording):
    [symptom] = symptoms((wording % path).encode())
    assert (symptom.kind, symptom.names[0]) == (READ_ONLY, path)


@pytest.mark.parametrize(
    "line", ["cat: /rewrite/mkdir.txt", "bash: line 1: cd: /elsewhere", "ls: cannot access '/a b/writer'"]
)
def test_a_read_is_not_taken_for_a_write(line):
    assert not symptoms(f"{line}: No such file or directory".encode())[0].writing


@given(st.lists(st.integers(0, 50_000), max_size=6))
def test_an_excerpt_is_bounded_and_keeps_both_ends(sizes):
    excerpt = Excerpt()
    for piece in (b"start", *map(bytes, sizes), b"end"):
        excerpt.add(piece)
    text = excerpt.text()
    assert text.startswith(b"start") and text.endswith(b"end") and len(text) <= 65537
