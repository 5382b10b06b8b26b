import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.policy.hosts import authority, is_address, normalise_host, split_authority


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("OK.Test.", "ok.test"),
        ("faß.de", "xn--fa-hia.de"),
        ("XN--FA-HIA.de", "xn--fa-hia.de"),
        ("_a.BÜCHER\N{IDEOGRAPHIC FULL STOP}test", "_a.xn--bcher-kva.test"),
        ("\N{KELVIN SIGN}.test", "k.test"),
        ("1.2.3.4.test", "1.2.3.4.test"),
        ("::FFFF:7f00:1", "127.0.0.1"),
        ("0:0::1", "::1"),
    ],
)
def test_case_a_trailing_dot_and_idna_are_normalised_once(text, host):
    assert normalise_host(text) == host == normalise_host(host)


@pytest.mark.parametrize("mark", [*"\0\r\n\t %/\\#?*:", "%00", "%2e", "\N{FULLWIDTH SOLIDUS}", "\ud800"])
def test_a_name_with_nul_cr_lf_or_percent_is_refused(mark):
    for text in (f"other.test{mark}.ok.test", f"ok.test{mark}", f"é{mark}.test"):
        with pytest.raises(ValueError):
            normalise_host(text)


@pytest.mark.parametrize("text", ["ok.test@other.test", "me:hunter2@ok.test", "ok.test:443@other.test"])
def test_userinfo_is_refused(text):
    with pytest.raises(ValueError) as error:
        split_authority(text, 443)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        *("127.1", "0x7f.0.0.1", "2130706433", "010.0.0.1", "0X7F000001", "a.0x", "a.1", "1.2.3.256", "1.2.3.4.5"),
        *("127.0.0.\N{FULLWIDTH DIGIT ONE}", "127.\N{SOFT HYPHEN}1", "::ffff:010.0.0.1"),
    ],
)
def test_odd_numeric_forms_are_refused(text):
    with pytest.raises(ValueError):
        normalise_host(text)


@pytest.mark.parametrize("text", ["", ".", ".a", "a..b", "a..", "a" * 64, "a." * 127 + "a", "fe80::1%lo", "xn--a-.b"])
def test_malformed_names_are_refused(text):
    with pytest.raises(ValueError):
        normalise_host(text)


@pytest.mark.parametrize(
    "text", ["a", "a:", "a:0", "a:65536", "a:+1", "a: 1", "a:\N{FULLWIDTH DIGIT ONE}", "::1:80", "[a]:80", "[::1]80"]
)
def test_malformed_authorities_are_refused(text):
    with pytest.raises(ValueError):
        split_authority(text, None)


pieces = st.sampled_from([*"aZ019_-..:ßé%\0\N{SOFT HYPHEN}\N{IDEOGRAPHIC FULL STOP}", "xn--", "0x", "test"])


@given(st.text() | st.lists(pieces, max_size=8).map("".join), st.integers(1, 65535))
def test_any_text_is_refused_or_has_one_plain_spelling(text, port):
    try:
        host = normalise_host(text)
    except ValueError:
        return
    assert set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.:")
    assert normalise_host(host) == host
    assert split_authority(authority(host, port), None) == (host, port)


@given(st.ip_addresses())
def test_addresses_are_canonical(address):
    host = normalise_host(address.exploded.upper())
    assert is_address(host)
    assert host == str(getattr(address, "ipv4_mapped", None) or address)
