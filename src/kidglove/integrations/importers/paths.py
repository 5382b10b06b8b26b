"""Paths and patterns.

Ours are anchored at the policy's file, and the output may be saved anywhere. So a relative grant is made absolute,
and a relative denial is written both ways: the one holds wherever the file is, the other in every copy of the project.
"""

from __future__ import annotations

import os
import re

from kidglove.integrations.importers.draft import Draft
from kidglove.policy.layers import READ_ONLY
from kidglove.policy.paths import absolute, is_within
from kidglove.policy.patterns import Pattern, has_wildcards

_MAX_ALTERNATIVES = 64
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_FOREIGN = re.compile(r"\\[^/]?\**|\[[^/\[]*\[:[^/]*\]|\s+$")  # escapes, named classes and a final space
_PRIVATE = ("/tmp", "/var/tmp", "/dev/shm")
_KERNEL = ("/dev", "/proc", "/sys")
# Naming one of these exactly would lift our lock on it, and the sources keep theirs.
_LOCKED_BY_SOURCES = frozenset(
    (
        *(".git", ".gitconfig", ".gitmodules", ".ripgreprc", ".mcp.json", ".vscode", ".idea", ".claude", ".codex"),
        *(".agents", ".aws", ".bashrc", ".bash_profile", ".zshrc", ".zprofile", ".profile"),
    )
)


def denials(draft: Draft, place: str, text: str, folder: str | None = None) -> list[str]:
    """Return patterns that cover at least this glob. A relative one starts at the folder, or else at the project."""
    if not text.strip():
        raise ValueError(f"{place}: a path cannot be empty")
    written = []
    for each in dict.fromkeys((text, text.strip())):  # outer spaces may be in the name, or a slip
        if _is_rooted(each):
            written.append(each)
        else:
            written += [_joined(folder, each)] if folder else [f"./{each}", _joined(draft.site.project, each)]
    patterns = []
    for each in written:
        exact = re.sub(r"/(?:\.?/)+", "/", each).removesuffix("/.").removeprefix("./" if each[:4] == "./**" else "")
        covering = [_covering(alternative) for alternative in _alternatives(exact or "/", place)]
        if covering != [exact or "/"]:
            draft.note(place, "rewritten to cover at least as much, since kidglove's patterns lack this syntax")
        patterns += ["./" if pattern == "." else pattern for pattern in covering]
    try:
        for pattern in patterns:
            Pattern.parse(pattern)
    except ValueError as problem:
        raise ValueError(f"{place}: this restriction cannot be expressed, so rewrite it: {problem}") from None
    return patterns


def grant(draft: Draft, grants: dict[str, str], place: str, text: str, folder: str | None = None) -> str | None:
    """Add a path to the grants, and return it if it could be added."""
    text = text.removesuffix("/**") or text[:1]
    if not text.strip() or has_wildcards(text):
        draft.note(place, "left out: a grant names one file or folder, and takes no wildcards")
        return None
    path = absolute(text if _is_rooted(text) else f"./{text}", folder or draft.site.project)
    grants.setdefault(path, place)
    return path


def holds_project(draft: Draft, path: str | None) -> bool:
    return path is not None and is_within(draft.site.project, os.path.realpath(path))


def settle(draft: Draft) -> None:
    """Drop each grant that would undo a denial, or with which no sandbox could start."""
    project = draft.site.project
    hidden, protected = (
        [Pattern.parse(text).at(project) for text in dict.fromkeys(texts)] for texts in (draft.hide, draft.protect)
    )
    if _covers(hidden, project):
        draft.note("the project", "it lies in a hidden path, so no sandbox starts until you remove that entry")
    if _covers(protected, project):
        draft.sandbox = READ_ONLY
    if (len(draft.read) + len(draft.write)) * (len(hidden) + len(protected)) > 100_000:
        raise ValueError("it has too many paths: its grants times its denials can be at most 100,000")
    for grants in (draft.read, draft.write):
        is_write = grants is draft.write
        for path, place in list(grants.items()):
            real = os.path.realpath(path)
            if real == project and not (is_write and draft.sandbox == READ_ONLY):
                del grants[path]
            elif reason := _objection(draft, path, real, hidden + protected * is_write, is_write):
                draft.note(place, f"left out: {reason}")
                del grants[path]


def _objection(draft: Draft, path: str, real: str, denied: list[Pattern], is_write: bool) -> str | None:
    if path in _PRIVATE:
        return "a sandbox has a temporary folder of its own"
    if is_write and draft.sandbox == READ_ONLY:
        return "the project is not writable as a whole, and a read-only sandbox takes no grants to write"
    if _covers(denied, path) or _covers(denied, real):
        return "it lies in a denied path, and the denial wins"
    if is_within(path, draft.site.project) or is_within(real, draft.site.project):
        return "it is in the project, where naming it would only lift a mask or a lock"
    if is_write and _LOCKED_BY_SOURCES.intersection(f"{path}/{real}".split("/")):
        return "naming it would lift the lock on files that the host runs"
    if real in ("/", "/run") or any(is_within(real, folder) for folder in _KERNEL):
        return "the root and the kernel's folders cannot be granted"
    if not (os.path.isdir(real) or os.path.isfile(real)):
        return "no such file or folder exists, and a sandbox would not start without it"
    return None


def _covers(patterns: list[Pattern], path: str) -> bool:
    while not any(pattern.matches(path) for pattern in patterns):
        if path == "/":
            return False
        path = os.path.dirname(path)
    return True


def _joined(folder: str, text: str) -> str:
    """A leading `..` is resolved here, since the folder's name may look like a wildcard."""
    names = text.split("/")
    while names and names[0] in (".", ".."):
        folder = os.path.dirname(folder) if names.pop(0) == ".." else folder
    return "/".join([folder, *names])


def _is_rooted(text: str) -> bool:
    return text == "~" or text.startswith(("/", "~/"))


def _alternatives(text: str, place: str) -> list[str]:
    """Some sources expand `{a,b}` and some take it literally. Both readings are covered."""
    if not _BRACES.search(text):
        return [text]
    done, waiting = [re.sub("[{}]", "?", text)], [text]
    while waiting:
        each = waiting.pop(0)
        if found := _BRACES.search(each):
            waiting += [each[: found.start()] + option + each[found.end() :] for option in found[1].split(",")]
        else:
            done.append(each)
        if len(done) + len(waiting) > _MAX_ALTERNATIVES:
            raise ValueError(f"{place}: a pattern can have at most {_MAX_ALTERNATIVES} alternatives")
    return done


def _covering(text: str) -> str:
    names = []
    for name in text.split("/"):
        before, stars, after = name.partition("**")
        if not stars or name == "**":
            names.append(name)
        elif before or "**" in after:  # within a name, a source's ** may cross folders, and ours does not
            names.append(f"{before}*")
            break
        else:
            names += ["**", f"*{after}"]
    return _FOREIGN.sub("*", "/".join(names))
