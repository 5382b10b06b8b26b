import json
import traceback

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kidglove.host import json_text

TEXT = st.text(st.characters(exclude_categories=()))  # with the surrogates of undecodable file names
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@seed(1)
@settings(deadline=None)
@given(VALUES)
def test_it_writes_what_json_would(value):
    assert json_text.encode(value) == json.dumps(value, separators=(",", ":")).encode()


def test_what_json_cannot_hold_is_refused_without_being_quoted():
    with pytest.raises(TypeError, match=r"^bytes has no form in JSON\b") as refused:
        json_text.encode({"key": b"secret"})
    assert "secret" not in "".join(traceback.format_exception_only(refused.value))  # with the notes of Python 3.14
