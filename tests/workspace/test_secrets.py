import json
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import missing

from kidglove.host.gitconfig import parse
from kidglove.workspace import secrets
from kidglove.workspace.secrets import Disguise, disguise, disguise_git_config

UNREADABLE_KEY = Disguise(None, "a private key")


def split(path):
    return path.rpartition("/")[::2]


@pytest.mark.parametrize(
    "path",
    [
        *(".env", ".ENV.Local", ".env-prod", ".env~", ".envrc", "prod.env", "prod.env.bak", "#.env#"),
        *(".env.example.test", "id_rsa", "id_ed25519_work", "a.PEM", "a.key.old", "_netrc", ".yarnrc.yml"),
        *("service-account.json", ".aws/credentials", ".docker/config.json", ".ssh/work"),
    ],
)
def test_suspects(path):
    assert secrets.is_suspect(*split(path))


@pytest.mark.parametrize(
    "path",
    [
        *(".env.example", ".env.local.sample", "example.env", ".env.d.ts", ".environment.py", "env", "key"),
        *("id_rsa.pub", ".ssh/work.pub", "credentials", "config.json", "package.json", "keys.py"),
    ],
)
def test_innocent_names(path):
    assert not secrets.is_suspect(*split(path))


def test_names_worth_a_look():
    assert all(map(secrets.is_worth_a_look, ["prod", ".hidden", "Deploy.txt", "private.bin"]))
    assert not any(map(secrets.is_worth_a_look, ["keys.py", "notes.txt", "package.json"]))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    if not (shutil.which("openssl") and shutil.which("ssh-keygen")):
        missing("openssl or ssh-keygen is not installed")
    folder = tmp_path_factory.mktemp("keys")
    script = """
        ssh-keygen -q -t ed25519 -N '' -f private-ssh; mv private-ssh.pub public-ssh
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=example.test -keyout private-pem -out public-cert
        openssl rsa -in private-pem -traditional -aes128 -passout pass:test -out private-encrypted
        openssl rsa -in private-pem -traditional -outform DER -out private-der
        openssl pkcs8 -topk8 -in private-pem -passout pass:test -outform DER -out private-encrypted-der
        openssl ecparam -name prime256v1 -genkey -out private-ec
        openssl ec -in private-ec -outform DER -out private-ec-der
        openssl pkcs12 -export -in public-cert -inkey private-pem -passout pass: -out private-p12
        openssl pkcs12 -in private-p12 -passin pass: -nodes -out private-bag
        openssl pkey -in private-pem -pubout -out public-pem
        openssl pkey -in private-pem -pubout -outform DER -out public-der
        openssl x509 -in public-cert -outform DER -out public-cert-der
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["a.pem", "a.key", "anything"])
def test_real_keys(generated, name):
    for kind, content in generated.items():
        assert disguise("", name, content) == (UNREADABLE_KEY if "private" in kind else None), kind


def test_real_keys_saved_in_other_ways(generated):
    pem = generated["private-pem"].decode()
    assert secrets.holds_private_key(pem.replace("\n", "\r\n").encode("utf-16"))
    assert secrets.holds_private_key(json.dumps({"any": pem}).encode())
    assert secrets.holds_private_key(generated["public-cert"] + generated["private-encrypted"])
    assert disguise("", ".env", f"A={pem}B='{pem}'\nC=x".encode()).content == b"A=\nB=\nC=\n"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("a.pem", b"-----BEGIN PRIVATE KEY-----\ncanary\n"),
        ("a.asc", b"-----BEGIN PGP PRIVATE KEY BLOCK-----\n\ncanary\n"),
        ("work", b"PuTTY-User-Key-File-3: ssh-ed25519\n"),
        ("keys.txt", b"# created\nAGE-SECRET-KEY-1CANARY\n"),
        ("master.key", b"0123456789abcdef" * 2),
        ("a.jks", b"canary"),
        ("sa.json", b'{"private_key": "-----BEGIN PRIVATE KEY-----\\ncanary"}'),
        ("credentials.json", b'{"web": {"client_secret": "canary"}}'),
        (".aws/credentials", b"canary"),
        (".netrc", b"canary"),
        (".env", b"A=\n" + b" " * secrets.MAX_BYTES),
        (".npmrc", b" " * (secrets.MAX_BYTES + 1)),
        (".env.swp", b"b0VIM\0\ncanary=1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable(path, content):
    assert disguise(*split(path), content).content is None


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("talk.key", b"PK\x03\x04slides"),
        ("tool", b'HEADER = "-----BEGIN PRIVATE KEY-----"\nfooter\n'),
        ("auth.json", b'{"client_secret": "Your client secret"}'),
        (".ssh/config", b"Host example.test\n"),
        (".npmrc", b"save-exact=true\r\n"),
        (".env", b"A=\n"),
        (".netrc", b""),
    ],
)
def test_shown_as_it_is(path, content):
    assert disguise(*split(path), content) is None


def test_settings_keep_working():
    assert disguise("", ".npmrc", b"a=\xe9\n_auth=x\n") == Disguise(b"a=\xe9\n_auth=\n", "a file with credentials")


@given(
    st.sampled_from([".env", ".npmrc", ".gitconfig", "a.key", "sa.json"]),
    st.binary() | st.text().map(str.encode),
)
def test_any_content_gets_an_answer(name, content):
    disguise("", name, content)


PLAIN_CONFIG = b"""# A comment
[core]
askPass = helper
[remote "a"]
url = git@example.test:a/b
pushurl = ssh://git@example.test/a
[credential]
helper = !gh auth git-credential
[branch "fix#1234567-a-long-name"]
merge = refs/heads/auth
"""


def test_git_config_without_credentials():
    assert disguise_git_config(PLAIN_CONFIG) is None
    assert disguise_git_config(b"[broken") == b""


@pytest.mark.parametrize(
    ("extra", "kept"),
    [
        (
            b'[remote "b"]\nurl = https://a:can\\\nary@example.test/',
            [("remote.b.url", "https://example.test/")],
        ),
        (
            b'[url "https://canary@example.test/"]\ninsteadOf = a:',
            [("url.https://example.test/.insteadof", "a:")],
        ),
        (b'[url "https://canary@example.test/"]', []),
        (b"[http]\nproxy = a:canary@example.test:1", [("http.proxy", "example.test:1")]),
        (b'[http "https://example.test/"]\nextraHeader = AUTHORIZATION: basic canary', []),
        (b'[credential]\nhelper = "!f() { echo password=canary; }; f"', []),
        (b"[github]\ntoken = canary\n[sendemail]\nsmtpPass = canary", []),
        (b"# url = https://canary@example.test", []),
        (b"; ghp_canarycanarycanarycanary", []),
    ],
)
def test_git_config_loses_only_credentials(extra, kept):
    shown = disguise_git_config(PLAIN_CONFIG + extra)
    assert b"canary" not in shown
    assert parse(shown) == parse(PLAIN_CONFIG) + kept
