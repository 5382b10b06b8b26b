"""Readers for the keys of [network]."""

from __future__ import annotations

from kidglove.policy import values
from kidglove.policy.hosts import WEB_PORTS, Rule, is_address, normalise_host, parse_port
from kidglove.policy.units import parse_size
from kidglove.policy.values import Origin
from kidglove.text import excerpt, fold


def grants(value: object, origin: Origin) -> tuple[Rule, ...]:
    return _rules(value, origin, WEB_PORTS)


def denials(value: object, origin: Origin) -> tuple[Rule, ...]:
    rules = _rules(value, origin, ())
    if any(rule.upload is not None for rule in rules):
        raise ValueError("a denial cannot have an upload budget: put it on the entry in network.allow")
    return rules


def address_range(text: str, _origin: Origin) -> str:
    try:
        found = _range(text.strip()) if "/" in text else normalise_host(text.strip())
        if "/" not in found and not is_address(found):
            raise ValueError('expected a range of addresses such as "10.20.0.0/16"')
    except ValueError as problem:
        raise _about(text, problem) from None
    return found if "/" in found else f"{found}/{128 if ':' in found else 32}"


def pins(value: object, _origin: Origin) -> tuple[tuple[str, str], ...]:
    example = '{ "api.example.test" = "10.0.0.5" }, with the name in quotes'
    if not isinstance(value, dict) or not all(isinstance(part, str) for pair in value.items() for part in pair):
        raise ValueError(f"expected a table such as {example}")
    values.check_count(len(value))
    pinned: dict[str, str] = {}
    for written, target in value.items():
        try:
            name, address = normalise_host(written.strip()), normalise_host(target.strip())
            if is_address(name) or not is_address(address):
                raise ValueError(f"expected a name and its address, as in {example}")
            if name == "localhost":
                raise ValueError("it always means this machine: choose another name")
            if pinned.setdefault(name, address) != address:
                raise ValueError("it is given twice, in different spellings: keep one")
        except ValueError as problem:
            raise _about(written, problem) from None
    return tuple(pinned.items())


def host_rule(text: str, default_ports: tuple[int, ...]) -> Rule:
    """Read HOST[:PORT], where HOST may be a pattern or a range. A message quotes no more than a host and port."""
    text = text.strip()
    if "://" in text or ("/" in text and not text.partition("/")[2][:1].isdigit()):
        raise ValueError(_not_a_url(text))
    host, port = _split_port(text)
    return Rule(_host_pattern(host), default_ports if port is None else (parse_port(port),))


def is_preset(text: str) -> bool:
    return fold(text).startswith("preset:")


def _rules(value: object, origin: Origin, default_ports: tuple[int, ...]) -> tuple[Rule, ...]:
    entries = [value] if isinstance(value, str | dict) else value
    if not isinstance(entries, list | tuple):
        raise ValueError(f"expected a list of hosts, not {values.kind_of(value)}")
    values.check_count(len(entries))
    return tuple(dict.fromkeys(rule for entry in entries for rule in _entry(entry, origin, default_ports)))


def _entry(entry: object, origin: Origin, default_ports: tuple[int, ...]) -> tuple[Rule, ...]:
    fields = values.fields(entry if isinstance(entry, dict) else {"host": entry}, "host", "methods", "paths", "upload")
    if "host" not in fields:
        raise ValueError('an entry needs a host, as in { host = "api.example.test", methods = ["GET"] }')
    text = values.string(fields.pop("host"))
    try:
        if is_preset(text):
            if fields:
                raise ValueError("a preset takes no methods, paths or upload: list its hosts instead")
            rules = _preset(text)
            # Denying a preset denies its hosts outright, not just what it would have allowed.
            return (
                rules
                if default_ports
                else tuple(Rule(rule.host, (), paths=rule.paths * (rule.methods == _READING)) for rule in rules)
            )
        return (host_rule(text, default_ports)._replace(**_limits(fields, origin)),)
    except ValueError as problem:
        raise _about(text, problem) from None


