"""Codex's .rules files."""

from __future__ import annotations

import importlib.util
import itertools
import json
import math
import os
import shlex
import subprocess
import sys
from collections import Counter

from kidglove.integrations.importers.draft import ALLOW, ASK, DENY, Draft
from kidglove.integrations.importers.source_file import checked_text, one_of
from kidglove.integrations.importers.translation import ANY, add_command, allow_host, deny_host
from kidglove.policy.values import MAX_ENTRIES
from kidglove.record import Record

_DECISIONS = {"allow": ALLOW, "prompt": ASK, "forbidden": DENY}
_PORTS = {"http": 80, "https": 443, "https_connect": 443, "http-connect": 443, "socks5_tcp": None, "socks5_udp": None}

Pattern = list[list[str]]  # the alternatives for each word

MAX_SECONDS = 5  # of processor time
MAX_MEMORY_MIB = 512
_TIMEOUT = 60  # seconds on the clock, for a machine that is busy
# For each function: how many of its parameters are required, and their names.
_SIGNATURES = {
    "prefix_rule": (1, ("pattern", "decision", "match", "not_match", "justification")),
    "network_rule": (3, ("host", "protocol", "decision", "justification")),
    "host_executable": (2, ("name", "paths")),
}


def convert(draft: Draft, calls: list[Call], file: str, is_online: bool) -> None:
    programs = dict(_program(call) for call in calls if call.function == "host_executable")
    for call in calls:
        place = f"{file}: {call.place}"
        if call.function == "prefix_rule":
            _prefix_rule(draft, call, place, programs)
        elif call.function == "network_rule":
            _network_rule(draft, call, place, is_online)
        else:
            draft.note(place, "left out: kidglove's deny and ask rules hold for a program at any path")


def _prefix_rule(draft: Draft, call: Call, place: str, programs: dict[str, list[str]]) -> None:
    stated = _list(call.arguments["pattern"], f"{call.place}: pattern")
    pattern = [_words(word if isinstance(word, list) else [word], f"{call.place}: pattern") for word in stated]
    if not pattern or not all(pattern):
        raise ValueError(f"{call.place}: a pattern, and each list of alternatives in it, needs at least one word")
    written = call.arguments.get("decision", "allow")
    decision = _DECISIONS[one_of(written, tuple(_DECISIONS), f"{call.place}: decision")]
    for key, expected in (("match", True), ("not_match", False)):
        for number, example in enumerate(_list(call.arguments.get(key, []), f"{call.place}: {key}")):
            at = f"{call.place}: {key}[{number}]"
            if _matches(pattern, _example(example, at), programs) != expected:
                raise ValueError(f"{at} {'does not match' if expected else 'matches'} the pattern: correct one of them")
    if math.prod(map(len, pattern)) + sum(map(len, draft.commands.values())) > MAX_ENTRIES:
        raise ValueError(f"{call.place}: with their alternatives spelled out, there are over {MAX_ENTRIES:,} rules")
    for words in itertools.product(*pattern):
        add_command(draft, place, decision, [*words, ANY])
    if decision == ALLOW:
        draft.note("allow rules", "Codex runs these commands outside its sandbox; here they stay inside")
    if call.arguments.get("justification"):
        draft.note("justifications", "left out: a rule has no text of its own")


def _network_rule(draft: Draft, call: Call, place: str, is_online: bool) -> None:
    host = checked_text(call.arguments["host"], f"{call.place}: host")
    port = _PORTS[one_of(call.arguments["protocol"], tuple(_PORTS), f"{call.place}: protocol")]
    decision = one_of(call.arguments["decision"], (*_DECISIONS, "deny"), f"{call.place}: decision")
    if "*" in host or "/" in host or not host.strip():
        raise ValueError(f"{call.place}: host: expected one host, without wildcards, a scheme or a path")
    # Codex ignores a port here, so a denial must not keep it.
    name = host.rpartition(":")[0] if host.count(":") == 1 or "]:" in host else host
    if decision != "allow":
        deny_host(draft, place, name)
        if decision == "prompt":
            draft.note(place, "denied: kidglove's rules ask about commands, not about paths or hosts")
    elif is_online and port:
        allow_host(draft, place, host if host != name else f"{name}:{port}")
    else:
        draft.note(place, "left out: the network is not enabled, or the protocol has no usual port")


