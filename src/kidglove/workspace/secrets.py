"""Which files in a project hold secrets, and what a sandbox sees in their place."""

from __future__ import annotations

from kidglove.record import Record
from kidglove.text import decode_file
from kidglove.workspace import redact

MAX_BYTES = 1 << 20


class Disguise(Record):
    content: bytes | None  # None: the file cannot be read at all.
    what: str


UNREADABLE_KEY = Disguise(None, "a private key")
_UNREADABLE_ENV = Disguise(None, "an environment file")
_UNREADABLE_CREDENTIALS = Disguise(None, "a file with credentials")

# What a name says about a file. Plain strings, since importing enum would slow every start.
_ENV = "environment"
_CREDENTIALS = "nothing but credentials"
_SETTINGS = "settings, perhaps with credentials"
_GIT_SETTINGS = "git settings, perhaps with credentials"
_DOCUMENT = "an agent's settings in JSON or TOML, perhaps with credentials"
_XML = "settings in XML, perhaps with credentials"
_JSON = "JSON, perhaps with credentials"
_KEY = "a private key, unless plainly public"
_KEY_IF_SMALL = "a key if small, else a document"
_MAYBE_KEY = "a private key only if it looks like one"


def _each(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_KIND_BY_NAME = {
    **_each(_ENV, ".flaskenv .dev.vars"),
    **_each(_CREDENTIALS, ".netrc _netrc .git-credentials .pgpass pgpass.conf .vault-token .dockercfg"),
    **_each(_CREDENTIALS, ".s3cfg .boto .mylogin.cnf .authinfo kubeconfig credentials.tfrc.json"),
    **_each(_SETTINGS, ".npmrc npmrc .yarnrc .yarnrc.yml bunfig.toml .bunfig.toml .gemrc .terraformrc"),
    **_each(_SETTINGS, ".pypirc pip.conf pip.ini .condarc condarc .mambarc uv.toml .my.cnf .pg_service.conf"),
    **_each(_CREDENTIALS, ".credentials.json oauth_creds.json mcp-auth.json mcp-oauth-tokens.json kaggle.json"),
    **_each(_CREDENTIALS, "access_tokens.db msal_token_cache.json firebase-tools.json rclone.conf stored_tokens"),
    **_each(_SETTINGS, ".aider.conf.yml .databrickscfg .sentryclirc .modal.toml ngrok.yml gradle.properties"),
    **_each(_DOCUMENT, ".mcp.json mcp.json mcp_config.json mcp-config.json mcp_settings.json cline_mcp_settings.json"),
    **_each(_DOCUMENT, "claude_desktop_config.json opencode.json opencode.jsonc crush.json .crush.json"),
    **_each(_XML, "nuget.config"),
    **_each(_GIT_SETTINGS, ".gitconfig gitconfig .gitconfig.local"),
    **_each(_MAYBE_KEY, "keys.txt key.txt"),  # age
}
_KIND_BY_EXTENSION = {
    **_each(_KEY, "ppk p12 pfx jks jceks keystore agekey"),
    **_each(_KEY_IF_SMALL, "key"),
    **_each(_MAYBE_KEY, "pem der p8 pk8 asc gpg pgp jwk"),
    **_each(_CREDENTIALS, "kubeconfig"),
}
_KIND_BY_FOLDER = {
    ".aws": {"credentials": _CREDENTIALS, "config": _SETTINGS},
    ".cargo": _each(_CREDENTIALS, "credentials credentials.toml") | _each(_SETTINGS, "config config.toml"),
    ".docker": {"config.json": _CREDENTIALS},
    ".gem": {"credentials": _CREDENTIALS},
    ".kube": {"config": _CREDENTIALS},
    "gh": {"hosts.yml": _SETTINGS},
    "pypoetry": {"auth.toml": _CREDENTIALS},
    **dict.fromkeys(
        (".claude", ".gemini", ".qwen", ".zed", "zed"), _each(_DOCUMENT, "settings.json settings.local.json")
    ),
    **{
        name: {"auth.json": _CREDENTIALS}
        for name in ("opencode", "composer", ".composer", "containers", "com.vercel.cli")
    },
    ".codex": {"auth.json": _CREDENTIALS, "config.toml": _DOCUMENT},
    ".continue": {"config.json": _DOCUMENT, "config.yaml": _SETTINGS},
    ".copilot": {"config.json": _CREDENTIALS},
    "github-copilot": _each(_CREDENTIALS, "hosts.json apps.json"),
    "amp": {"secrets.json": _CREDENTIALS, "settings.json": _DOCUMENT},
    "goose": {"secrets.yaml": _CREDENTIALS},
    "io.datasette.llm": {"keys.json": _CREDENTIALS},
    **{name: {"token": _CREDENTIALS} for name in ("huggingface", ".huggingface")},
    "gcloud": {"credentials.db": _CREDENTIALS},
    ".pulumi": {"credentials.json": _CREDENTIALS},
    **{name: _each(_SETTINGS, "config.yml config.yaml") for name in ("glab-cli", "doctl", ".fly")},
    "stripe": {"config.toml": _SETTINGS},
    ".config": {"hub": _SETTINGS},
    ".m2": {"settings.xml": _XML, "settings-security.xml": _CREDENTIALS},
}
_CLAUDES_STATE = ".claude.json"  # and its numbered backups
_EXPORTED_VARIABLES = "shell_snapshots"  # Codex's folder of scripts that set every variable of its shell
_SSH_KEY_NAMES = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "ssh_host_")
_SSH_PUBLIC_NAMES = ("config", "known_hosts", "authorized_keys", "allowed_signers")
_JSON_HINTS = ("key", "secret", "cred", "account", "adminsdk", "token", "auth", "gcp", "-sa.", "_sa.")
_KEY_HINTS = ("key", "secret", "priv", "cred", "cert", "deploy", "ssh", "rsa", "ed25519", "identity", "sign")
_BACKUP_ENDINGS = (".bak", ".backup", ".old", ".orig", ".save", ".swp", "~", "#")
_TEMPLATE_WORDS = _set("example examples sample template tmpl tpl dist schema")
_SOURCE_EXTENSIONS = _set(
    "py pyi pyc js mjs cjs jsx ts mts cts tsx map go rs c h cc cpp hpp cs java class kt scala swift rb "
    "ex exs lua dart vue svelte html css scss md mdx rst svg png jpg gif o so"
)


