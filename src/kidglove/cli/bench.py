"""`kidglove bench`: what each back end costs depends wholly on the workload, so time the user's own."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from argparse import ArgumentParser, Namespace
from typing import NamedTuple

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.backends import registry
from kidglove.cli.output import say
from kidglove.cli.policy_flags import add_policy_flags, workspace_and_policy
from kidglove.cli.running import add_command_flags, chosen_command
from kidglove.text import printable

_BASELINE = "no sandbox"
_MOST_RUNS = 1000
_NEVER_STARTED = (126, 127)
_EXAMPLES = """The command really runs, several times on each back end and also with no sandbox at all.

examples:
  kidglove bench -- python -m pytest -q
  kidglove bench --runs 10 --backend gvisor -c 'make clean all'"""


class _Timing(NamedTuple):
    backend: str
    start: float | None = None
    run: float | None = None
    exit_code: int | None = None
    skipped: str | None = None


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kidglove bench [options] (-c STRING | -- COMMAND...)"
    parser.epilog = _EXAMPLES
    add_command_flags(parser)
    parser.add_argument(
        "--runs", type=int, default=3, metavar="N", help="timed runs, after one to warm up (default: 3)"
    )
    add_policy_flags(parser)


def main(options: Namespace) -> int:
    if options.script is None and not options.argv:
        raise KidgloveError("name the workload, as in `kidglove bench -- make test`")
    if not 1 <= options.runs <= _MOST_RUNS:
        raise KidgloveError(f"--runs must be from 1 to {_MOST_RUNS}")
    command = chosen_command(options)
    workspace, policy = workspace_and_policy(options)
    argv = ["bash", "-c", command] if isinstance(command, str) else command
    timings = []
    for name in [policy.backend] if options.backend else filter(registry.runs_here, registry.BACKENDS):
        say(f"timing {name}")
        timings.append(_on_backend(name, command, workspace, policy, options.runs))
    # A command that the policy refuses, or that no sandbox could start, must not get to run outside one.
    has_run = any(each.skipped is None for each in timings)
    if has_run and (reason := _why_not_outside(policy)):
        timings.insert(0, _Timing(_BASELINE, skipped=reason))
    elif has_run:
        say(f"timing it with {_BASELINE}")
        timings.insert(0, _unsandboxed(argv, workspace, policy, options.runs))
    print(json.dumps([each._asdict() for each in timings]) if options.json else _table(timings))
    return 0 if has_run else 1


def _why_not_outside(policy: Policy) -> str | None:
    if policy.isolation:
        return f'the policy says isolation = "{policy.isolation}"'
    if policy.image:
        return "the command is meant for an image, and would change the host instead"
    return "the policy lets it change no file" if policy.sandbox == "read-only" else None


def _on_backend(name: str, command: str | list[str], workspace: str, policy: Policy, runs: int) -> _Timing:
    starts, durations = [], []
    try:
        if reason := registry.named(name).why_unusable():
            raise KidgloveError(reason)
        chosen = policy.merge(Policy(backend=name))
        for _ in range(runs + 1):
            began = time.perf_counter()
            with Sandbox(workspace, chosen, keep_home=True) as box:
                started = time.perf_counter()
                result = box.run(command)
                starts.append(started - began)
                durations.append(time.perf_counter() - started)
            if result.exit_code in _NEVER_STARTED:
                said = printable(result.stderr.strip().rpartition("\n")[2][:200].removeprefix("kidglove: "))
                return _Timing(name, exit_code=result.exit_code, skipped=said or f"exit status {result.exit_code}")
    except KidgloveError as error:
        return _Timing(name, skipped=str(error))
    return _Timing(name, statistics.median(starts[1:]), statistics.median(durations[1:]), result.exit_code)


def _unsandboxed(argv: list[str], workspace: str, policy: Policy, runs: int) -> _Timing:
    durations = []
    try:
        for _ in range(runs + 1):
            began = time.perf_counter()
            done = subprocess.run(argv, cwd=workspace, input=b"", capture_output=True, timeout=policy.limits.timeout)
            durations.append(time.perf_counter() - began)
    except (OSError, subprocess.TimeoutExpired) as error:
        return _Timing(_BASELINE, skipped=printable(str(error)))
    return _Timing(_BASELINE, 0.0, statistics.median(durations[1:]), done.returncode)


def _table(timings: list[_Timing]) -> str:
    baseline = timings[0] if timings[0].backend == _BASELINE else _Timing(_BASELINE)
    lines = [f"{'back end':<12}{'start':>11}{'run':>11}{'overhead':>10}"]
    for each in timings:
        if each.start is None or each.run is None:
            lines.append(f"{each.backend:<12}not run: {each.skipped}")
            continue
        is_comparable = baseline.run and each.exit_code == baseline.exit_code
        overhead = f"{(each.start + each.run) / baseline.run:.2f}x" if baseline.run and is_comparable else "-"
        remark = f"  exit status {each.exit_code}" if each.exit_code or not is_comparable else ""
        lines.append(f"{each.backend:<12}{each.start * 1000:>8.1f} ms{each.run * 1000:>8.1f} ms{overhead:>10}{remark}")
    return "\n".join(lines)
