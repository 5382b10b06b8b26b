"""Readers for [credentials.NAME] and [mcp.NAME], whose commands and secrets stay outside the sandbox.

No message here shows a value, a command or a variable: any of them may hold a secret, pasted by mistake.
"""

from __future__ import annotations

from kidglove.policy import values
from kidglove.policy.hosts import SCHEME_PORTS, WEB_PORTS, Credential, Rule, authority, is_loopback, split_authority
from kidglove.policy.layering import LONGEST_TOOL_NAME, McpServer, check_distinct
from kidglove.policy.network_values import host_rule, is_preset
from kidglove.policy.paths import absolute
from kidglove.policy.values import Origin
from kidglove.text import excerpt, fold

_SOURCES = ("from_env", "from_file", "from_command")
_PUNCTUATION_IN_TOKENS = "!#$%&'*+-.^_`|~"
# These say where a request goes or where it ends.
_RESERVED_HEADERS = (
    *("host", "content-length", "transfer-encoding", "connection", "keep-alive", "upgrade"),
    *("te", "trailer", "expect", "proxy-connection", "proxy-authorization"),
)

MOST_SERVERS = 64
_LONGEST_NAME = 64


# [credentials.NAME]


def credentials(value: object, origin: Origin) -> tuple[Credential, ...]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise ValueError('expected a table for each variable, such as [credentials.API_KEY] with hosts = ["HOST"]')
    values.check_count(len(value))
    found = []
    for written, table in value.items():
        name = _variable(written, origin)
        try:
            found.append(_credential(name, table, origin))
        except ValueError as problem:
            raise ValueError(f"{excerpt(name)}: {problem}") from None
    return tuple(found)


def _credential(name: str, table: dict[object, object], origin: Origin) -> Credential:
    stated = values.read_fields(values.fields(table, *_CREDENTIAL_READERS), _CREDENTIAL_READERS, origin)
    if not stated.get("hosts"):
        raise ValueError('say where the real value may go, as in hosts = ["api.example.test"]')
    sources = [key for key in _SOURCES if key in stated]
    if len(sources) > 1:
        raise ValueError(f"{' and '.join(sources)} each give the value: keep one")
    if not sources:
        stated["from_env"] = name
    if "header" in stated and "basic_user" in stated:
        raise ValueError("header and basic_user each say how to send the value: keep one")
    credential = Credential(name, **stated)
    for variable, url in credential.base_urls:
        if variable == name:
            raise ValueError("base_urls: the credential's own variable holds its placeholder: name another")
        if not credential.is_for(*split_authority(url.split("/")[2], None)):
            raise ValueError(f"base_urls: {excerpt(variable)}: its host and port are not in hosts: add them")
    return credential


def _host(text: str, _origin: Origin) -> Rule:
    rule = None if is_preset(text) else host_rule(text, WEB_PORTS)
    if rule is None or rule.host == "*" or "/" in rule.host:
        raise ValueError('a secret cannot go to "*", a range or a preset: name each host, or "*.example.test"')
    return rule


def _variable(value: object, _origin: Origin) -> str:
    name = values.string(value)
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("expected the name of a variable, such as API_KEY, and not its value")
    return name


def _file(value: object, origin: Origin) -> str:
    return absolute(values.string(value), origin.folder)


def _source_command(value: object, _origin: Origin) -> tuple[str, ...]:
    if not isinstance(value, str | list | tuple):
        raise ValueError(f"expected a command, as a string or a list of arguments, not {values.kind_of(value)}")
    words = tuple(values.string(word) for word in ([value] if isinstance(value, str) else value))
    if not words or not words[0].strip():
        raise ValueError("the command is empty: give one that prints the value")
    if isinstance(value, str) and "\N{NO-BREAK SPACE}" in value:
        raise ValueError("the command has a no-break space, which a shell takes for a letter: retype it")
    return ("/bin/sh", "-c", *words) if isinstance(value, str) else words


def _header(value: object, _origin: Origin) -> tuple[str, str]:
    name, _, template = (part.strip(" ") for part in values.string(value).partition(":"))
    if not (name + template).isascii():
        raise ValueError("a header can hold only ASCII: retype any accents, symbols or no-break spaces")
    is_token = name and all(char.isalnum() or char in _PUNCTUATION_IN_TOKENS for char in name)
    if not (is_token and template.isprintable() and template.count("{}") == 1):
        raise ValueError('expected one line with one {} where the value goes, such as "Authorization: Bearer {}"')
    if name.lower() in _RESERVED_HEADERS:
        raise ValueError(f"{name} routes or frames a request, so it cannot carry a secret: choose another header")
    return name, template