def is_suspect(folder_name: str, name: str) -> bool:
    """Whether, by its name alone, the file must be examined at each start."""
    return _kind(folder_name, name) is not None


def is_worth_a_look(name: str) -> bool:
    """Whether a file that is no suspect could still be a private key."""
    name = name.lower()
    stem, _, extension = name.rpartition(".")
    return not stem or (extension not in _SOURCE_EXTENSIONS and any(hint in name for hint in _KEY_HINTS))


def may_gain_secrets(folder_name: str, name: str) -> bool:
    """Whether a person is likely to type a secret into it, though it has none now."""
    return _kind(folder_name, name) in (_ENV, _SETTINGS, _GIT_SETTINGS)


def is_source(name: str) -> bool:
    return name.lower().rpartition(".")[2] in _SOURCE_EXTENSIONS and "." in name


# For the supervisor's tables. Each matches all that its function above does, and some more.
SUSPECT_GLOBS = (
    *_KIND_BY_NAME,
    *{name for names in _KIND_BY_FOLDER.values() for name in names},
    *(f"*.{extension}" for extension in _KIND_BY_EXTENSION),
    *(f"*{ending}" for ending in _BACKUP_ENDINGS),
    *(f"{start}*" for start in _SSH_KEY_NAMES),
    *(f"*{hint}*json" for hint in _JSON_HINTS),
    *(".env*", "*.env", "sa.json", f"{_CLAUDES_STATE}*"),
)
SUSPECT_FOLDERS = (".ssh", _EXPORTED_VARIABLES)
WORTH_A_LOOK_GLOBS = ("", *(f"*{hint}*" for hint in _KEY_HINTS))


def _kind(folder_name: str, name: str) -> str | None:
    folder_name, name = folder_name.casefold(), name.casefold()
    if name.endswith(_BACKUP_ENDINGS):
        name = name.strip("#~")
        if name.endswith(_BACKUP_ENDINGS):
            name = name.rpartition(".")[0]
    kind = _KIND_BY_NAME.get(name)
    if kind is None and folder_name in _KIND_BY_FOLDER:
        kind = _KIND_BY_FOLDER[folder_name].get(name)
    if kind is not None:
        return kind
    if name.startswith(_CLAUDES_STATE) or folder_name == _EXPORTED_VARIABLES:
        return _CREDENTIALS if folder_name == _EXPORTED_VARIABLES else _DOCUMENT
    stem, dot, extension = name.rpartition(".")
    if dot and extension in _SOURCE_EXTENSIONS:
        return None
    if name.startswith(".env") or name.endswith(".env"):
        return None if _is_public_env(name) else _ENV
    if extension == "pub":
        return None
    if folder_name == ".ssh":
        return _MAYBE_KEY if name.startswith(_SSH_PUBLIC_NAMES) else _KEY
    if name.startswith(_SSH_KEY_NAMES) and (not dot or name.startswith("id_")):
        return _KEY
    if extension == "json":
        return _JSON if stem == "sa" or any(hint in name for hint in _JSON_HINTS) else None
    return _KIND_BY_EXTENSION.get(extension) if dot else None


