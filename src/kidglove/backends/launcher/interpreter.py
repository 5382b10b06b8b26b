"""How the zygote's interpreter is executed."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# Ubuntu grants user namespaces by executable path. A copy of the interpreter here, owned by root, can be
# granted them without giving them to every Python program.
LAUNCHERS = "/usr/local/libexec/kidglove"

PACKAGE_PARENT = os.path.abspath(__file__).rsplit("/", 4)[0]
_MAIN = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from kidglove import loading; loading.take_shortcut();"
    " from kidglove.backends.launcher.zygote import main; main()"
)


def launcher_path() -> str:
    """The name changes with the interpreter's build, so an outdated copy is never used."""
    build = os.stat(sys.executable)
    return f"{LAUNCHERS}/launcher-{sys.version_info[0]}.{sys.version_info[1]}-{build.st_size:x}-{int(build.st_mtime):x}"


def least_environment() -> dict[str, str]:
    """The least that this interpreter needs to start."""
    names = ["LD_LIBRARY_PATH", "PYTHONHOME"]
    if sys.getfilesystemencoding() != "utf-8":
        names += ["LC_ALL", "LC_CTYPE", "LANG"]  # both sides must spell file names alike
    return {name: os.environ[name] for name in names if name in os.environ}


def command() -> tuple[list[str], dict[str, str]]:
    env = least_environment()
    utf8 = sys.getfilesystemencoding() == "utf-8"
    executable = sys.executable
    if os.path.isdir(LAUNCHERS) and os.access(launcher_path(), os.X_OK):
        executable = launcher_path()
        env["PYTHONHOME"] = f"{sys.base_prefix}:{sys.base_exec_prefix}"
        env.setdefault("LD_LIBRARY_PATH", f"{sys.base_prefix}/lib")
    # -S and -P: nothing is imported from site-packages or the current folder.
    options = ["-S", "-P", "-X", f"utf8={utf8:d}", "-X", "no_debug_ranges"]  # The last makes each fork smaller.
    return [executable, *options, "-c", _MAIN, PACKAGE_PARENT], env


def spawn_in_session(argv: list[str], env: Mapping[str, str], **options: Any) -> int:
    """`os.posix_spawn`, into a session of its own. That keeps the terminal, and Ctrl-C, away from it."""
    try:
        return os.posix_spawn(argv[0], argv, env, setsid=True, **options)
    except NotImplementedError:  # a Python that was built against an old C library, as conda's is
        # It forks only for a group's leader, so the process id holds.
        program = "/bin/setsid" if os.path.exists("/bin/setsid") else "/usr/bin/setsid"
        return os.posix_spawn(program, [program, *argv], env, **options)
