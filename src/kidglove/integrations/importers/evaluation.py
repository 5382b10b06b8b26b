"""Running a Starlark file to learn which rules it declares.

Starlark cannot reach files or the network, but it can loop, fill memory and overflow the interpreter's stack. So it
runs in a process of its own, `evaluator.py`.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter

from kidglove.record import Record

MAX_SECONDS = 5  # of processor time
MAX_MEMORY_MIB = 512
_TIMEOUT = 60  # seconds on the clock, for a machine that is busy
# For each function: how many of its parameters are required, and their names.
_SIGNATURES = {
    "prefix_rule": (1, ("pattern", "decision", "match", "not_match", "justification")),
    "network_rule": (3, ("host", "protocol", "decision", "justification")),
    "host_executable": (2, ("name", "paths")),
}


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
    argv = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "evaluator.py")]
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
