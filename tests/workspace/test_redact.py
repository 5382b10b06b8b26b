import base64
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kidglove.text import decode_file
from kidglove.workspace import env_files, redact

VALUE_SHAPES = [
    "{0}",
    "{0} # it's {0}",
    "it's{0}",
    '"{0}"',
    '"{0}\n{0}={0}\n"',
    '"{0}\\"\n{0}={0}"',
    "'\n{0}: {0}\nexport {0}={0}\n'",
    "`{0}\n{0}={0}`",
    'x"{0}\n{0}={0}"',
    "{0}\\\n{0}={0}",
    "-----BEGIN KEY-----\nProc-Type: {0}\n\n{0}=\n-----END KEY-----",
    '{{\n"a": "{0}",\n{0}: {0}\n}}',
    "$(cat <<EOF\n{0}={0}\nEOF\n)",
    "|\n  {0}: {0}\n\n  {0}={0}",
    "{0}\n# OLD={0}",
    "{0}\u2028{0}={0}",
]
secrets = st.text("abcXYZ019_", max_size=12).map("canary{}".format)
assignments = st.tuples(
    st.sampled_from(["", "export "]),
    st.from_regex(r"[A-Za-z_][A-Z0-9_]{0,8}", fullmatch=True),
    st.sampled_from(["=", " = ", ": "]),
    st.builds(str.format, st.sampled_from(VALUE_SHAPES), secrets),
)


@settings(max_examples=300)
@given(
    st.lists(assignments, min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]),
)
def test_env_keeps_every_key_and_no_value(assignments, newline, encoding):
    text = "# café\n" + "\n".join("".join(parts) for parts in assignments)
    shown = env_files.env_keys(decode_file(text.replace("\n", newline).encode(encoding, "replace"), "surrogateescape"))
    keys = "".join(f"{prefix}{key}=\n" for prefix, key, _, _ in assignments)
    is_ambiguous = "it's" in text and "'\n" in text  # to a shell, the apostrophe ends at the next value's quote
    assert keys.startswith(shown) if is_ambiguous else shown == keys


@given(st.binary(min_size=58, max_size=200))
def test_wrapped_base64_is_no_key(secret):
    assert env_files.env_keys(f"BLOB={base64.encodebytes(secret).decode()}NEXT=x") == "BLOB=\nNEXT=\n"


@pytest.mark.parametrize(
    "text",
    [
        'A="x\ncanary=1',
        'A="x\nB="y\ncanary=1\n"',
        "A='x\\'\nB='\ncanary=1\n'",
        "A=-----BEGIN KEY-----\ncanary=1",
        "A=it's\nB='\ncanary=1\n'",
        "A=x\nB<<EOF\ncanary=1",
    ],
)
def test_env_stops_where_it_loses_track(text):
    assert env_files.env_keys(text) == "A=\n"


@pytest.mark.parametrize("text", ["", "A=\n\nexport B = \nC=''\n", "use flake\ndotenv\n"])
def test_env_without_values_is_left_alone(text):
    assert env_files.env_keys(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("//example.test/:_authToken=canary\nfund=false", "//example.test/:_authToken=\nfund=false"),
        ('"//example.test/:_authToken" "canary"', '"//example.test/:_authToken" ""'),
        ("a:\n  npmAuthToken: >\n    canary\n  b: 1", "a:\n  npmAuthToken: \n  b: 1"),
        ('npmAuthToken: "${TOKEN:-canary}"', 'npmAuthToken: ""'),
        ("password:\n  canary\nuser: a", "password:\nuser: a"),
        ("password:can #ary", "password:"),
        ('password = """\ncanary\n"""\na = 1', 'password = ""\na = 1'),
        ('a = { token = "canary", url = "b" }', 'a = { token = "", url = "b" }'),
        ("url = https://a:can@ar:y@example.test/x", "url = https://example.test/x"),
        ("url = https://a:can/ary@example.test/x", "url = https://example.test/x"),
        ("url = 'https://example.test/?token=canary'", "url = 'https://example.test/?token='"),
        ("- https://example.test/t/canary-1234/a", "- https://example.test/a"),
        ("proxy = a:canary@example.test:3128", "proxy = example.test:3128"),
        ("; _auth=canary\na=1 # was canary0123456789abc", "\na=1 "),
    ],
)
def test_settings_lose_only_secrets(text, expected):
    assert redact.settings_without_secrets(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "# Put your token in the environment\n//example.test/:_authToken=${NPM_TOKEN}\nalways-auth=true\n",
        "@auth:registry=https://example.test:4873/@auth/\n",
        'url = "https://user:${TOKEN}@example.test"\ngit = "ssh://git@example.test/a@v1"',
    ],
)
def test_settings_without_secrets_are_left_alone(text):
    assert redact.settings_without_secrets(text) is None


@pytest.mark.parametrize(
    "unit",
    [
        "'",
        "a'\n",
        "\\'",
        "a=x'y\n",
        "://",
        "token=",
        "{token='a',",
        "token=true\n ",
        "token=\n\n",
        " ",
        "a<<b\n",
    ],
)
def test_time_is_linear(unit):
    text = unit * (300_000 // len(unit))
    start = time.process_time()
    env_files.env_keys(text)
    redact.settings_without_secrets(text)
    assert time.process_time() - start < 5
