import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.policy.units import format_duration, format_size, parse_duration, parse_size

NEVER_AMOUNTS = [
    True,
    None,
    [],
    "",
    ".",
    "-1",
    -1,
    float("nan"),
    float("inf"),
    "nan",
    "inf",
    10**400,
    "9" * 5000,
]


@pytest.mark.parametrize("text", ["512M", "512m", "512MB", "512MiB", "512Mi", " 512 mb ", "0.5G", 512 << 20])
def test_size_spellings(text):
    assert parse_size(text) == 512 << 20


@pytest.mark.parametrize("text", ["90s", "1m30s", "1m 30s", "1.5 min", "90000ms", "90", "90 Seconds", 90, 90.0])
def test_duration_spellings(text):
    assert parse_duration(text) == 90


@pytest.mark.parametrize("value", [*NEVER_AMOUNTS, "1,5G", "1.2.3G", "G", "1X", "1G1M", "1.5", 1.5, "²G"])
def test_bad_sizes(value):
    with pytest.raises(ValueError, match="such as 512M"):
        parse_size(value)


@pytest.mark.parametrize("value", [*NEVER_AMOUNTS, "1h30", "1:30", "1y", "1 000"])
def test_bad_durations(value):
    with pytest.raises(ValueError, match="such as 30s"):
        parse_duration(value)


def test_formats():
    assert [format_size(n) for n in (0, 1000, 512 << 20, 3 << 29)] == ["0B", "1000B", "512M", "1.5G"]
    assert [format_duration(s) for s in (0, 0.5, 1.5, 30, 5400)] == ["0s", "500ms", "1.5s", "30s", "1h30m"]


@given(st.integers(0, 2**60))
def test_sizes_survive_formatting(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)
    assert parse_size(str(size)) == size


@given(st.integers(0, 10**10))
def test_durations_survive_formatting(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == pytest.approx(milliseconds / 1000)


@given(st.text("0123456789.kmgibsh -e²"), st.sampled_from([parse_size, parse_duration]))
def test_any_text_is_read_or_explained(text, parse):
    try:
        assert parse(text) >= 0
    except ValueError as problem:
        assert "such as" in str(problem)
