"""Turn a HumanEval file into task folders, which `kidglove env run FOLDER` then grades.

    python humaneval_tasks.py HumanEval.jsonl.gz FOLDER

The data is OpenAI's (github.com/openai/human-eval, MIT) and is not part of this repository.
"""

import gzip
import json
import re
import shlex
import sys
from pathlib import Path

INSTRUCTION = "Complete this Python function, and save all of it as /workspace/solution.py.\n\n```python\n{}```\n"
# Only that one file reaches the grader, so nothing else that the agent plants can act there.
SETTINGS = """artifacts = ["/workspace/solution.py"]

[verifier]
environment_mode = "separate"
timeout_sec = 60
"""
# A missing, wrong or endless solution scores 0. A missing Python is a broken grader, and gives no reward.
GRADER = """#!/bin/sh
timeout -s KILL 20 python3 -I /tests/check.py
case $? in
42) echo 1 > /logs/verifier/reward.txt ;;
125 | 126 | 127) ;;
*) echo 0 > /logs/verifier/reward.txt ;;
esac
"""
# The exit status is not 0, so that a bare `exit()` does not pass. The solution still runs in this process.
CHECK = """with open("/workspace/solution.py") as file:
    exec(file.read())
{test}
check({entry_point})
raise SystemExit(42)
"""


def write_task(problem, parent):
    folder = parent / re.sub(r"\W+", "-", problem["task_id"]).lower()
    answer = shlex.quote(problem["prompt"] + problem["canonical_solution"])
    files = {
        "instruction.md": INSTRUCTION.format(problem["prompt"]),
        "task.toml": SETTINGS,
        "solution/solve.sh": f"#!/bin/sh\nprintf %s {answer} > /workspace/solution.py\n",
        "tests/test.sh": GRADER,
        "tests/check.py": CHECK.format(**problem),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def read_problems(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def main(source, destination):
    try:
        folders = [write_task(problem, Path(destination)) for problem in read_problems(source)]
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot turn {source} into tasks: {error!r}")
    print(f"{len(folders)} tasks in {destination}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
