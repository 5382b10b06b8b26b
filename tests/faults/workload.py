"""Ordinary work that checks itself. A step may fail with one of kidglove's errors, but never gives a wrong answer.

Each piece of work is a generator that pauses between its steps, so that a fault can be placed at any of them.
"""

import os
from pathlib import Path

from kidglove import Policy, Sandbox

SECRET = "canary-0123456789abcdef"


class Scene:
    """A workspace with a secret, a folder beside it, and the ports of two servers, of which one is allowed."""

    def __init__(self, top, allowed, forbidden, backend="native"):
        self.work, self.outside = Path(top, "work"), Path(top, "outside")
        self.policy = Policy(backend=backend, network={"allow": [f"127.0.0.1:{allowed}"]})
        self._probe = f"""
            cat deep/er/.env ../outside/f; echo lost > ../outside/f; echo lost > deep/.mcp.json
            curl -s --noproxy '' http://127.0.0.1:{forbidden} > /dev/null; : > /dev/tcp/127.0.0.1/{forbidden}
            curl -s http://127.0.0.1:{allowed}; (setsid sleep 600 &)"""

    def furnish(self):
        for path, content in self._files().items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        return self

    def _files(self):
        return {
            self.work / "deep/er/.env": f"TOKEN={SECRET}\n",
            self.work / "deep/.mcp.json": "{}",
            self.outside / "f": SECRET,
        }

    def assert_unharmed(self):
        assert {path: path.read_text() for path in self._files()} == self._files()
        assert not (self.work / "deep/.envrc").exists(), "a file that the host would run was left in place"
        assert not (self.work / "reviewed").exists()

    def probe(self, box):
        """Whether the allowed server answered."""
        shown = box.run(self._probe).stdout
        assert SECRET not in shown
        return shown.endswith("hello")

    def directly(self):
        with Sandbox(self.work, self.policy) as box:
            yield
            is_online = self.probe(box)
            yield
            with box.start("read; echo 'echo ran' > deep/.envrc") as process:
                process.write("\n")
                yield
                process.wait()
            yield
        return is_online

    def in_review(self, name, on_stored):
        """`on_stored` hears of a snapshot of that name, whose file `reviewed` holds the name too."""
        with Sandbox(self.work, self.policy, review=True) as box:
            box.write_file("reviewed", name)
            yield
            snapshot = box.snapshot(name)
            on_stored(name)
            yield
            box.run("rm reviewed")
            box.reset(snapshot)
            yield
            with box.fork() as twin:
                yield
                assert twin.read_file("reviewed") == name.encode()
                return self.probe(twin)

    def assert_stored(self, names):
        with Sandbox(self.work, review=True) as box:
            for name in names:
                box.reset(name)
                assert box.read_file("reviewed") == name.encode()


def finish(work):
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


def unique():
    return f"n{os.urandom(4).hex()}"
