import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.integrations.mcp.text_files import MOST_SHOWN, Unfit, excerpt, replace_once


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\nb\n", "b", "x\ny", b"a\nx\ny\n"),
        (b"\xef\xbb\xbfa\r\nb\r\nc", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "a\r\n", "", b"b\r\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
        (b"caf\xe9 = 1\n", "= 1", "= 2", b"caf\xe9 = 2\n"),
        ("\ufeffa\r\né".encode("utf-16-le"), "é", "ü\n", "\ufeffa\r\nü\r\n".encode("utf-16-le")),
    ],
)
def test_an_edit_keeps_every_other_byte(before, old, new, after):
    assert replace_once(before, old, new)[0] == after


@given(*[st.lists(st.sampled_from(["a", "é", "\n", "\r\n"]), max_size=6).map("".join)] * 3)
def test_line_endings_around_an_edit_are_untouched(head, middle, tail):
    old = f"<{middle}>"
    after, line = replace_once((head + old + tail).encode(), old.replace("\r\n", "\n"), "new")
    assert (after, line) == (f"{head}new{tail}".encode(), head.count("\n") + 1)


@pytest.mark.parametrize(
    ("content", "old", "message"),
    [
        (b"a\nb\na\n", "a", "lines 1, 3"),
        (b"aaa", "aa", "more than once"),
        (b"if a:\n\tb\n", "if a:\n    b", "only in whitespace"),
        (b"a", "b", "read the file again"),
        (b"a", "", "is empty"),
        (b"new", "new", "the same"),
        (b"a\0", "a", "not a text file"),
    ],
)
def test_an_edit_that_is_not_exact_and_unique_says_why(content, old, message):
    with pytest.raises(Unfit, match=message):
        replace_once(content, old, "new")


def test_reading_gives_a_range_and_says_how_to_go_on():
    content = b"\xef\xbb\xbfa\r\nb\x0c\r\n\xff\r\n"
    assert excerpt(content, 1, 9) == "1\ta\n2\tb\x0c\n3\t\ufffd"
    assert excerpt(content, 2, 1) == "2\tb\x0c\n[Lines 2 to 2 of 3. To go on: offset=3]"
    assert "empty" in excerpt(b"", 1, 9)
    with pytest.raises(Unfit, match="only 3 lines"):
        excerpt(content, 4, 1)


def test_reading_is_bounded():
    assert excerpt(b"a\n" * 5000, 1, 9999).endswith("offset=2001]")
    shown = excerpt((b"a" * 5000 + b"\n") * 100, 1, 100)
    assert "3000 more characters" in shown and "offset=30]" in shown and len(shown) < MOST_SHOWN + 100
