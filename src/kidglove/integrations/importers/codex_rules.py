"""Codex's .rules files, once their calls are known."""

from __future__ import annotations

import itertools
import math
import os
import shlex

from kidglove.integrations.importers import commands, hosts
from kidglove.integrations.importers.commands import ANY
from kidglove.integrations.importers.draft import ALLOW, ASK, DENY, Draft
from kidglove.integrations.importers.evaluation import Call
from kidglove.integrations.importers.reading import checked_text, one_of
from kidglove.policy.values import MAX_ENTRIES

_DECISIONS = {"allow": ALLOW, "prompt": ASK, "forbidden": DENY}
_PORTS = {"http": 80, "https": 443, "https_connect": 443, "http-connect": 443, "socks5_tcp": None, "socks5_udp": None}

Pattern = list[list[str]]  # the alternatives for each word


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
        commands.add(draft, place, decision, [*words, ANY])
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
        hosts.deny(draft, place, name)
        if decision == "prompt":
            draft.note(place, "denied: kidglove's rules ask about commands, not about paths or hosts")
    elif is_online and port:
        hosts.allow(draft, place, host if host != name else f"{name}:{port}")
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
