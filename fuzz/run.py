"""Fuzz kidglove's own parsers with atheris: `python fuzz/run.py [--seconds N] [TARGET...]`.

Each target starts from its seeds and its earlier corpus, both under build/fuzz, where an input that fails is saved too.
`--replay FILE` runs one input again. Make each finding an ordinary test, beside those of its parser.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kidglove", "targets"]):
    from targets import TARGETS

    from kidglove.core.linux import mounts, namespaces

_TIMEOUT = 20  # seconds for one input, after which it counts as a hang


def confine(folder: Path) -> Path:
    """An archive that does get out of its folder finds the rest read-only. Returns a scratch folder in memory."""
    scratch = folder / "scratch"
    scratch.mkdir(exist_ok=True)
    namespaces.unshare_as_self(namespaces.MOUNT, as_root=True)
    mounts.stop_propagation()
    writable = mounts.clone(mounts.open_exact(str(folder)))
    mounts.restrict(mounts.open_exact("/"), mounts.READ_ONLY)
    mounts.attach(writable, mounts.open_exact(str(folder)))
    mounts.attach(mounts.create("tmpfs", 0, size=64 << 20), mounts.open_exact(str(scratch)))
    return scratch


def fuzz(name: str, folder: Path, seconds: int, replay: str | None) -> None:
    check, seeds = TARGETS[name]
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    os.environ["TMPDIR"] = str(confine(folder))
    flags = [f"-max_total_time={seconds}", f"-timeout={_TIMEOUT}", f"-artifact_prefix={folder}/{name}-"]
    atheris.Setup([name, *flags, "-verbosity=0", "-print_final_stats=1", replay or str(corpus)], check)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=45, help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/fuzz")
    parser.add_argument("--replay", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    if len(options.targets) == 1:
        fuzz(options.targets[0], options.folder.resolve(), options.seconds, options.replay)  # ends the process
    if options.replay:
        parser.error("--replay needs exactly one target")
    failed = []
    for name in options.targets or TARGETS:
        print(f"== {name}", flush=True)
        argv = [sys.executable, __file__, name, f"--seconds={options.seconds}", f"--folder={options.folder}"]
        if subprocess.run(argv).returncode:
            failed.append(name)
    print(f"findings in: {', '.join(failed)}" if failed else "no findings")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
