"""What a sandbox sees of an environment file, in linear time.

The result is built from the keys, and from values that cannot be secrets. Where dialects disagree about the end of a
value, we would rather lose a key than show a piece of the value.
"""

from __future__ import annotations

from collections.abc import Iterator

from kidglove.policy.patterns import name_matches
from kidglove.workspace.redact import WORD_CHARS, closing_quote, is_base64

_ENV_KEY_CHARS = WORD_CHARS | frozenset(".")
_DIRENV_COMMANDS = ("use", "layout", "dotenv", "dotenv_if_exists", "source_up", "watch_file", "PATH_add")
_SECRET_PARTS = (
    *("key", "secret", "token", "pass", "pwd", "auth", "cred", "salt", "seed", "priv", "cert", "sign"),
    *("session", "cookie", "licen", "hash", "nonce"),
)
_SECRET_WORDS = frozenset(
    ("pin", "pw", "psk", "otp", "totp", "code", "cvv", "cvc", "dsn", "pat", "iv", "account", "card")
)
_PLAIN_WORDS = (
    *("true", "false", "yes", "no", "on", "off", "none", "null", "auto", "always", "never", "enabled", "disabled"),
    *("dev", "development", "local", "test", "testing", "staging", "prod", "production"),
    *("trace", "debug", "verbose", "info", "warn", "warning", "error", "fatal"),
    *("json", "text", "http", "https", "utc", "utf-8", "utf8"),
)
_OWN_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0")
_LONGEST_NUMBER = 5  # digits: a port


def env_keys(text: str, revealed: tuple[str, ...] = ()) -> str | None:
    """One `KEY=` line for each variable, or None if the text holds nothing else anyway."""
    shown = list(_shown_env_lines(text, revealed))
    original = [line.strip().removesuffix('""').removesuffix("''") for line in text.split("\n")]
    if "".join("".join(original).split()) == "".join("".join(shown).split()):
        return None
    return "".join(f"{line}\n" for line in shown)


def _is_plain(key: str, value: str) -> bool:
    """A switch, a small number, a usual word or an address on this machine, under a name that suggests no secret."""
    key, value = key.lower().replace("max_tokens", ""), value.lower()
    if any(part in key for part in _SECRET_PARTS) or not _SECRET_WORDS.isdisjoint(key.replace(".", "_").split("_")):
        return False
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    scheme, is_url, place = value.removesuffix("/").removesuffix("/v1").removesuffix("/api").rpartition("://")
    host, colon, port = place.partition(":")
    if host in _OWN_HOSTS:
        return (not colon or _is_number(port)) and (not is_url or scheme in ("http", "https", "ws", "redis"))
    return value in _PLAIN_WORDS or _is_number(value.removeprefix("-").replace(".", "", 1))


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _LONGEST_NUMBER


def _shown_value(key: str, value: str, revealed: tuple[str, ...]) -> str:
    closing = closing_quote(value, 0) + 1 if value.startswith(("'", '"')) else 0
    bare = (value[:closing] + value[closing:].replace("\t#", " #").partition(" #")[0]).rstrip()
    return bare if _is_plain(key, bare) or any(name_matches(each, key) for each in revealed) else ""


