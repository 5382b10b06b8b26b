"""Claude Code's settings.json."""

import os
import re
import shlex

from kidglove.integrations.importers import srt
from kidglove.integrations.importers.draft import ALLOW, ASK, DENY, Draft
from kidglove.integrations.importers.source_file import Table
from kidglove.integrations.importers.translation import (
    ANY,
    add_command,
    ask_in_place_of_hook,
    deny_host,
    grant_path,
    granted_host,
    path_denials,
)
from kidglove.policy.layering import READ_ONLY, WORKSPACE_WRITE
from kidglove.policy.paths import real_home
from kidglove.policy.patterns import name_matches

_MODES = ("default", "acceptEdits", "plan", "auto", "dontAsk", "bypassPermissions")
_RULE = re.compile(r"([\w*.-]+)\s*(?:\((.*)\))?", re.DOTALL)
_READERS, _EDITORS = ("read", "grep", "glob"), ("edit", "write", "multiedit", "notebookedit")
_TOOLS = ("bash", "webfetch", *_READERS, *_EDITORS)
# Tool(parameter:value) picks calls by something that kidglove does not see.
_PARAMETER = re.compile(
    r"(?:command|description|timeout|run_in_background|dangerouslyDisableSandbox|url|prompt"
    r"|file_path|notebook_path|path|pattern|content|old_string|new_string|replace_all|offset|limit)\s*:"
)

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SEPARATOR = re.compile(r"(?<![<>])[;|&\n](?!>)")
_NOT_A_WORD = re.compile(r"""\d{0,9}[<>]|(?<!\S)#|[&(){}`$'"\\]""")
_ASSIGNMENT = re.compile(r"[\w\0]+=")
_KEYWORDS = frozenset(("if", "then", "elif", "else", "while", "until", "do", "!", "time"))
_NOT_COMMANDS = frozenset(("for", "case", "select", "function", "done", "fi", "esac", "[["))
# Claude Code approves these, and `find` with an action, by an exact rule only.
_NEED_EXACT_RULES = frozenset(("watch", "setsid", "ionice", "flock", "find"))


def convert(draft: Draft, settings: Table, path: str) -> None:
    permissions, sandbox = settings.table("permissions"), settings.table("sandbox")
    root = _root_of(path)
    draft.sandbox = WORKSPACE_WRITE
    draft.leave_values("env", settings.table("env").items())
    for decision in (DENY, ASK, ALLOW):
        for place, text in permissions.strings(decision):
            _rule(draft, place, decision, text, root)
    for place, text in permissions.strings("additionalDirectories"):
        grant_path(draft, draft.write, place, text)
    is_sandboxed = _sandbox(draft, sandbox, root)
    _mode(draft, permissions, sandbox, is_sandboxed)
    _hooks(draft, settings.table("hooks"))
    settings.get("$schema")
    draft.note("defaults", "other files, hosts and variables are out of reach, and no other settings file was read")


def _root_of(path: str) -> str:
    """The folder that `/p` starts at."""
    folder = os.path.dirname(os.path.abspath(path))
    parent = os.path.realpath(os.path.dirname(folder))
    is_projects = os.path.basename(folder) == ".claude" and parent != os.path.realpath(real_home())
    return parent if is_projects else folder


def _mode(draft: Draft, permissions: Table, sandbox: Table, is_sandboxed: bool) -> None:
    mode, place = permissions.choice("defaultMode", *_MODES) or "default", permissions.at("defaultMode")
    if permissions.get("disableBypassPermissionsMode") and mode == "bypassPermissions":
        mode = "default"
    runs_unasked = sandbox.flag("autoAllowBashIfSandboxed") is not False and is_sandboxed
    stays_inside = sandbox.flag("allowUnsandboxedCommands") is False and is_sandboxed
    if mode == "bypassPermissions" or (runs_unasked and mode != "plan"):
        draft.approval = "never" if stays_inside or mode == "dontAsk" else "on-request"
    else:
        draft.approval = "untrusted"
    if stays_inside:
        what = "what would ask is refused" if draft.approval == "never" else "only the person asked can refuse that"
        draft.note(sandbox.at("allowUnsandboxedCommands"), f"where kidglove asks, it can ask to leave too: {what}")
    if mode == "plan":
        draft.sandbox = READ_ONLY
    elif mode == "dontAsk" and draft.approval == "untrusted":
        draft.commands[DENY].append("*")
        draft.note(place, 'kidglove cannot refuse just the unlisted commands: remove deny = ["*"] to be asked instead')
    elif mode in ("acceptEdits", "auto", "bypassPermissions"):
        draft.note(place, f'narrowed to approval = "{draft.approval}", within a sandbox')