def _preset(text: str) -> tuple[Rule, ...]:
    name = fold(text.partition(":")[2])
    if name not in PRESETS:
        raise ValueError(f"there is no such preset: choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def _limits(fields: dict[str, object], origin: Origin) -> dict[str, object]:
    readers: dict[str, values.Reader] = {
        "methods": values.list_of(_method),
        "paths": values.list_of(_request_path),
        "upload": values.bounded(parse_size, "0B", "1P", "bytes"),
    }
    limits = values.read_fields(fields, readers, origin)
    for key, limit in limits.items():
        if limit == ():
            raise ValueError(f"{key}: an empty list matches nothing: remove the entry, or leave out {key} to match all")
    return limits


def _method(text: str, _origin: Origin) -> str:
    method = text.strip()
    if not (method.isascii() and method.replace("-", "").replace("_", "").isalpha()):
        raise ValueError('expected one method in each string, as in ["GET", "HEAD"]')
    return method.upper()


def _request_path(text: str, _origin: Origin) -> str:
    path = text.strip()
    if not path.startswith(("/", "*")):
        raise ValueError('a path starts with / or *, as in "/repos/acme/*"')
    if "?" in path or "#" in path:
        raise ValueError("only the path is matched, and * is the only wildcard: remove the ? or # and what follows")
    if not path.isprintable() or "\\" in path or {".", ".."} & set(path.lower().replace("%2e", ".").split("/")):
        raise ValueError("a path cannot hold control characters, backslashes, or . or .. as a part")
    return path


def _split_port(text: str) -> tuple[str, str | None]:
    if text.startswith("["):
        inside, bracket, rest = text[1:].partition("]")
        prefix, colon, port = rest.partition(":")
        if not bracket or ":" not in inside or prefix[:1] not in ("", "/"):
            raise ValueError("write an IPv6 address as [ADDRESS] or [ADDRESS]:PORT")
        return inside + prefix, port if colon else None
    host, colon, port = text.rpartition(":")
    # A bare IPv6 address has colons of its own, so a port can follow only its prefix length.
    return (host, port) if colon and (":" not in host or "/" in host) else (text, None)


def _host_pattern(text: str) -> str:
    if text == "*":
        return text
    if "/" in text:
        return _range(text)
    domain = text.removeprefix("*.")
    if "*" in domain or text.startswith("."):
        raise ValueError('write "*.example.test" for every name under a domain, or "10.0.0.0/8" for a range')
    host = normalise_host(domain)
    if domain != text and is_address(host):
        raise ValueError('write a range of addresses as "10.0.0.0/8"')
    return host if domain == text else f"*.{host}"


def _range(text: str) -> str:
    """A range of one is returned as its address."""
    from ipaddress import ip_network

    written, _, length = text.partition("/")
    first = normalise_host(written)
    if not is_address(first):
        raise ValueError(_not_a_url(text))
    try:
        # Normalising has turned an IPv4-mapped address into IPv4.
        bits = int(length) - (96 if ":" in written and ":" not in first else 0)
        found = ip_network(f"{first}/{bits}", strict=False)
    except ValueError:
        raise ValueError('expected a range of addresses such as "10.20.0.0/16"') from None
    if str(found.network_address) != first:
        raise ValueError(f'the range does not start there: write "{found}", or "{first}" for one address')
    return first if found.num_addresses == 1 else str(found)


def _not_a_url(text: str) -> str:
    place = text.split("://", 1)[-1]
    for separator in "/?#":
        place = place.partition(separator)[0]
    try:
        # With an @ anywhere, what looks like the host could be part of a password.
        host = str(host_rule(place.rpartition("@")[2], WEB_PORTS)) if text.count("@") == place.count("@") else "HOST"
    except ValueError:
        host = "HOST"
    return f'expected a host, not a URL: write "{host}", or {{ host = "{host}", paths = ["/PATH/*"] }}'


def _about(text: str, problem: ValueError) -> ValueError:
    """Name the entry, unless it has a part of a URL that could hold a password or token."""
    if any(mark in text for mark in "@?#") or ("/" in text and not text.rpartition("/")[2].isdigit()) or "//" in text:
        return problem
    return ValueError(f'"{excerpt(text)}": {problem}')


# What `preset:NAME` stands for: the hosts that a package manager downloads from.


def _hosts(*names: str, methods: tuple[str, ...] = ()) -> tuple[Rule, ...]:
    return tuple(Rule(name, methods=methods) for name in names)


_READING = ("GET", "HEAD")
_NPM = ("registry.npmjs.org", "registry.yarnpkg.com")
NPM_AUDIT = "*/-/npm/v1/security/*"  # which is a POST

# A host that takes uploads is limited to reading. Those that only serve files are spared the inspection.
PRESETS = {
    "pypi": (*_hosts("pypi.org", methods=_READING), *_hosts("files.pythonhosted.org")),
    "npm": (*_hosts(*_NPM, methods=_READING), *(Rule(host, methods=("POST",), paths=(NPM_AUDIT,)) for host in _NPM)),
    "cargo": (*_hosts("crates.io", methods=_READING), *_hosts("index.crates.io", "static.crates.io")),
    "go": (
        *_hosts("proxy.golang.org", "sum.golang.org"),
        # The module proxy redirects there for large modules. Anyone can have another bucket on that host.
        Rule("storage.googleapis.com", methods=_READING, paths=("/proxy-golang-org-prod/*",)),
    ),
    "apt": _hosts(
        "deb.debian.org",
        "security.debian.org",
        "archive.ubuntu.com",
        "*.archive.ubuntu.com",
        "security.ubuntu.com",
        "ports.ubuntu.com",
    ),
    "github": (
        *_hosts(
            "github.com",
            "api.github.com",
            "codeload.github.com",
            "raw.githubusercontent.com",
            "objects.githubusercontent.com",
            "release-assets.githubusercontent.com",
            methods=_READING,
        ),
        # A fetch is a POST. A push is a POST to git-receive-pack, which nothing here allows.
        Rule("github.com", methods=("POST",), paths=("*/git-upload-pack",)),
    ),
}
