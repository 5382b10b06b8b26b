"""Git's configuration format, and which settings are harmless.

The parser follows git's own step by step: wherever the two disagreed, a setting could hide from us.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from kidglove.policy.paths import real_home

_BLANKS = frozenset(" \t\r")
_LETTERS = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
_NAME_CHARS = _LETTERS | frozenset("0123456789-")
_UNESCAPED = {"n": "\n", "t": "\t", "b": "\b", "\\": "\\", '"': '"', "\n": ""}
_ESCAPED = str.maketrans({"\n": "\\n", "\t": "\\t", "\b": "\\b", "\\": "\\\\", '"': '\\"'})


def parse(content: bytes) -> list[tuple[str, str]]:
    """The entries that `git config --list` would give. Raises ValueError on bad syntax."""
    if b"\0" in content:
        # Git cuts keys short at a NUL, so it reads [core "pager\0"] name=x as core.pager=x.
        raise ValueError("NUL byte in git configuration")
    text = content.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
    chars = iter(text.replace("\r\n", "\n"))
    entries = []
    prefix = ""
    for char in chars:
        if char in _LETTERS:
            name, value = _read_setting(char, chars)
            entries.append((prefix + name, value))
        elif char == "[":
            prefix = _read_section(chars) + "."
        elif char in "#;":
            _skip_line(chars)
        elif char != "\n" and char not in _BLANKS:
            raise ValueError("bad line in git configuration")
    return entries


def _take(chars: Iterator[str]) -> str:
    """The next character. To git, the end of the file is the end of a line."""
    return next(chars, "\n")


def _skip_line(chars: Iterator[str]) -> None:
    while _take(chars) != "\n":
        pass


def _read_section(chars: Iterator[str]) -> str:
    letters = []
    while (char := _take(chars)) in _NAME_CHARS or char == ".":
        letters.append(char)
    section = "".join(letters).lower()
    if char == "]" and section:
        return section
    if char in _BLANKS:
        while char in _BLANKS:
            char = _take(chars)
        if char == '"':
            return f"{section}.{_read_subsection(chars)}"
    raise ValueError("bad section in git configuration")


def _read_subsection(chars: Iterator[str]) -> str:
    letters = []
    while (char := _take(chars)) != '"':
        if char == "\\":
            char = _take(chars)
        if char == "\n":
            raise ValueError("unfinished subsection in git configuration")
        letters.append(char)
    if _take(chars) != "]":
        raise ValueError("bad subsection in git configuration")
    return "".join(letters)


def _read_setting(first: str, chars: Iterator[str]) -> tuple[str, str]:
    letters = [first]
    while (char := _take(chars)) in _NAME_CHARS:
        letters.append(char)
    while char in " \t":
        char = _take(chars)
    if char not in "=\n":
        raise ValueError("bad name in git configuration")
    return "".join(letters).lower(), _read_value(chars) if char == "=" else "true"


def _read_value(chars: Iterator[str]) -> str:
    value: list[str] = []
    blanks: list[str] = []  # Held back, as they count only if more follows.
    quoted = False
    while (char := _take(chars)) != "\n":
        if not quoted and char in "#;":
            _skip_line(chars)
            break
        if not quoted and char in _BLANKS:
            if value:
                blanks.append(char)
            continue
        value += blanks
        blanks.clear()
        if char == '"':
            quoted = not quoted
        elif char != "\\":
            value.append(char)
        elif (escape := _take(chars)) in _UNESCAPED:
            value.extend(_UNESCAPED[escape])
        else:
            raise ValueError("bad escape in git configuration")
    if quoted:
        raise ValueError("unfinished quote in git configuration")
    return "".join(value)


def split_key(key: str) -> tuple[str, str | None, str]:
    """Section, subsection and name. Only the subsection can hold dots."""
    head, _, name = key.rpartition(".")
    section, dot, subsection = head.partition(".")
    return section, subsection if dot else None, name


def render(entries: Iterable[tuple[str, str]]) -> bytes:
    """The inverse of `parse`. Raises ValueError for an entry that no file can hold."""
    lines = []
    current_header = ""
    for key, value in entries:
        section, subsection, name = split_key(key)
        if "\0" in key + value or "\n" in key or name[:1] not in _LETTERS or set(section + name) - _NAME_CHARS:
            raise ValueError("not a valid git setting")
        header = _header(section, subsection)
        if header != current_header:
            if not header:
                raise ValueError("a git setting without a section must come first")
            lines.append(current_header := header)
        lines.append(f"\t{name} = {_quoted(value)}\n")
    return "".join(lines).encode("utf-8", "surrogateescape")


def _header(section: str, subsection: str | None) -> str:
    if subsection is None:
        return f"[{section}]\n" if section else ""
    escaped = subsection.replace("\\", "\\\\").replace('"', '\\"')
    return f'[{section} "{escaped}"]\n'


def _quoted(value: str) -> str:
    escaped = value.translate(_ESCAPED)
    return f'"{escaped}"' if any(char in value for char in " \r#;") else escaped


def _keys(names_by_section: dict[str, str]) -> frozenset[str]:
    return frozenset(f"{head}.{name}" for head, names in names_by_section.items() for name in names.split())


# `*` stands for any subsection. core.worktree is left out on purpose: it aims the next checkout
# at any folder, the hooks included, and only a caller who knows where the file lies can judge it.
_INERT_WITH_ANY_VALUE = _keys(
    {
        "author": "name email",
        "branch": "autosetupmerge autosetuprebase sort",
        "branch.*": "merge rebase description vscode-merge-base gh-merge-base github-pr-owner-number",
        "color": "ui branch diff status",
        "commit": "verbose cleanup",
        "committer": "name email",
        "core": "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode "
        "symlinks autocrlf safecrlf eol quotepath longpaths abbrev whitespace compression commitgraph "
        "sparsecheckout sparsecheckoutcone untrackedcache preloadindex multipackindex",
        "diff": "algorithm renames colormoved mnemonicprefix noprefix",
        # worktreeconfig makes git read config.worktree, next to this file: callers check that one too.
        "extensions": "objectformat worktreeconfig relativeworktrees",
        "feature": "manyfiles",
        "fetch": "prune prunetags parallel",
        "gc": "auto autodetach",
        "index": "sparse version",
        "init": "defaultbranch",
        "lfs": "repositoryformatversion",
        "lfs.*": "access locksverify",
        "log": "date decorate follow",
        "maintenance": "auto",
        "merge": "ff conflictstyle",
        "pull": "rebase ff",
        "push": "default autosetupremote followtags",
        "rebase": "autosquash autostash updaterefs",
        "remote.*": "fetch push mirror prune tagopt promisor partialclonefilter skipfetchall gh-resolved",
        "rerere": "enabled autoupdate",
        "status": "short branch showuntrackedfiles",
        "submodule": "active",
        "submodule.*": "active branch ignore shallow fetchrecursesubmodules",
        "tag": "sort",
        "user": "name email signingkey useconfigonly",
    }
)
# Wherever git takes the name of a remote, it takes a URL as well.
_INERT_WITH_PLAIN_REMOTE = _keys(
    {
        "branch.*": "remote pushremote",
        "checkout": "defaultremote",
        "extensions": "partialclone",
        "remote": "pushdefault",
        "remote.*": "url pushurl",
        "submodule.*": "url",
    }
)
_OFF = ("false", "no", "off", "0")
_INERT_VALUES = {
    "commit.gpgsign": _OFF,
    "core.fsmonitor": _OFF,
    "extensions.refstorage": ("files", "reftable"),
    "submodule.*.update": ("checkout", "rebase", "merge", "none"),
    "tag.gpgsign": _OFF,
}
_BUILT_IN_SCHEMES = ("https", "http", "ssh", "git", "file", "git+ssh", "ssh+git")


def is_inert(key: str, value: str) -> bool:
    """Whether the setting is known not to make git run a program, or load settings or hooks."""
    section, subsection, name = split_key(key)
    section, name = section.lower(), name.lower()
    if subsection is None:
        pattern = f"{section}.{name}"
    elif _is_plain_subsection(section, subsection):
        pattern = f"{section}.*.{name}"
    else:
        return False
    if pattern in _INERT_WITH_PLAIN_REMOTE:
        return _is_plain_remote(value)
    if pattern in _INERT_WITH_ANY_VALUE or (section == "advice" and subsection is None):
        return True
    return value in _INERT_VALUES.get(pattern, ())


def _is_plain_subsection(section: str, subsection: str) -> bool:
    if section == "remote":
        return _is_plain_remote(subsection)  # A remote without a URL is fetched from its name.
    # A submodule's name is a path under .git/modules.
    return section != "submodule" or ".." not in subsection.replace("\\", "/").split("/")


def _is_plain_remote(url: str) -> bool:
    """False if git would start a git-remote-* program for it, or could take part of it for an option."""
    if any(char < " " for char in url):
        return False
    scheme, _, after_colon = url.partition(":")
    if after_colon.startswith(":") and "[" not in scheme:  # helper::address, unlike [::1]:path
        return False
    if after_colon.startswith("//"):
        if scheme not in _BUILT_IN_SCHEMES:
            return False
        url = after_colon[2:]
    host = url.partition("/")[0].lower().replace("%2d", "-")
    return not host.startswith("-") and not any(mark in host for mark in ("@-", "[-"))


def expand(path: str, folder: str) -> str:
    return os.path.join(folder, real_home() + path[1:] if path.startswith("~/") else path)


def is_include(key: str) -> bool:
    return key == "include.path" or (key.startswith("includeif.") and key.endswith(".path"))
