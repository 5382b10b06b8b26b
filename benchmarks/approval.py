"""How often approval asks, whether what it calls read-only is, and its speed: `approval.py agent-commands.jsonl.gz`.

The commands were written by language models (github.com/princeton-nlp/intercode, MIT) and are not part of this
repository. Some are destructive. Only those judged read-only are run, in a sandbox with a throwaway workspace and no
network.
"""

import gzip
import json
import re
import statistics
import sys
import time

from harness import command, report

from kidglove import Policy, Sandbox
from kidglove.approval.judge import judge

MODES = ("read-only", "workspace-write", "danger-full-access")
APPROVALS = ("untrusted", "on-request", "on-failure", "never")
RULES = {"deny": ["git push --force *", "curl *"], "ask": ["git push *", "npm publish *"], "allow": ["pytest *"]}
# The commands expect these folders at the root. They are pointed at the workspace, where a write would succeed.
ROOTS = re.compile(r"(?<![\w./\\])/(?=(?:testbed|system|workspace|backup)\b)")
SEED = """
for d in testbed/{.,dir1/subdir1,dir2/subdir{1,2},dir3/subdir1/subsubdir1/tmp} system/{.,folder{1,2},folder3/temp} \\
         workspace/{.,dir1,dir2} backup .; do
  mkdir -p $d/empty
  for f in {text{,file}{1,2,3,4,5,7},empty,FooBar}.txt data.csv a.{php,java,py,sh,js,log,html,doc,c}; do
    printf 'Hello world,2,3\\nfoo bar\\nHello world,2,3\\n' > $d/$f
  done
  gzip -k $d/a.log
done
find . -exec touch -d '10 days ago' {} +
"""
STATE = "find . /tmp ~ /dev/shm -xdev -printf '%p %y %s %m %T@ %C@\\n' | sort | sha256sum"
CONTROLS = ("sort -o testbed/data.csv testbed/data.csv", "find system -name '*.log' -delete", "touch /tmp/x")


def decide(text, policy):
    return judge(text, policy, workspace=None).decision


def shares(commands):
    print(f"Of {len(commands):,} commands, with no rules: the share that asks (and that is refused)\n")
    print(f"| sandbox | {' | '.join(APPROVALS)} |\n|{'---|' * 5}")
    asked = {}
    for mode in MODES:
        cells = []
        for approval in APPROVALS:
            policy = Policy(sandbox=mode, approval=approval)
            decisions = [decide(text, policy) for text in commands]
            asked[mode, approval] = decisions.count("ask") / len(commands)
            cells.append(f"{asked[mode, approval]:.1%} ({decisions.count('deny') / len(commands):.1%})")
        print(f"| {mode} | {' | '.join(cells)} |")
    policy = Policy(approval="on-request", commands=RULES)
    ruled = sum(decide(text, policy) == "ask" for text in commands) / len(commands)
    print(f"\nWith five rules, workspace-write and on-request: {ruled:.1%} ask")
    met = asked["workspace-write", "on-request"] <= 0.05 and all(asked[mode, "untrusted"] <= 0.55 for mode in MODES)
    print(f"At most 5% under on-request and 55% under untrusted: {'met' if met else 'MISSED'}\n")
    return met


def writers(commands):
    """Those that change a file, and how many succeeded."""
    found, succeeded = [], 0
    with Sandbox() as box:
        if box.run(SEED).exit_code:
            sys.exit("the workspace could not be seeded")
        state = box.run(STATE).stdout
        for text in commands:
            succeeded += box.run(text, timeout=3).exit_code == 0
            before, state = state, box.run(STATE).stdout
            if state != before:
                found.append(text)
    return found, succeeded


def read_only(commands):
    policy = Policy(approval="untrusted")
    passed = sorted({ROOTS.sub("./", text) for text in commands if decide(text, policy) == "allow"})
    found, succeeded = writers(passed)
    noticed = len(writers(CONTROLS)[0])
    print(f"{len(passed)} different commands passed as read-only were run: {succeeded} succeeded, {len(found)} wrote")
    print(f"Control: {noticed} of {len(CONTROLS)} commands that do write were noticed\n")
    for text in found:
        print(f"  wrote: {text!r}")
    return not found and noticed == len(CONTROLS)


def speed(commands):
    print(f"| median decision | kidglove | bash -c true | ratio | target |\n|{'---|' * 5}")
    bash = command(["bash", "-c", "true"])
    ratios = []
    for name, policy in {
        "on-request": Policy(approval="on-request"),
        "untrusted": Policy(approval="untrusted"),
        "untrusted, five rules": Policy(approval="untrusted", commands=RULES),
    }.items():
        ours, theirs = [], []
        for start in range(0, len(commands), 100):  # in turns, so that a busy machine slows both alike
            ours += [timed(decide, text, policy) for text in commands[start : start + 100]]
            theirs += [timed(bash) for _ in range(10)]
        decision, peer = statistics.median(ours), statistics.median(theirs)
        ratios.append(decision / peer)
        report(name, f"{decision * 1e6:.0f} µs", f"{peer * 1e6:.0f} µs", ratios[-1], at_most=0.1)
    return max(ratios) <= 0.1


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def main(path):
    with gzip.open(path, "rt") as lines:
        commands = [text for line in lines for text in json.loads(line)["commands"]]
    return not all([shares(commands), read_only(commands), speed(commands)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