def _program(call: Call) -> tuple[str, list[str]]:
    name = checked_text(call.arguments["name"], f"{call.place}: name")
    paths = _words(call.arguments["paths"], f"{call.place}: paths")
    if not all(os.path.isabs(path) and os.path.basename(path) == name for path in paths):
        raise ValueError(f"{call.place}: each path must be absolute, and end in the program's name")
    return name, paths


def _matches(pattern: Pattern, argv: list[str], programs: dict[str, list[str]]) -> bool:
    name = os.path.basename(argv[0])
    is_program = argv[0] in pattern[0] or (name in pattern[0] and argv[0] in programs.get(name, argv[:1]))
    rest = zip(argv[1:], pattern[1:], strict=False)
    return is_program and len(argv) >= len(pattern) and all(word in options for word, options in rest)


def _example(example: object, place: str) -> list[str]:
    try:
        argv = shlex.split(example) if isinstance(example, str) else None
    except ValueError:
        raise ValueError(f"{place}: a quote is not closed") from None
    if argv := _words(example, place) if argv is None else argv:
        return argv
    raise ValueError(f"{place}: an example cannot be empty")


def _words(value: object, place: str) -> list[str]:
    return [checked_text(word, place) for word in _list(value, place)]


def _list(value: object, place: str) -> list[object]:
    if not isinstance(value, list):
        raise ValueError(f"{place}: expected a list")
    return value


# Running a Starlark file to learn which rules it declares.
# Starlark cannot reach files or the network, but it can loop, fill memory and overflow the interpreter's stack. So it
# runs in a process of its own, `starlark_process.py`.


class Call(Record):
    function: str
    place: str
    arguments: dict[str, object]


def evaluate(source: str) -> list[Call]:
    spec = importlib.util.find_spec("starlark")
    if spec is None or spec.origin is None:
        raise ValueError('reading a .rules file needs Starlark: run `pip install ".[codex]"` in a clone of kidglove')
    request = {
        "library": os.path.dirname(os.path.dirname(spec.origin)),
        "seconds": MAX_SECONDS,
        "bytes": MAX_MEMORY_MIB << 20,
        "functions": list(_SIGNATURES),
        "source": source,
    }
    argv = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "starlark_process.py")]
    environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    try:
        # What the interpreter prints as it fails quotes the source, so it is never shown.
        done = subprocess.run(
            argv, input=json.dumps(request).encode(), capture_output=True, env=environment, timeout=_TIMEOUT
        )
        answer = json.loads(done.stdout)
    except (subprocess.TimeoutExpired, ValueError, RecursionError):
        raise ValueError(
            f"it needs more than {MAX_SECONDS} s or {MAX_MEMORY_MIB} MiB to evaluate, or is nested too deeply:"
            " simplify it"
        ) from None
    if "error" in answer:
        raise ValueError(answer["error"])
    counts: Counter[str] = Counter()
    calls = []
    for function, values, named in answer["calls"]:
        counts[function] += 1
        calls.append(_bound(function, f"{function} {counts[function]}", values, named))
    return calls


def _bound(function: str, place: str, values: list[object], named: dict[str, object]) -> Call:
    required, names = _SIGNATURES[function]
    arguments = dict(zip(names, values, strict=False)) | named
    if len(arguments) != len(values) + len(named) or not set(names[:required]) <= set(arguments) <= set(names):
        raise ValueError(f"{place}: it needs {', '.join(names[:required])}, and takes only {', '.join(names)}")
    return Call(function, place, arguments)