def _basic_user(value: object, _origin: Origin) -> str:
    user = values.string(value)
    if not user or ":" in user or not user.isprintable():
        raise ValueError('expected a user name alone, without a colon or password, such as "x-access-token"')
    return user


def _base_urls(value: object, origin: Origin) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, dict):
        raise ValueError('expected a table such as { API_BASE_URL = "https://api.example.test/v1" }')
    values.check_count(len(value))
    return tuple((_variable(name, origin), _base_url(values.string(url).strip())) for name, url in value.items())


def _base_url(text: str) -> str:
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    place, slash, path = rest.partition("/")
    if scheme not in SCHEME_PORTS or "@" in place or any(mark in rest for mark in "?#\\ "):
        raise ValueError("expected https://HOST[:PORT][/PATH], without a user, password or query")
    if not (path.isascii() and path.isprintable()) or {".", ".."} & set(path.split("/")):
        raise ValueError("write the URL's path in percent-encoded ASCII, without . or .. as a part")
    host, port = split_authority(place, SCHEME_PORTS[scheme])
    if scheme == "http" and not is_loopback(host):
        raise ValueError("http would send the secret unencrypted, so it is only for loopback: use https")
    return f"{scheme}://{authority(host, port)}{slash}{path}".rstrip("/")


def _other_keys(value: object, _origin: Origin) -> str:
    if not isinstance(value, str) or fold(value) not in ("refuse", "allow"):
        raise ValueError('expected "refuse" or "allow"')
    return fold(value)


_CREDENTIAL_READERS: dict[str, values.Reader] = {
    "hosts": values.list_of(_host),
    "from_env": _variable,
    "from_file": _file,
    "from_command": _source_command,
    "header": _header,
    "basic_user": _basic_user,
    "base_urls": _base_urls,
    "other_keys": _other_keys,
}


# [mcp.NAME]


def servers(value: object, origin: Origin) -> tuple[McpServer, ...]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise ValueError("expected a table for each server, such as [mcp.github] with a command and tools")
    if len(value) > MOST_SERVERS:
        raise ValueError(f"has {len(value):,} servers, and the most allowed is {MOST_SERVERS}")
    found = []
    for written, table in value.items():
        name = _server_name(written)
        try:
            found.append(_server(name, table, origin))
        except ValueError as problem:
            raise ValueError(f"{name}: {problem}") from None
    check_distinct(tuple(found))
    return tuple(found)


def _server_name(value: object) -> str:
    name = values.string(value)
    if not (_is_word(name, "-_") and len(name) <= _LONGEST_NAME):
        raise ValueError(f'"{excerpt(name)}": a name is up to {_LONGEST_NAME} ASCII letters, digits, - and _')
    return name.lower()


def _server(name: str, table: dict[object, object], origin: Origin) -> McpServer:
    stated = {"env": ()} | values.read_fields(values.fields(table, *_SERVER_READERS), _SERVER_READERS, origin)
    if "command" not in stated:
        raise ValueError('say how to start it, as in command = ["github-mcp-server", "stdio"]')
    if "tools" not in stated:
        raise ValueError('list the tools that the sandbox may call, as in tools = ["get_issue", "list_*"]')
    return McpServer(name, **stated)


def _server_command(value: object, origin: Origin) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f'expected a list of arguments such as ["server", "stdio"], not {values.kind_of(value)}')
    values.check_count(len(value))
    words = [values.string(word) for word in value]
    if not words or not words[0].strip():
        raise ValueError("the command is empty: name the server's program")
    if "/" in words[0]:
        words[0] = absolute(words[0], origin.folder)
    return tuple(words)


def _passed_variable(name: str, _origin: Origin) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("expected the names of variables, such as GITHUB_TOKEN, without values or wildcards")
    return name


def _tool(pattern: str, _origin: Origin) -> str:
    if not (_is_word(pattern, "-_./:*") and len(pattern) <= LONGEST_TOOL_NAME):
        raise ValueError(f'"{excerpt(pattern)}": expected one tool\'s name, in which only * is a wildcard')
    return pattern


def _is_word(text: str, punctuation: str) -> bool:
    return bool(text) and text.isascii() and all(char.isalnum() or char in punctuation for char in text)


_SERVER_READERS: dict[str, values.Reader] = {
    "command": _server_command,
    "env": values.list_of(_passed_variable),
    "tools": values.list_of(_tool),
}
