"""Print every figure beside its peer, as a Markdown table. Name measures to run only those."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import desktop
import egress
import fleet
import images
import interpreter
import live_folder
import microvm
import no_namespaces
import runtimes
import sandbox
import service
import state
import training
import wasm


def main():
    measures = {
        measure.__name__: measure
        for measure in (
            *sandbox.MEASURES,
            *live_folder.MEASURES,
            *no_namespaces.MEASURES,
            *state.MEASURES,
            *desktop.MEASURES,
            *training.MEASURES,
            *images.MEASURES,
            *egress.MEASURES,
            *runtimes.MEASURES,
            *microvm.MEASURES,
            *service.MEASURES,
            *interpreter.MEASURES,
            *fleet.MEASURES,
            *wasm.MEASURES,
        )
    }
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"no such measure: {', '.join(sorted(unknown))}. There are: {', '.join(measures)}")
    user = "root" if os.geteuid() == 0 else "an ordinary user"
    print(f"Linux {platform.release()}, {os.cpu_count()} cores, Python {platform.python_version()}, as {user}\n")
    print("| measure | kidglove | beside | ratio | target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["XDG_STATE_HOME"] = f"{scratch}/state"
        for name in sys.argv[1:] or measures:
            measures[name](Path(scratch))


if __name__ == "__main__":
    main()
