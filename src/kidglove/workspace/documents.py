"""Settings in JSON or TOML, as agents keep them: reading them, writing them, and taking their secrets out. Pure."""

from __future__ import annotations

import json
import re
from datetime import date, time
from typing import Any

from kidglove.policy.toml import parse_toml, text_of
from kidglove.workspace import redact

Document = dict[str, Any]

DEEPEST = 100
_LONGEST_SEARCHED = 8 << 10  # A longer string is no command line, and would take quadratic time.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = re.compile(rf"({_STRING})|//[^\n]*+|/\*(?:[^*]|\*(?!/))*+(?:\*/)?")
_COMMENT = re.compile(r"(?:^|\s)(?://|/\*|#)([^\n]*+)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_PAIR = re.compile(r'([\w-]++)"?\s*+[:=]\s*+"([^"\n]*+)')
_REFERENCE = re.compile(r"(\w++ )?(\$\w++|\$\{[\w:]++\}|\{(env|file):[^}]++\})")
_WORD = re.compile(r"(?<!sha256:)(?<![A-Za-z0-9@])[A-Za-z0-9]{20,}+")
# A name, what follows it, and a value: as a variable, a header, a flag, or JSON within a string.
_NAMED = re.compile(r"""(?<![\w-])(?=([\w-]++)(["']?(?:=|: ?)["']?| )((?:(?i:bearer|basic|token) )?[^\s"';&)]++))""")
_CURLS_LOGIN = re.compile(r"""(?<!\S)((?:-u|--user) ["']?[^\s:"']++:)(?!\$)[^\s"']++""")
_RULE_LISTS = ("deny", "ask")  # A rule that has lost a word no longer matches.
# In these tables any name can be a secret's, and beneath those any word can be one.
VARIABLE_TABLES, HEADER_TABLES = ("env", "environment", "set"), ("headers", "http_headers")
_SERVER_TABLES = ("mcpServers", "mcp_servers", "mcp", "servers", "context_servers")


def parse(name: str, content: bytes) -> Document:
    """JSON may have comments and a last comma. Raises ValueError, which quotes nothing."""
    if name.lower().endswith(".toml"):
        document: object = parse_toml(content)
    else:
        text = _JSON_COMMENT.sub(lambda match: match[1] or " ", text_of(content))
        try:
            document = json.loads(_LAST_COMMA.sub(lambda match: match[1] or " ", text).strip() or "{}")
        except RecursionError:
            document = None
    if not isinstance(document, dict) or _is_too_deep(document, 0):
        raise ValueError(f"expected a table of settings, at most {DEEPEST} levels deep")
    return document


def _is_too_deep(value: object, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > DEEPEST or any(_is_too_deep(each, depth + 1) for each in inner)


def render(name: str, document: Document) -> bytes:
    text = _toml_table(document, ()) if name.lower().endswith(".toml") else json.dumps(document, indent=2) + "\n"
    return redact.encode(text)


def _toml_table(table: Document, path: tuple[str, ...]) -> str:
    lines = [f"\n[{'.'.join(map(_toml_key, path))}]\n"] * bool(path)
    lines += [f"{_toml_key(key)} = {_toml_value(value)}\n" for key, value in table.items() if type(value) is not dict]
    return "".join(lines + [_toml_table(value, (*path, key)) for key, value in table.items() if type(value) is dict])


def _toml_key(key: str) -> str:
    return key if key and redact.WORD_CHARS.issuperset(key) else _toml_value(key)


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml_key(key)} = {_toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, float | date | time):
        return str(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def shown(name: str, content: bytes) -> bytes | None:
    """The file without its secrets, or None if it has none. Raises ValueError if it has some and is malformed."""
    text = content.replace(b"\0", b"").decode(errors="replace")
    pairs = _PAIR.findall(text)
    comments = " ".join(_COMMENT.findall(text))
    has_secret_comment = without_secrets_in_text(comments) != comments
    try:
        document = parse(name, content)
    except ValueError:
        if has_secret_comment or any(_text(key, value, is_free=True) != value for key, value in pairs):
            raise
        return None
    clean = without_secrets(document)
    return render(name, clean) if clean != document or has_secret_comment else None


def without_secrets(value: Any, name: str = "", *, is_free: bool = False) -> Any:
    """`is_free`: it lies where people put secrets under names of their own."""
    if name == "env_http_headers":  # Its values are the names of variables.
        return value
    if isinstance(value, dict):
        is_free |= name in (*VARIABLE_TABLES, *HEADER_TABLES, *_SERVER_TABLES)
        return {key: without_secrets(each, key, is_free=is_free) for key, each in value.items()}
    if isinstance(value, list):  # An argument may be named by the one before it.
        flags = (each if isinstance(each, str) and each.startswith("--") and "=" not in each else "" for each in value)
        names = (flag or name for flag in ("", *flags))
        return [without_secrets(each, flag, is_free=is_free) for each, flag in zip(value, names, strict=False)]
    return _text(name, value, is_free=is_free) if isinstance(value, str) else value


def _is_secret(name: str, value: str, *, is_free: bool) -> bool:
    is_named = redact.is_secret_name(name) or (is_free and redact.is_key_name(name))
    is_code = value.startswith(("$", "--", "`")) or "*" in value or value.lower() in ("true", "false")
    return is_named and not (is_code or _REFERENCE.fullmatch(value))


def _text(name: str, text: str, *, is_free: bool) -> str:
    if _is_secret(
        name, text if _REFERENCE.fullmatch(text) else text.replace("*", "x").replace("$", "x"), is_free=is_free
    ):
        return ""
    if name in _RULE_LISTS:
        return without_known_secrets(text)
    text = without_secrets_in_text(text, is_free=is_free)
    if is_free and not text.startswith(("/", "~/", "./")):
        text = _WORD.sub(lambda match: "" if _is_random(match[0]) else match[0], text)
    return text


def without_known_secrets(text: str) -> str:
    """Only what is one by its form, so that code and prose keep their meaning."""
    return redact.without_known_tokens(redact.without_url_secrets(text))


def without_secrets_in_text(text: str, *, is_free: bool = False) -> str:
    """Of a command line."""
    text, pieces, done = _CURLS_LOGIN.sub(r"\1", without_known_secrets(text)), [], 0
    for match in _NAMED.finditer(text) if len(text) <= _LONGEST_SEARCHED else ():
        is_given = match[2] != " " or match[1].startswith("--")
        if match.start() >= done and is_given and _is_secret(match[1], match[3], is_free=is_free):
            pieces.append(text[done : match.start(3)])
            done = match.end(3)
    return "".join(pieces) + text[done:]


def _is_random(word: str) -> bool:
    return any(map(str.isdigit, word)) and any(map(str.isalpha, word))