def _is_public_env(name: str) -> bool:
    # Only the last word counts: .env.example.test holds the real values for a host.
    last_word = name.removesuffix(".env").replace("-", ".").replace("_", ".").rpartition(".")[2]
    return last_word in _TEMPLATE_WORDS or name == "go.env"  # Part of every Go toolchain.


def disguise(folder_name: str, name: str, content: bytes, revealed: tuple[str, ...] = ()) -> Disguise | None:
    """What to show in place of the file, or None to show it as it is.

    Content longer than MAX_BYTES is taken to be only the start of the file. An environment file keeps the values of the
    `revealed` keys.
    """
    if not content.strip() and len(content) <= MAX_BYTES:
        return None
    kind = _kind(folder_name, name)
    if kind == _CREDENTIALS:
        return _UNREADABLE_CREDENTIALS
    if kind in (_ENV, _SETTINGS, _GIT_SETTINGS, _DOCUMENT, _XML):
        return _redacted(kind, name, content, revealed)
    if holds_private_key(content):
        return UNREADABLE_KEY
    if kind == _JSON and _holds_json_credentials(decode_file(content, "replace")):
        return _UNREADABLE_CREDENTIALS
    is_key_by_name = kind == _KEY or (kind == _KEY_IF_SMALL and len(content) <= _LARGEST_OPAQUE_KEY)
    return UNREADABLE_KEY if is_key_by_name and not _is_plainly_public(content) else None


def disguise_git_config(content: bytes) -> bytes | None:
    """A repository's settings without their credentials, or None if they have none."""
    if len(content) > MAX_BYTES:
        return b""
    try:
        return redact.git_config_without_secrets(content)
    except ValueError:
        return b""


def _redacted(kind: str, name: str, content: bytes, revealed: tuple[str, ...]) -> Disguise | None:
    unreadable = _UNREADABLE_ENV if kind == _ENV else _UNREADABLE_CREDENTIALS
    try:
        text = decode_file(content, "surrogateescape")  # so that `redact.encode` restores bytes that are not UTF-8
    except UnicodeDecodeError:
        return unreadable
    is_binary = "\0" in text or (b"\0" in content and not text[:2].isascii())
    if len(content) > MAX_BYTES or is_binary:  # There is no telling where values are.
        return unreadable
    if kind == _GIT_SETTINGS:
        shown = disguise_git_config(content)
    elif kind == _ENV:
        from kidglove.workspace.env_files import env_keys

        shown = _encoded(env_keys(text, revealed))
    elif kind == _DOCUMENT:
        from kidglove.workspace import documents

        try:
            shown = documents.shown(name, content)
        except ValueError:
            return unreadable
    elif kind == _XML:
        shown = _encoded(redact.xml_without_secrets(text))
    else:
        shown = _encoded(redact.settings_without_secrets(text))
    if holds_private_key(content if shown is None else shown):
        return unreadable
    return None if shown is None else Disguise(shown, unreadable.what)


def _encoded(text: str | None) -> bytes | None:
    return None if text is None else redact.encode(text)


# Recognising keys by their content

