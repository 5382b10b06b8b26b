import base64
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.network.injection import Secret, inject
from kidglove.network.scrub import scrub
from kidglove.network.traffic_rules import Refusal

REAL, FAKE, OTHER = b"real-0123456789abcdef", b"placeholder-0123456789", b"other-0123456789abcdef"
SECRET = Secret("API", REAL, FAKE)
CONFIGURED = SECRET._replace(header=("X-Key", "v={}"))


def basic(user, password):
    return b"Basic " + base64.b64encode(user + b":" + password)


def test_repr_hides_the_value():
    assert "real" not in repr([SECRET])


@pytest.mark.parametrize(
    "header",
    [
        lambda key: (b"AUTHORIZATION", b"Bearer " + key),
        lambda key: (b"x-api-key", key),
        lambda key: (b"X-Key", b"v=" + key),
        lambda key: (b"Cookie", b"a=" + key + b"; b=c"),
        lambda key: (b"Authorization", basic(b"x-access-token", key)),
        lambda key: (b"Authorization", basic(b"somebody.with.a.long.name@ok.test", key)),
        lambda key: (b"Authorization", basic(key, b"")),
    ],
)
def test_placeholders_are_replaced_and_scrubbed_back_but_only_when_protected(header):
    headers, replacements, names = inject([header(FAKE)], b"/", [CONFIGURED], protected=True)
    assert (headers, names) == ([header(REAL)], ["API"])
    assert scrub(headers[0][1], replacements) == header(FAKE)[1]
    with pytest.raises(Refusal) as refusal:
        inject([header(FAKE)], b"/", [CONFIGURED], protected=False)
    assert "https" in refusal.value.fix


def test_host_is_left_alone_and_the_response_is_scrubbed_anyway():
    headers, replacements, names = inject([(b"Host", FAKE)], b"/?key=" + FAKE, [SECRET], protected=True)
    assert (headers, names, replacements[REAL]) == ([(b"Host", FAKE)], [], FAKE)


@pytest.mark.parametrize("empty", [b"", b"Bearer", basic(b"", b"")])
def test_configured_headers_go_on_requests_without_a_key(empty):
    assert inject([(b"x-key", empty)], b"/?key=", [CONFIGURED], protected=True)[0] == [(b"X-Key", b"v=" + REAL)]
    git = SECRET._replace(basic_user="git")
    headers, _, names = inject([(b"authorization", empty)], b"/", [git], protected=True)
    assert (headers, names) == ([(b"Authorization", basic(b"git", REAL))], ["API"])
    assert inject([], b"/", [git], protected=False)[::2] == ([], [])


@pytest.mark.parametrize(
    ("headers", "target"),
    [
        ([(b"Authorization", b"Bearer " + OTHER)], b"/"),
        ([(b"Authorization", OTHER + b" " + FAKE)], b"/"),
        ([(b"Authorization", b"Bearer " + FAKE + b"," + OTHER)], b"/"),
        ([(b"Authorization", basic(OTHER, FAKE))], b"/"),
        ([(b"Authorization", basic(b"me", b"short"))], b"/"),
        ([(b"Authorization", b"Basic !")], b"/"),
        ([(b"x-api-key", FAKE), (b"X_Api_Key", OTHER)], b"/"),
        ([(b"x-key", OTHER)], b"/"),
        ([], b"/?a=b&Access%5Ftoken=" + OTHER),
        ([], b"/?a=b;key[]=" + OTHER),
    ],
)
def test_other_keys(headers, target):
    with pytest.raises(Refusal) as refusal:
        inject(headers, target, [CONFIGURED], protected=True)
    assert 'other_keys = "allow" under [credentials.API]' in refusal.value.fix
    assert OTHER.decode() not in refusal.value.reason + refusal.value.fix
    sent, _, _ = inject(headers, target, [CONFIGURED._replace(refuse_other_keys=False)], protected=True)
    assert [name for name, _ in sent] == [name for name, _ in headers]


def test_a_secret_cannot_break_a_header():
    with pytest.raises(ValueError) as error:
        inject([(b"x-api-key", FAKE)], b"/", [SECRET._replace(value=REAL + b"\n")], protected=True)
    assert "real" not in str(error.value)


PIECES = st.binary() | st.sampled_from([FAKE, b"Basic ", b"?key=", basic(b"me", FAKE)])
VALUES = st.lists(PIECES, max_size=3).map(b"".join)


@given(st.lists(st.tuples(st.sampled_from([b"Authorization", b"Host", b"Accept"]), VALUES)), VALUES, st.booleans())
def test_whatever_is_injected_is_scrubbed_from_an_echo(headers, target, protected):
    with suppress(Refusal, ValueError):
        sent, replacements, _ = inject(headers, target, [CONFIGURED], protected=protected)
        assert protected or sent == headers
        assert not any(REAL in scrub(value, replacements) for _, value in sent)
