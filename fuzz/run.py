"""Fuzz kidglove's own parsers: `python fuzz/run.py [--seconds N] [TARGET...]`. Python's use atheris, and C's libFuzzer.

Each target starts from its seeds and its earlier corpus, both under build/fuzz, where an input that fails is saved too.
`--replay FILE` runs one input again. Make each finding an ordinary test, beside those of its parser.
"""

import argparse
import ctypes
import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kidglove", "targets"]):
    from targets import TARGETS, core

    from kidglove.core.linux import numbers
    from kidglove.core.linux.syscall import checked, libc, syscall, words

_TIMEOUT = 20  # seconds for one input, after which it counts as a hang
_BIND, _PRIVATE_TREE = 0x1000, 0x44000  # mount's flags
_WHOLE_TREE, _READ_ONLY = 0x8000, 1  # mount_setattr's
SEEDS = {name: seeds for name, (_, seeds) in TARGETS.items()} | core.SEEDS


def _mount(source: bytes, target: Path, kind: bytes = b"", flags: int = 0, options: bytes = b"") -> None:
    checked("mount", libc.mount(source, bytes(target), kind, ctypes.c_ulong(flags), options))


def _change_attributes(path: Path, flags: int, *, add: int = 0, remove: int = 0) -> None:
    wanted = words(add, remove, 0, 0)
    syscall("mount_setattr", -1, bytes(path), flags, wanted, len(wanted))


def confine(folder: Path) -> Path:
    """An archive that does get out of its folder finds the rest read-only. Returns a scratch folder in memory."""
    scratch = folder / "scratch"
    scratch.mkdir(exist_ok=True)
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    checked("unshare", libc.unshare(numbers.NEW_USER | numbers.NEW_MOUNT))
    for name, content in maps.items():
        Path("/proc/self", name).write_text(content)
    _mount(b"none", Path("/"), flags=_PRIVATE_TREE)
    _mount(bytes(folder), folder, flags=_BIND)
    _change_attributes(Path("/"), _WHOLE_TREE, add=_READ_ONLY)
    _change_attributes(folder, 0, remove=_READ_ONLY)
    _mount(b"none", scratch, b"tmpfs", options=b"size=64m")
    return scratch


def fuzz(name: str, folder: Path, seconds: int, replay: str | None) -> None:
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-timeout={_TIMEOUT}", f"-artifact_prefix={folder}/{name}-"]
    flags += ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", replay or str(corpus)]
    if name in core.SEEDS:
        program = core.build(name, folder / "programs")
        os.execv(program, [program, *flags])
    os.environ["TMPDIR"] = str(confine(folder))
    # kidglove loads much of itself only on first use.
    with atheris.instrument_imports(include=["kidglove"]):
        atheris.Setup([name, *flags], TARGETS[name][0])
        atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: all of {', '.join(SEEDS)}")
    parser.add_argument("--seconds", type=int, default=45, help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/fuzz")
    parser.add_argument("--replay", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(SEEDS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    if options.replay and len(options.targets) != 1:
        parser.error("--replay needs exactly one target")
    failed = []
    for name in options.targets or SEEDS:
        print(f"== {name}", flush=True)
        child = os.fork()  # A fresh interpreter would take seconds to instrument its imports again.
        if not child:
            fuzz(name, options.folder.resolve(), options.seconds, options.replay)  # ends the process
        if os.waitpid(child, 0)[1]:
            failed.append(name)
    print(f"findings in: {', '.join(failed)}" if failed else "no findings")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
