import re

from hypothesis import given
from hypothesis import strategies as st

from kidglove.sandbox.local.shell import driver
from kidglove.sandbox.local.shell.transcript import Clip, Transcript


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.text(max_size=200), st.integers(40, 120), st.integers(1, 150))
def test_a_clip_keeps_whole_characters_from_both_ends_and_counts_the_rest(text, most, size):
    data, clip = text.encode(), Clip(most)
    for piece in pieces(data, size):
        clip.add(piece)
    if len(data) <= most:
        assert clip.text(most) == data
        return
    head, cut, tail = re.split(r"\n\[\.\.\. (\d+) bytes cut \.\.\.\]\n", clip.text(most).decode())
    assert text.startswith(head) and text.endswith(tail) and len(clip.text(most)) <= most
    assert len((head + tail).encode()) + int(cut) == len(data)


@given(st.binary(max_size=100), st.binary(max_size=100), st.integers(0, 255), st.integers(1, 80))
def test_the_marker_is_found_however_the_stream_is_split(before, after, status, size):
    transcript, tag = Transcript(1000), driver.new_tag()
    transcript.expect(tag)
    for piece in pieces(b"%s\0%s%03d%s" % (before, tag, status, after), size):
        transcript.add_output(piece)
    assert (transcript.status, transcript.output().text(1000)) == (status, before)
    transcript.expect(driver.new_tag())
    assert (transcript.status, transcript.output().text(1000)) == (None, after)
