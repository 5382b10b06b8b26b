"""Compiles kidglove's core. It is the package's build hook, and `python build_core.py --help` runs it by hand.

The system's compiler is used if it can link a static program, and otherwise Zig's, which the build then installs from
the package `ziglang`. KIDGLOVE_CC names another: a command, or `zig`.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "src/kidglove/core"
PROGRAM = PACKAGE / "kidglove-core"
ZIG = "ziglang>=0.17,<0.18"
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-D_GNU_SOURCE",
    "-D_DARWIN_C_SOURCE",
    "-fstack-protector-strong",
    "-Wall",
    "-Wextra",
    "-Wshadow",
)
# It must run in any image, and macOS has no static programs.
STATIC = ("-fPIE", "-static-pie", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-s")
_PROBE = """#include <sys/random.h>
#include <sys/syscall.h>
int main(void) { return !SYS_statx; }
"""


def host_target() -> str:
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    return f"{machine}-macos.11.0" if sys.platform == "darwin" else f"{machine}-linux-musl"


@cache
def system_compiler() -> tuple[str, ...] | None:
    asked = os.environ.get("KIDGLOVE_CC")
    if asked:
        return None if asked == "zig" else tuple(shlex.split(asked))
    is_linux = sys.platform == "linux"
    with tempfile.TemporaryDirectory() as folder:
        argv = ["cc", *(STATIC if is_linux else ()), "-xc", "-", "-o", f"{folder}/probe"]
        try:
            subprocess.run(
                argv, input=_PROBE if is_linux else "int main(void) {}", text=True, capture_output=True, check=True
            )
        except (OSError, subprocess.CalledProcessError):
            return None
    return ("cc",)


def build(
    output: Path = PROGRAM, *, target: str | None = None, flags: tuple[str, ...] = (), static: bool = True
) -> None:
    compiler = None if target else system_compiler()
    target = target or host_target()
    compiler = compiler or (sys.executable, "-m", "ziglang", "cc", "-target", target)
    linking = STATIC if static and "linux" in target else ()
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f"{output.name}.{os.getpid()}")  # The old one may be running.
    subprocess.run([*compiler, *FLAGS, *linking, *sorted(PACKAGE.glob("c/*.c")), *flags, "-o", draft], check=True)
    draft.chmod(0o755)
    draft.replace(output)


def wheel_tag() -> str:
    """The program needs no library of the host's, so one wheel serves every Python and C library."""
    machine = platform.machine()
    if sys.platform == "darwin":
        return f"py3-none-macosx_{platform.mac_ver()[0].partition('.')[0]}_0_{machine}"
    return f"py3-none-manylinux_2_17_{machine}.musllinux_1_1_{machine}"


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def dependencies(self) -> list[str]:
            return [] if system_compiler() else [ZIG]

        def initialize(self, _version: str, build_data: dict) -> None:
            build()
            build_data.update(pure_python=False, tag=wheel_tag())
            build_data["artifacts"].append("/src/kidglove/core/kidglove-core")

    return Hook


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Compile the core. Further arguments go to the compiler.", allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=PROGRAM)
    parser.add_argument("--target", help="one of Zig's, such as aarch64-linux-musl")
    parser.add_argument("--dynamic", action="store_true", help="link the C library dynamically, as sanitizers need")
    options, further = parser.parse_known_args()
    try:
        build(options.output, target=options.target, flags=tuple(further), static=not options.dynamic)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
