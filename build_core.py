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
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "src/kidglove/core"
PROGRAM = PACKAGE / "kidglove-core"
ZIG = "ziglang>=0.17,<0.18"
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-D_GNU_SOURCE",
    "-D_DARWIN_C_SOURCE",
    "-pthread",
    "-fstack-protector-strong",
    "-Wall",
    "-Wextra",
    "-Wshadow",
)
# It must run in any image, and macOS has no static programs.
SMALL = ("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-s")
STATIC = ("-fPIE", "-static-pie", *SMALL)
STATIC_IN_ZIG = ("-fPIE", "-static", "-pie", *SMALL)
_PROBE = """#include <sys/random.h>
#include <sys/syscall.h>
int main(void) { return !SYS_statx; }
"""
_FIX = "Set KIDGLOVE_CC to another C compiler, or to `zig` for one that the build installs itself"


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


def requirements() -> list[str]:
    return [] if system_compiler() else [ZIG]


def build(
    output: Path = PROGRAM, *, target: str | None = None, flags: tuple[str, ...] = (), static: bool = True
) -> None:
    """A failure ends the process with a message, which an installer shows without a traceback."""
    compiler = None if target else system_compiler()
    if not compiler and not find_spec("ziglang"):
        sys.exit(f"kidglove's core needs a C compiler that can link a static program, or `pip install '{ZIG}'`")
    name, linking = (compiler[0], STATIC) if compiler else ("Zig", STATIC_IN_ZIG)
    target = target or host_target()
    compiler = compiler or (sys.executable, "-m", "ziglang", "cc", "-target", target)
    linking = linking if static and "linux" in target else ()
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f"{output.name}.{os.getpid()}")  # The old one may be running.
    try:
        subprocess.run([*compiler, *FLAGS, *linking, *sorted(PACKAGE.glob("c/*.c")), *flags, "-o", draft], check=True)
    except OSError as error:
        sys.exit(f"kidglove's core was not built: cannot run {name}: {error.strerror}. {_FIX}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"kidglove's core was not built: {name} ended with status {error.returncode}. {_FIX}")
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
            return requirements()

        def initialize(self, version: str, build_data: dict) -> None:
            if version == "editable":
                build()
                return
            # Not in the source tree, which may be read-only, or hold a developer's own build.
            self.folder = tempfile.TemporaryDirectory()
            program = Path(self.folder.name, PROGRAM.name)
            build(program)
            build_data.update(pure_python=False, tag=wheel_tag())
            build_data["force_include"][str(program)] = f"kidglove/core/{PROGRAM.name}"

    return Hook


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Compile the core. Further arguments go to the compiler.", allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=PROGRAM)
    parser.add_argument("--target", help="one of Zig's, such as aarch64-linux-musl")
    parser.add_argument("--dynamic", action="store_true", help="link the C library dynamically, as sanitizers need")
    parser.add_argument("--requirements", action="store_true", help="only name the packages that this host needs")
    options, further = parser.parse_known_args()
    if options.requirements:
        print(*requirements())
    else:
        build(options.output, target=options.target, flags=tuple(further), static=not options.dynamic)