def _shown_env_lines(text: str, revealed: tuple[str, ...]) -> Iterator[str]:
    position = 0
    maybe_in_value = False
    while position < len(text):
        line_end = _line_end(text, position)
        line = text[position:line_end].strip()
        if not line or line.startswith("#"):
            position = line_end + 1
            continue
        export, key, value = _split_assignment(line)
        is_key = bool(key) and not _could_be_base64_tail(key, value, maybe_in_value)
        if not is_key and _is_direnv_command(line) and not maybe_in_value:
            yield line
            position = line_end + 1
            continue
        value_start = position + len(text[position:line_end].rstrip()) - len(value)
        position = _value_end(text, value_start, is_assigned=is_key) + 1
        if is_key:
            yield f"{export}{key}=" + (_shown_value(key, value, revealed) if position <= line_end + 1 else "")
        is_stray = not is_key and line not in (")", "fi")
        maybe_in_value = is_stray or (len(value) >= 40 and is_base64(value))


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def _split_assignment(line: str) -> tuple[str, str, str]:
    """The `export ` if any, the key and the value. A line that assigns nothing is all value."""
    export = "export " if line.startswith(("export ", "export\t")) else ""
    for separator in ("=", ": ", ":\t"):
        key, found, value = line[len(export) :].partition(separator)
        key = key.strip()
        if found and (key[:1].isalpha() or key[:1] == "_") and _ENV_KEY_CHARS.issuperset(key):
            return export, key, value.lstrip()
    return "", "", line


def _could_be_base64_tail(key: str, value: str, maybe_in_value: bool) -> bool:
    """The last line of wrapped base64, `c2VjcmV0cw==`, reads as an assignment."""
    if value.rstrip("=\"'\\") or (key.isupper() and "_" in key):
        return False
    if value in ('""', "''"):
        return False
    is_padded_block = not value and len(key) % 4 == 3 and not key.isupper()
    return maybe_in_value or value.startswith("=") or is_padded_block


def _is_direnv_command(line: str) -> bool:
    words = line.split()
    return words[0] in _DIRENV_COMMANDS and all(_ENV_KEY_CHARS.issuperset(word) for word in words)


def _value_end(text: str, start: int, *, is_assigned: bool) -> int:
    """The end of the value's last line, or of the whole text if that cannot be told."""
    line_end = _line_end(text, start)
    first_line = text[start:line_end].rstrip()
    if first_line in ("|", "|-", "|+", ">", ">-", ">+"):  # A YAML block.
        while text.startswith((" ", "\t", "\n"), line_end + 1):
            line_end = _line_end(text, line_end + 1)
        return line_end
    if "<<" in first_line and (not is_assigned or first_line.startswith(("$(", "<<"))):  # A here-document.
        marker = first_line.partition("<<")[2].lstrip("- '\"").split(" ")[0].rstrip("'\")")
        while line_end < len(text):
            line_start, line_end = line_end + 1, _line_end(text, line_end + 1)
            if text[line_start:line_end].strip() == marker:
                break
        return line_end
    is_bracketed = first_line.startswith(("$(", '{"', "[{", '["')) or first_line in ("{", "[", "(")
    return _scan_value(text, start, is_bracketed=is_bracketed)


def _scan_value(text: str, start: int, *, is_bracketed: bool) -> int:
    position = start
    depth = 0
    while position < len(text):
        char = text[position]
        if char == "\n" and depth <= 0:
            return position
        if char == "\\":
            position += 1
        elif char in "\"'`":
            position = _skip_quoted(text, position, starts_value=position == start)
        elif char == "#" and depth <= 0 and text[position - 1] in " \t":
            return _line_end(text, position)
        elif char == "-" and text.startswith("-----BEGIN", position):
            position = text.find("-----END", position)
            if position < 0:
                break
        elif is_bracketed:
            depth += (char in "([{") - (char in ")]}")
        position += 1
    return len(text)


def _skip_quoted(text: str, opening: int, *, starts_value: bool) -> int:
    closing = closing_quote(text, opening)
    inside = text[opening + 1 : closing]
    if closing < len(text) and "\n" not in inside:
        return closing
    closes_cleanly = closing < len(text) and text[closing + 1 : closing + 2] in " \t\n,;)]}"
    if not closes_cleanly:
        # Inside a value it was a mere apostrophe. At the start, we have lost track of what is quoted.
        return len(text) if starts_value else opening
    if not starts_value and inside.rstrip(" \t").endswith(("=", ":")):  # It may as well open the next value.
        return len(text)
    if text[opening] == "'" and "\\'" in inside:  # An escape to dotenv, the end of the string to a shell.
        return len(text)
    return closing
