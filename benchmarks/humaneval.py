"""Run each HumanEval reference solution in a fresh sandbox: `humaneval.py HumanEval.jsonl.gz`.

The data is OpenAI's (github.com/openai/human-eval, MIT) and is not part of this repository.
"""

import gzip
import json
import subprocess
import sys
import time

from kidglove import Sandbox

PYTHON = ["/usr/bin/python3", "-"]


def sandboxed(program):
    with Sandbox() as box:
        return box.run(PYTHON, stdin=program, timeout=60).exit_code


def plain(program):
    return subprocess.run(PYTHON, input=program.encode(), capture_output=True, timeout=60).returncode


def main(path):
    with gzip.open(path, "rt") as lines:
        tasks = [json.loads(line) for line in lines]
    programs = [f"{t['prompt']}{t['canonical_solution']}\n{t['test']}\ncheck({t['entry_point']})" for t in tasks]
    failures = 0
    for run in (sandboxed, plain):
        started = time.perf_counter()
        passed = sum(run(program) == 0 for program in programs)
        print(f"{run.__name__}: {passed} of {len(programs)} in {time.perf_counter() - started:.1f} s")
        failures += len(programs) - passed
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