def _sandbox(draft: Draft, sandbox: Table, root: str) -> bool:
    if not sandbox:
        return False
    files, network = sandbox.table("filesystem"), sandbox.table("network")
    for key, patterns in (("denyRead", draft.hide), ("denyWrite", draft.protect)):
        for place, text in files.strings(key):
            # Versions differ on where a relative path starts.
            patterns.extend(path_denials(draft, place, text) + path_denials(draft, place, text, root))
    for key, grants in (("allowRead", draft.read), ("allowWrite", draft.write)):
        for place, text in files.strings(key):
            grant_path(draft, grants, place, text, root)
    srt.convert_shared(draft, sandbox, files, network)
    is_enabled = bool(sandbox.flag("enabled"))
    for place, text in sandbox.strings("excludedCommands"):
        if is_enabled:
            _bash_rule(draft, place, ASK, text if "*" in text else f"{text} *")
            draft.note(place, "asks, and then stays in the sandbox")
    return is_enabled


def _hooks(draft: Draft, hooks: Table) -> None:
    for entry in hooks.tables("PreToolUse"):
        matcher = entry.text("matcher") or ""
        names_others = re.fullmatch(r"[\w|]+", matcher) and not {"bash", "read"} & set(matcher.lower().split("|"))
        if entry.get("hooks") and names_others:
            draft.note(entry.at("hooks"), "left out: kidglove does not run hooks")
        elif entry.get("hooks"):
            ask_in_place_of_hook(draft, entry.at("hooks"))


def _rule(draft: Draft, place: str, decision: str, text: str, root: str) -> None:
    found = _RULE.fullmatch(text.strip())
    if not found and decision != ALLOW:
        raise ValueError(f"{place}: expected Tool or Tool(specifier), as in Bash(git push *)")
    name, specifier = (found[1].lower(), (found[2] or "").strip()) if found else ("", "")
    if decision == ALLOW:
        _allow(draft, place, name, specifier, root)
        return
    tools = [tool for tool in _TOOLS if name_matches(name, tool)]
    if tools and _PARAMETER.match(specifier) and not re.fullmatch(r"(?:timeout|command):\*", specifier):
        draft.note(place, "applies to every call of the tool: kidglove does not see its parameters")
        specifier = ""
    if not tools or (not specifier and set(tools) <= {"grep", "glob", "multiedit", "notebookedit"}):
        draft.note(place, "left out: kidglove has no such tool")
        return
    if decision == ASK and tools != ["bash"]:
        draft.note(place, "denied: kidglove's rules ask about commands, not about paths or hosts")
    for tool in tools:
        if tool == "bash":
            _bash_rule(draft, place, decision, specifier or "*")
        elif tool == "webfetch":
            deny_host(draft, place, _domain(specifier) or specifier or "*")
        elif tool in _READERS:
            draft.hide += _denials(draft, place, "//" if specifier in ("", "*") else specifier, root)
        elif specifier in ("", "*", "**"):
            draft.sandbox = READ_ONLY
        else:
            draft.protect += _denials(draft, place, specifier, root)


def _allow(draft: Draft, place: str, tool: str, specifier: str, root: str) -> None:
    if tool == "bash":
        _bash_rule(draft, place, ALLOW, specifier or "*")
    elif tool == "webfetch" and (domain := _domain(specifier)):
        if host := granted_host(draft, place, domain):
            draft.hosts.append({"host": host, "methods": ["GET", "HEAD"]})
    elif tool in ("read", "edit") and specifier:
        text = specifier[1:] if specifier.startswith("/") else specifier
        is_at_root = specifier.startswith("/") and not specifier.startswith("//")
        grants = draft.read if tool == "read" else draft.write
        grant_path(draft, grants, place, f"./{text}" if is_at_root else text, root if is_at_root else None)
    else:
        draft.note(place, "left out: it names no command, path or host for kidglove to allow")