_LARGEST_OPAQUE_KEY = 16 << 10
_PRIVATE_LABELS = ("PRIVATE KEY", "PRIVATE KEY BLOCK", "SECRET KEY BLOCK", "OpenVPN Static key V1")
_PUBLIC_STARTS = ("ssh-", "ecdsa-", "sk-ssh-", "sk-ecdsa-", "age1", "---- BEGIN SSH2 PUBLIC KEY")
_JSON_SECRET_FIELDS = (
    *("private_key", "client_secret", "clientSecret", "refresh_token", "access_token"),
    *("refreshToken", "accessToken", "oauth_token", "OPENAI_API_KEY"),
)
_JAVA_KEYSTORE_MAGIC = (b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce")
_ZIP_MAGIC = b"PK\x03\x04"
# DER object identifiers, or their first bytes.
_SUN_KEY_PROTECTOR = bytes.fromhex("2b060104012a02")
_PKCS5_ENCRYPTION = bytes.fromhex("2a864886f70d0105")
_PKCS12_ENCRYPTION = bytes.fromhex("2a864886f70d010c01")
_PKCS12_KEY_BAGS = (bytes.fromhex("2a864886f70d010c0a0101"), bytes.fromhex("2a864886f70d010c0a0102"))
_PGP_SECRET_KEY, _PGP_PUBLIC_KEY = 5, 6
# What `holds_private_key` accepts starts with one of the first, or has one of the second in it.
KEY_STARTS = (*(bytes([first]) for first in b"\x30\x94\x95\xc5\xfe\xff\xce"), b"\0\0\xfe\xff")
KEY_SIGNS = (b"-----BEGIN", b"PuTTY-User-Key-File-", b"SSH2 ENCRYPTED", b"AGE-SECRET-KEY-1", b'"kty"')


def holds_private_key(content: bytes) -> bool:
    if _is_der_private_key(content) or _pgp_key_packet(content) == _PGP_SECRET_KEY:
        return True
    if content.startswith(_JAVA_KEYSTORE_MAGIC):
        return _SUN_KEY_PROTECTOR in content  # Without it, a store of trusted certificates.
    text = decode_file(content, "replace").lstrip()
    return (
        text.startswith(("PuTTY-User-Key-File-", "---- BEGIN SSH2 ENCRYPTED PRIVATE KEY", "AGE-SECRET-KEY-1"))
        or "\nAGE-SECRET-KEY-1" in text
        or _holds_pem_private_key(text)
        or (text.startswith("{") and _holds_json_private_key(text))
    )


def _holds_pem_private_key(text: str) -> bool:
    before, *blocks = text.split("-----BEGIN ")
    starts_file = not before
    for block in blocks:
        label, _, body = block.partition("-----")
        if label.endswith(_PRIVATE_LABELS) and (starts_file or _is_pem_body(body)):
            return True
        starts_file = False
    return False


def _is_pem_body(body: str) -> bool:
    """Whether key material follows a header, as it does not where code merely mentions one."""
    rest_of_line, newline, following = body.partition("\n")
    if newline and not rest_of_line.strip():
        line = following.lstrip().partition("\n")[0].rstrip()
        return redact.is_base64(line) or line.startswith(("Proc-Type:", "Version:", "Comment:", "#"))
    # Folded into one line, as in JSON.
    start = body[:80].replace("\\r", "").replace("\\n", "").lstrip()[:40]
    return len(start) == 40 and redact.is_base64(start)


def _holds_json_private_key(text: str) -> bool:
    is_private_jwk = bool(_json_strings(text, "kty") and _json_strings(text, "d"))
    return is_private_jwk or any(value.startswith("-----BEGIN") for value in _json_strings(text, "private_key"))


def _holds_json_credentials(text: str) -> bool:
    # Translation files have the same fields, but their values are phrases.
    values = (value for field in _JSON_SECRET_FIELDS for value in _json_strings(text, field))
    return any(value and value.isascii() and " " not in value for value in values)


def _json_strings(text: str, field: str) -> list[str]:
    """The field's string values at any depth. No JSON parser, which would refuse a file cut short."""
    pieces = (piece.split('"', 2) for piece in text.split(f'"{field}"')[1:])
    return [piece[1] for piece in pieces if len(piece) > 1 and piece[0].strip() == ":"]


def _der_sequence(content: bytes) -> bytes:
    """What follows the header of a DER sequence; empty for anything else."""
    if len(content) < 2 or content[0] != 0x30 or content[1] > 0x84:
        return b""
    return content[2 + max(0, content[1] - 0x80) :]


def _is_der_private_key(content: bytes) -> bool:
    body = _der_sequence(content)
    if body.startswith((b"\x02\x01\x00", b"\x02\x01\x01")):  # The version in PKCS #1, PKCS #8 and SEC 1.
        return body[3:4] in (b"\x02", b"\x04", b"\x30")
    if body.startswith(b"\x02\x01\x03"):
        return any(bag in body for bag in _PKCS12_KEY_BAGS)
    return _der_sequence(body)[2:].startswith((_PKCS5_ENCRYPTION, _PKCS12_ENCRYPTION))


def _pgp_key_packet(content: bytes) -> int | None:
    """The type of the first packet, if that is a binary OpenPGP key."""
    if len(content) < 16 or content[0] not in b"\x94\x95\x98\x99\xc5\xc6":
        return None
    if content[0] >= 0xC0:
        packet_type, body = content[0] & 0x3F, content[2 + (content[1] >= 192) :]
    else:
        packet_type, body = content[0] >> 2 & 0x0F, content[2 + (content[0] & 1) :]
    version, algorithm = body[0], body[5]
    return packet_type if version in (4, 5, 6) and algorithm in (1, 17, 19, 22, 27, 28) else None


def _is_plainly_public(content: bytes) -> bool:
    """A public key, a certificate, or a Keynote presentation, which shares the extension .key."""
    if content.startswith(_ZIP_MAGIC) or _pgp_key_packet(content) == _PGP_PUBLIC_KEY:
        return True
    if _der_sequence(_der_sequence(content)).startswith((b"\x06", b"\xa0\x03")):  # Algorithm or version.
        return True
    text = decode_file(content, "replace").lstrip()
    labels = [block.partition("-----")[0] for block in text.split("-----BEGIN ")[1:]]
    if labels:
        return all("PUBLIC KEY" in label or "CERTIFICATE" in label for label in labels)
    return text.startswith(_PUBLIC_STARTS)
