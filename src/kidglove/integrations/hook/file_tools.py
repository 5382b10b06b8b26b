"""Claude Code's file tools run on the host. Each path that one would touch is put to the conversation's sandbox."""

import os
import unicodedata

from kidglove.errors import KidgloveError
from kidglove.host.untrusted_paths import follow
from kidglove.integrations.hook.event import DENY, Decision, Event
from kidglove.policy.paths import is_within, real_home
from kidglove.sandbox.named.handle import NamedHandle

# Each tool's argument, and its use as `named/path_checks.py` has it.
TOOLS = {
    "Read": ("file_path", "read"),
    "Edit": ("file_path", "write"),
    "MultiEdit": ("file_path", "write"),
    "Write": ("file_path", "write"),
    "NotebookEdit": ("notebook_path", "write"),
    "Grep": ("path", "search"),
    "Glob": ("path", "list"),
}
_LONGEST_PATH = 4096
_WILDCARDS = frozenset("*?[{")
_JAVASCRIPT_SPACE = " \t\n\r\v\f\u00a0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)


def judge_use(event: Event, box: NamedHandle) -> Decision | None:
    key, use = TOOLS[event.tool]
    written = event.text(key, event.cwd if key == "path" else None)
    paths = _readings(written, event.cwd)
    if event.tool == "Glob":
        start = _start_of(event.text("pattern"))
        paths = [each for path in paths for each in _readings(start, path)]
    for path in paths:
        if not _is_claudes_own(event, path, use) and (found := box.path_refusal(path, use)):
            return Decision(DENY, str(found))
    return None


def _readings(written: str, cwd: str) -> list[str]:
    """Claude Code trims a path, expands `~` and resolves `..` by text. Every way of reading it must be allowed."""
    if len(written) > _LONGEST_PATH:
        raise KidgloveError(f"the path is over {_LONGEST_PATH} characters long")
    paths = []
    for text in (written.strip(_JAVASCRIPT_SPACE), written):
        path = os.path.join(cwd, real_home() + text[1:] if text.partition("/")[0] == "~" else text)
        paths += [os.path.normpath(path), path]
    composed = [unicodedata.normalize("NFC", path) for path in paths]
    # The composed spelling of a folder that is named in decomposed letters leads nowhere.
    paths += [path for path in composed if os.path.lexists(os.path.dirname(path))]
    return list(dict.fromkeys(paths))


def _start_of(pattern: str) -> str:
    """The folder beneath which a glob's matches lie."""
    names = pattern.split("/")
    count = next((index for index, name in enumerate(names) if _WILDCARDS & set(name)), len(names) - 1)
    if any(".." in name for name in names[count:]):
        raise KidgloveError("a pattern cannot go up with .. after a wildcard: give the folder as the path")
    return "/".join([*names[:count], "."])


def _is_claudes_own(event: Event, path: str, use: str) -> bool:
    """Where it keeps this conversation's long and background output, and its plans."""
    real = follow(path)[0]
    settings = os.environ.get("CLAUDE_CONFIG_DIR") or f"{real_home()}/.claude"
    if os.path.dirname(real) == f"{follow(settings)[0]}/plans" and real.endswith(".md"):
        return True
    project = os.path.dirname(event.transcript)
    if use == "write" or not os.path.isabs(project) or "/" in event.session or event.session.startswith("."):
        return False
    temp = os.environ.get("CLAUDE_CODE_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    tasks = f"{follow(temp)[0]}/claude-{os.getuid()}/{os.path.basename(project)}/{event.session}/tasks"
    return is_within(real, f"{follow(project)[0]}/{event.session}") or is_within(real, tasks)
