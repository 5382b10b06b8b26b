"""Timing and reporting. Rivals take turns within one run, so that a busy machine slows them alike."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

KIDGLOVE = str(Path(sys.executable).with_name("kidglove"))
GB = 10**9
BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true"]
SRT_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
}


def medians(rounds, **rivals):
    return {name: statistics.median(times) for name, times in samples(rounds, **rivals).items()}


def samples(rounds, *, warm_up=2, **rivals):
    """Seconds for each. A rival may return a function that tidies up, which is not timed."""
    took = {name: [] for name in rivals}
    for turn in range(warm_up + rounds):
        for name, work in rivals.items():
            started = time.perf_counter()
            tidy = work()
            if turn >= warm_up:
                took[name].append(time.perf_counter() - started)
            if callable(tidy):
                tidy()
    return took


def command(argv, **options):
    def work():
        subprocess.run(argv, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)

    return work


def find_peer(name):
    peers = os.environ.get("KIDGLOVE_PEERS", str(Path(__file__).parents[1] / ".peers"))
    if name == "codex":  # the native binary, without the Node wrapper
        return next(map(str, Path(peers).glob("node_modules/@openai/codex-linux-*/vendor/*/*/codex")), None)
    return shutil.which(name, path=f"{peers}/node_modules/.bin:{os.environ['PATH']}")


def has_sandlock():
    try:
        import sandlock
    except ImportError:
        return False
    return sandlock.landlock_abi_version() >= sandlock.min_landlock_abi()


def run_in_sandlock():
    import sandlock

    readable = list(filter(os.path.exists, ("/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev")))
    assert sandlock.Sandbox(fs_readable=readable).run(["true"]).success


def workspace(scratch, name):
    (scratch / name).mkdir(exist_ok=True)
    return scratch / name


def field(pid, file, key):
    try:
        words = Path(f"/proc/{pid}/{file}").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(words[words.index(key) + 1]) if key in words else 0


def descendants():
    parents = {int(entry.name): field(entry.name, "status", "PPid:") for entry in Path("/proc").glob("[0-9]*")}
    tree = [os.getpid()]
    for pid in tree:
        tree += [child for child, parent in parents.items() if parent == pid]
    return tree[1:]


def tree_memory():
    """Bytes, of this process and all beneath it, with shared pages counted once."""
    return sum(field(pid, "smaps_rollup", "Pss:") for pid in (os.getpid(), *descendants())) * 1024


def ms(seconds):
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f} ms"


def report(measure, ours, peer, ratio, *, at_most=None, at_least=None):
    if at_most is None and at_least is None:
        verdict = ""
    else:
        met = ratio <= at_most if at_least is None else ratio >= at_least
        bound = f"at most {at_most:g}x" if at_least is None else f"at least {at_least:g}x"
        verdict = f"{bound}: {'met' if met else 'MISSED'}"
    print(f"| {measure} | {ours} | {peer} | {ratio:.{2 if ratio >= 0.01 else 4}f}x | {verdict} |", flush=True)


def not_run(measure, why):
    print(f"| {measure} | not run: {why} | | | |", flush=True)
