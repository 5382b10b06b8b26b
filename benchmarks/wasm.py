"""A Python snippet under WebAssembly, beside the host's own Python."""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import command, medians, ms, not_run, report, workspace

from kidglove import KidgloveError, Policy, Sandbox

POLICY = Policy(backend="wasm")
SNIPPETS = {
    "an empty snippet": ("pass", 1),
    "a snippet with json, re and decimal": ("import json, re, decimal; print(json.dumps(re.split('b', 'abc')))", 1),
    "a loop of a million steps": ("print(sum(n * n for n in range(10**6)))", None),
}


def snippet(box, code):
    result = box.run(["python", "-c", code])
    assert result.exit_code == 0, result.stderr


def wasm_snippets(scratch):
    folder = workspace(scratch, "wasm")
    python = [shutil.which("python3", path="/usr/bin") or sys.executable, "-I", "-c"]  # the system's starts fastest
    try:
        box = Sandbox(folder, POLICY)
    except KidgloveError as error:
        return not_run("wasm snippets", error)

    def in_a_new_sandbox():
        fresh = Sandbox(folder, POLICY)
        snippet(fresh, "pass")
        return fresh.close

    with box:
        for name, (code, bound) in SNIPPETS.items():
            rounds = 40 if bound else 3
            times = medians(rounds, ours=lambda code=code: snippet(box, code), host=command([*python, code]))
            beside = f"host Python: {ms(times['host'])}"
            report(f"wasm: {name}", ms(times["ours"]), beside, times["ours"] / times["host"], at_most=bound)
    times = medians(40, ours=in_a_new_sandbox, host=command([*python, "pass"]))
    beside = f"host Python: {ms(times['host'])}"
    return report("wasm: a new sandbox and an empty snippet", ms(times["ours"]), beside, times["ours"] / times["host"])


MEASURES = (wasm_snippets,)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        wasm_snippets(Path(temporary))
