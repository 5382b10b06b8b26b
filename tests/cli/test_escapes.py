"""Which escape sequences reach the terminal. The cases are model-written."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.cli.escapes import EscapeFilter

KEPT = [
    *(b"\x1b[" + each for each in b"1;38:2::1:2:3m ?1049h ?2004h 6n c >1u ?u 18t 22;0t ?2026$p >0q 20;21H 2J".split()),
    *(b"\x1b[2 q", b"\x1b(B", b"\x1b7", b"\x1bM", b"\x1b=", b"\x1bc", b"\x07\r\n\t", "é£…".encode(), b"\xff"),
    *(b"\x1b]0;title\x07", b"\x1b]8;;https://a.test\x1b\\", b"\x1b]11;?\x07", b"\x1b]9;4;1;50\x07", b"\x1b]133;A\x07"),
    *(b"\x1bP0;1q#0~~\n-\x1b\\", b"\x1bP+q544e\x1b\\", b"\x1bP$qm\x1b\\", b"\x1b_Ga=T,f=100;QUJD\x1b\\"),
]
DROPPED = [
    *(b"\x1b]52;c;cm0=\x07", b"\x1b]52;c;?\x1b\\", b"\x1b]052;c;cm0=\x07", b"\x1b]5522;type=read\x1b\\"),
    *(b"\x1b]1337;Copy=:cm0=\x07", b"\x1b]1337;File=name=YQ==:cm0=\x07", b"\x1b]50;?\x07", b"\x1b]9;7;calc\x07"),
    *(b"\x1bPtmux;\x1b\x1b]52;c;cm0=\x07\x1b\\", b"\x1bP$q;rm -rf\x1b\\", b"\x1bP@kitty-cmd{}\x1b\\"),
    *(b"\x1b_Gt=f;L2V0Yw==\x1b\\", b"\x1b[21t", b"\x1b[020t", b"\x1b[1;1;1;1;9;9*y", b"\x1b[i", b"\x1b[?5i", b"\x05"),
]


def filtered(*pieces):
    escapes = EscapeFilter()
    return b"".join(map(escapes.feed, pieces))


@pytest.mark.parametrize("sequence", KEPT + DROPPED, ids=repr)
def test_each_is_kept_or_dropped_however_it_is_cut(sequence):
    wanted = b"a" + sequence * (sequence in KEPT) + b"z"
    text = b"a" + sequence + b"z"
    assert {filtered(text[:at], text[at:]) for at in range(len(text))} == {wanted}


PIECES = [
    b"\x1b",
    b"[",
    b"]",
    b"52",
    b"2",
    b"1",
    b";",
    b"t",
    b"\x07",
    b"\\",
    b"\0",
    b"\x18",
    b"\n",
    b"\xc2",
    b"\x9d",
    b"P",
    b"0",
]


@given(st.lists(st.lists(st.sampled_from(PIECES + DROPPED)).map(b"".join)))
def test_nothing_can_be_put_together_from_what_is_left(pieces):
    shown = filtered(*pieces)
    assert not re.search(
        rb"\x1b[\0-\x1f]|\x1b\][\0-\x1f0]*5|\x1b\[[\0-\x1f0]*2[\0-\x1f]*[01][\0-\x1f]*t|\xc2[\x80-\x9f]", shown
    )


def test_stray_bytes_do_not_swallow_the_output():
    assert filtered(b"\x1b]", b"binary", b"\nmore\n") == b"]binary\nmore\n"
    assert filtered(b"\x1bPx", b"\nmore") == b"Px\nmore"
