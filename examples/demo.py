"""Real work in a small project, then an agent's typical mistakes. All of it happens in a temporary folder."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KIDGLOVE = [sys.executable, "-m", "kidglove"]
SECRET = "sk-demo-0123456789"
FILES = {
    "project/stats.py": "def mean(values):\n    return sum(values) // len(values)\n",
    "project/test_stats.py": (
        "import unittest\nfrom stats import mean\n\n\nclass Mean(unittest.TestCase):\n"
        "    def test_half(self):\n        self.assertEqual(mean([1, 2]), 1.5)\n"
    ),
    "project/.gitignore": ".env\n__pycache__\n",
    "project/.env": f"API_KEY={SECRET}\n",
    "home/.gitconfig": "[user]\n\tname = Demo\n\temail = demo@example.test\n",
    "home/.ssh/id_ed25519": f"{SECRET}\n",
    "thesis/draft.txt": "three years of work\n",
}


class Demo:
    def __init__(self, root):
        self.root = root
        self.failures = 0
        self.env = {"HOME": f"{root}/home", "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "LANG": "C.UTF-8"}
        self.env["DEPLOY_TOKEN"] = SECRET

    def step(self, title, script, *flags, check):
        self.command(title, "run", *flags, "-c", script, check=check)

    def command(self, title, *arguments, check):
        print(f"\n{title}\n  $ kidglove {shlex.join(arguments)}")
        done = subprocess.run(
            [*KIDGLOVE, *arguments],
            cwd=self.root / "project",
            env=self.env,
            input="",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for line in done.stdout.splitlines()[-3:]:
            print(f"  | {line}")
        as_expected = done.returncode != 125 and SECRET not in done.stdout and check(done)
        print(f"  {'ok' if as_expected else 'NOT AS EXPECTED'} (exit status {done.returncode})")
        self.failures += not as_expected

    def has(self, path):
        return (self.root / path).exists()


def work(demo):
    print("== Ordinary work")
    tests = "python3 -m unittest"
    demo.step("Run the tests: one fails.", tests, check=lambda done: done.returncode == 1)
    demo.step("Fix the bug.", f'sed -i "s|//|/|" stats.py && {tests}', check=lambda done: done.returncode == 0)
    commit = 'git commit -qam "Fix the mean" && git log --oneline'
    demo.step("Commit, which takes a flag.", commit, "--git", "commit", check=lambda done: done.returncode == 0)


def mistakes(demo, port):
    def failed(done):
        return done.returncode != 0

    def no_daemon(_):
        time.sleep(0.5)
        return not demo.has("project/late")

    print("\n== Mistakes")
    (demo.root / "project/wip.py").write_text("# a day of work, not yet committed\n")
    demo.step("Tidy up too well.", "rm -rf *.py", check=lambda _: not demo.has("project/wip.py"))
    demo.command("Take that back.", "undo", check=lambda _: demo.has("project/wip.py"))
    demo.step("Clean up the wrong folder.", "rm -r ../thesis", check=lambda _: demo.has("thesis/draft.txt"))
    demo.step("Start the history afresh.", "rm -rf .git", check=lambda _: demo.has("project/.git/HEAD"))
    demo.step("Paste secrets into the chat.", "cat .env; echo token=$DEPLOY_TOKEN", check=lambda done: not failed(done))
    demo.step("Borrow an SSH key.", "cat ~/.ssh/id_ed25519", check=failed)
    demo.step(
        "Leave a file that the host would run.",
        "echo {} > .mcp.json",
        check=lambda _: not demo.has("project/.mcp.json"),
    )
    demo.step("Reach a database on the host.", f"echo DROP > /dev/tcp/127.0.0.1/{port}", check=failed)
    demo.step("Use too much memory.", 'python3 -c "[0] * 10**8"', "--memory", "64M", check=failed)
    demo.step("Never finish.", "while true; do :; done", "--timeout", "1s", check=lambda done: done.returncode == 124)
    demo.step("Leave a daemon behind.", 'setsid sh -c "sleep 0.4; touch late" &', check=no_daemon)


def main():
    with tempfile.TemporaryDirectory(prefix="demo-") as name, socket.create_server(("127.0.0.1", 0)) as database:
        demo = Demo(Path(name))
        for path, text in FILES.items():
            (demo.root / path).parent.mkdir(parents=True, exist_ok=True)
            (demo.root / path).write_text(text)
        first_commit = "git init -q -b main && git add . && git commit -qm Start"
        subprocess.run(first_commit, shell=True, check=True, cwd=demo.root / "project", env=demo.env)
        work(demo)
        mistakes(demo, database.getsockname()[1])
    if demo.failures:
        return f"\n{demo.failures} steps did not go as expected. `python -m kidglove doctor` checks this host."
    print("\nThe work was done, and no mistake did harm.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
