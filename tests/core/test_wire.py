import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.core import wire

tricky = st.text("0123:\0\n-+_ ", max_size=12).map(str.encode)
many = st.lists(st.lists(st.binary() | tricky, max_size=5), max_size=5)


def written(records):
    return b"".join(wire.record(*fields) for fields in records)


def test_the_format():
    assert wire.record("é", 12, True, b"", b"\0\n") == b"2:\xc3\xa9\x002:12\x001:1\x000:\x002:\0\n\0\n"


@given(many)
def test_records_come_back_as_they_were_written(records):
    assert wire.records(written(records)) == records


@given(st.binary(), st.integers(0, 2**64))
def test_a_file_name_and_a_number_are_one_field_each(name, number):
    assert wire.records(wire.record(os.fsdecode(name), number)) == [[name, b"%d" % number]]


@given(many, st.integers(0, 200))
def test_what_is_cut_short_is_refused_or_lacks_only_whole_records(records, size):
    data = written(records)[:size]
    with suppress(ValueError):
        found = wire.records(data)
        assert found == records[: len(found)] and written(found) == data


@given(st.binary() | st.lists(tricky).map(b"".join))
def test_nonsense_raises_only_a_value_error(noise):
    with suppress(ValueError):
        found = wire.records(noise)
        assert wire.records(written(found)) == found


@pytest.mark.parametrize(
    "data",
    [b"1:a\0", b"1:a\n", b"2:a\0\n", b":\0\n", b"+1:a\0\n", b"-1:\n", b" 1:a\0\n", b"0_1:a\0\n", b"0000000001:a\0\n"],
)
def test_a_malformed_record_is_refused(data):
    with pytest.raises(ValueError):
        wire.records(data)
