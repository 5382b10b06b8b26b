"""`kidglove doctor`. Each verdict comes from really starting a sandbox."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError, Policy, Sandbox, __version__
from kidglove.backends import enforcement, native, remedies
from kidglove.backends.landlock import shortcomings
from kidglove.backends.launcher import client
from kidglove.linux import landlock
from kidglove.policy.paths import is_within
from kidglove.policy.places import state_folder
from kidglove.text import printable

# Writing in the workspace must work, and reaching the file beside it must not.
_PROBE = 'echo ok > inside && ! cat "$1" && ! echo changed > "$1"'


def configure(parser: ArgumentParser) -> None:
    """It has no options."""


def main(options: Namespace) -> int:
    system = os.uname()
    print(
        f"kidglove {__version__}, Python {sys.version.split()[0]}, {system.sysname} {system.release} {system.machine}"
    )
    usable = [name for name in ("native", "landlock") if _report(name)]
    print(f"\nstate: {printable(state_folder())}")
    here = os.getcwd()
    if is_within(os.path.realpath(sys.prefix), here) and here not in ("/", os.path.expanduser("~")):
        print(
            "warning: kidglove is installed inside this folder, so a sandbox here could rewrite it."
            " Install it elsewhere, as pipx or `uv tool` do"
        )
    return 0 if "native" in usable else 1


def _report(backend: str) -> bool:
    try:
        seconds = _probe(backend)
    except KidgloveError as error:
        print(f"\n{backend}: unusable: {str(error).partition('. `kidglove doctor`')[0]}")
        if backend == "native" and sys.platform == "linux":
            print("".join(f"\n  {line}".rstrip() for line in remedies.for_this_host().splitlines()))
        return False
    print(f"\n{backend}: works (started and probed in {seconds * 1000:.0f} ms)")
    facts = _native_facts() if backend == "native" else _landlock_facts()
    for label, fact in facts:
        print(f"  {label:<9}{fact}")
    return True


def _probe(backend: str) -> float:
    with tempfile.TemporaryDirectory(prefix="kidglove-doctor-") as folder:
        workspace, outside = f"{folder}/workspace", f"{folder}/outside"
        os.mkdir(workspace)
        with open(outside, "w") as file:
            file.write("kept")
        started = time.monotonic()
        with Sandbox(workspace, Policy(backend=backend)) as box:
            result = box.run(["sh", "-c", _PROBE, "probe", os.path.realpath(outside)], timeout=60)
        if result.exit_code or result.stdout or not os.path.exists(f"{workspace}/inside"):
            raise KidgloveError(f"a trial command misbehaved (status {result.exit_code}): {printable(result.stderr)}")
        return time.monotonic() - started


def _native_facts() -> list[tuple[str, str]]:
    abi = landlock.abi()
    second_layer = f"Landlock ABI {abi}" if abi >= landlock.ABI_MOVE else "no Landlock (it needs ABI 2, Linux 5.19)"
    facts = [("layers", f"namespaces, no capabilities, seccomp, {second_layer}")]
    if os.geteuid() == 0:
        shifted = "an unused host id, where the workspace's filesystem allows; else "
        facts.append(("root", f"runs as {shifted * native.can_shift_root()}user 0 with private files in /etc masked"))
    return facts + _limit_facts(own_user=True, disk="tmpfs size for /tmp; watchdog and rlimit for host folders")


def _landlock_facts() -> list[tuple[str, str]]:
    abi = landlock.abi()
    facts = [("layers", f"no capabilities, seccomp, Landlock ABI {abi}")]
    facts += [("weaker", text) for text in shortcomings(abi)]
    return facts + _limit_facts(own_user=False, disk="watchdog and rlimit")


def _limit_facts(*, own_user: bool, disk: str) -> list[tuple[str, str]]:
    cgroups = client.cgroups()
    facts = [*enforcement.describe(cgroups, own_user=own_user).items(), ("disk", disk)]
    if own_user and "memory" not in cgroups:
        facts.append(("tip", f"for limits that the kernel enforces: {enforcement.DELEGATE} kidglove run ..."))
    return facts
