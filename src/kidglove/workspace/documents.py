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
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = re.compile(rf"({_STRING})|//[^\n]*+|/\*(?:[^*]|\*(?!/))*+(?:\*/)?")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_PAIR = re.compile(r'([\w-]++)"?\s*+[:=]\s*+"([^"\n]*+)')
_REFERENCE = re.compile(r"(\w++ )?(\$\w++|\$\{[\w:]++\}|\{(env|file):[^}]++\})")
_WORD = re.compile(r"(?<!sha256:)(?<![A-Za-z0-9])[A-Za-z0-9]{20,}+")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]++)(=|: ?)((?:[A-Za-z]++ )?[^\s\"']++)")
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
    pairs = _PAIR.findall(content.replace(b"\0", b"").decode(errors="replace"))  # which finds those in comments too
    has_secret_pair = any(_text(key, value, is_free=False) != value for key, value in pairs)
    try:
        document = parse(name, content)
    except ValueError:
        if has_secret_pair or any(_text(key, value, is_free=True) != value for key, value in pairs):
            raise
        return None
    clean = without_secrets(document)
    return render(name, clean) if clean != document or has_secret_pair else None


def without_secrets(value: Any, name: str = "", *, is_free: bool = False) -> Any:
    """`is_free`: it lies where people put secrets under names of their own."""
    if isinstance(value, dict):
        is_free |= name in (*VARIABLE_TABLES, *HEADER_TABLES, *_SERVER_TABLES)
        return {key: without_secrets(each, key, is_free=is_free) for key, each in value.items()}
    if isinstance(value, list):  # An argument may be named by the one before it.
        flags = (each if isinstance(each, str) and each.startswith("--") and "=" not in each else "" for each in value)
        names = (flag or name for flag in ("", *flags))
        return [without_secrets(each, flag, is_free=is_free) for each, flag in zip(value, names, strict=False)]
    return _text(name, value, is_free=is_free) if isinstance(value, str) else value


def _text(name: str, text: str, *, is_free: bool) -> str:
    def is_secret(key: str, value: str) -> bool:
        is_named = redact.is_secret_name(key) or (is_free and redact.is_key_name(key))
        return is_named and not (_REFERENCE.fullmatch(value) or value.lower() in ("true", "false"))

    if is_secret(name, text) and not text.startswith("--"):
        return ""
    text = redact.without_known_tokens(redact.without_url_secrets(text))
    text = _ASSIGNMENT.sub(lambda m: m[1] + m[2] if is_secret(m[1], m[3]) and m[3] != "*)" else m[0], text)
    if is_free and not text.startswith(("/", "~/", "./")):
        text = _WORD.sub(lambda match: "" if _is_random(match[0]) else match[0], text)
    return text


def _is_random(word: str) -> bool:
    return any(map(str.isdigit, word)) and any(map(str.isalpha, word))