def _domain(specifier: str) -> str | None:
    return specifier[7:].strip() if specifier.lower().startswith("domain:") else None


def _denials(draft: Draft, place: str, text: str, root: str) -> list[str]:
    if text.startswith("!"):
        draft.note(place, "left out: nothing reopens a part of a denied path")
        return []
    if text.startswith(("//", "~/")) or text == "~":
        return path_denials(draft, place, text)
    if text.startswith("/"):
        # The file may be a copy, away from the place that decides its anchor, so the project counts as well.
        return path_denials(draft, place, f".{text}") + path_denials(draft, place, f".{text}", root)
    text = text.removeprefix("./") or "."
    is_anchored = text.startswith(("**", "../")) or text in (".", "..")
    return path_denials(draft, place, text if is_anchored else f"**/{text}")


# Claude Code's Bash(...) rules. They match a command's text, and ours match the words of one simple command.


def _bash_rule(draft: Draft, place: str, decision: str, specifier: str) -> None:
    spaced = re.sub(r"[^\S\n\t ]", " ", specifier)
    if spaced != specifier:  # as pasted from a web page: such a rule matches nothing that its author meant
        what = "left out" if decision == ALLOW else "also read with plain spaces"
        draft.note(place, f"{what}: it holds no-break or other unusual spaces")
        if decision == ALLOW:
            return
        _bash_rule(draft, place, decision, spaced)
    text = re.sub(r":\*$", " *", specifier).replace("*", ANY).strip()
    # The same text with what is quoted blanked out, so that positions in one hold in the other.
    bare = _QUOTED.sub(lambda found: ("$" if _expands(found[0]) else "_") * len(found[0]), text)
    is_simple = not (_SEPARATOR.search(bare) or _NOT_A_WORD.search(bare))
    words = shlex.split(text) if is_simple else []
    if words and not _ASSIGNMENT.match(words[0]) and words[0] not in _KEYWORDS | _NOT_COMMANDS:
        if decision == ALLOW and (reason := _wider_here(words, bare)):
            draft.note(place, f"left out: {reason}")
        else:
            add_command(draft, place, decision, words)
    elif decision == ALLOW:
        draft.note(place, "left out: a rule is one simple command, without operators, expansions or assignments")
    else:
        add_command(draft, place, decision, _necessary_command(text, bare))
        draft.note(place, "matches more than the source: a rule is one simple command, of plain words")


def _expands(quoted: str) -> bool:
    return quoted.startswith('"') and ("$" in quoted or "`" in quoted)


def _wider_here(words: list[str], bare: str) -> str | None:
    wildcards = "".join(words).count(ANY)
    if wildcards != bare.count(ANY):
        return "its * is in quotes, and kidglove's wildcard would reach beyond them"
    if wildcards and words[0].rstrip(ANY) in _NEED_EXACT_RULES:
        return "with a wildcard it would allow forms that Claude Code asks about"
    return None


def _necessary_command(text: str, bare: str) -> list[str]:
    """Return a prefix of a command that every line which the rule matches must run."""
    start = 0
    for part in _SEPARATOR.split(bare):
        stop = _NOT_A_WORD.search(part)
        # A word that runs into the stop is incomplete, unless the stop is a redirection.
        length = len(part) if not stop else stop.start() if stop[0][-1] in "<>" else part.rfind(" ", 0, stop.end()) + 1
        words = shlex.split(text[start : start + length])
        while words and (_ASSIGNMENT.match(words[0]) or words[0] in _KEYWORDS):
            words.pop(0)
        while words and words[-1] == ANY:
            words.pop()
        if words and words[0] not in _NOT_COMMANDS:
            return [*words, ANY]
        if stop:  # what follows may be a heredoc's text, or in a quote that is never closed
            break
        start += len(part) + 1
    return [ANY]
