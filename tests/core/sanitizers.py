"""`make test-sanitizers`: tests, on a copy of the package whose core is built with ASan and UBSan.

Arguments go to pytest, in place of the usual choice. Any report fails the run, even if every test passes.
"""

import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
TESTS = (
    *("tests/conformance", "tests/service/test_files.py", "tests/core"),
    # A VM's first process has no C library to load. gVisor is slow, and adds only the saving of memory.
    *("-k", "not microvm and not abi4 and (not gvisor or test_snapshots)"),
    *("-n", "3", "--dist", "worksteal"),
)
FLAGS = (
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-static-libasan", "-static-libubsan"),
    *("-O1", "-g", "-fno-omit-frame-pointer", "-Werror", "-Wl,--wrap=fill"),
    "-no-pie",  # Older sanitizers collide with the addresses that newer kernels choose.
)
HEADER = struct.Struct("=QQ")  # how many programs have started, and how many bytes they have reported
ROOM = 1 << 20
PROGRAM = "kidglove/core/kidglove-core"


def build(folder, reports):
    ignored = shutil.ignore_patterns("kidglove-core*")
    core = shutil.copytree(CHECKOUT / "src/kidglove", folder / "kidglove", ignore=ignored) / "core"
    argv = [sys.executable, CHECKOUT / "build_core.py", "--dynamic", "--output", folder / PROGRAM, *FLAGS]
    argv += [f"-I{core}/c", f'-DREPORTS="{reports}"', HERE / "sanitizer_reports.c"]
    return subprocess.run(argv, env=os.environ | {"KIDGLOVE_CC": "gcc"}).returncode == 0


def with_lines(report, program):
    """The core's processes cannot read their own program, so its addresses are looked up here."""

    @cache
    def line_at(address):
        argv = ["addr2line", "--functions", "--pretty-print", "--basenames", "-e", program, address]
        return subprocess.run(argv, capture_output=True, text=True).stdout.strip()

    return re.sub(r"\(\S*(?:kidglove-core|/init)\+(0x\w+)\)", lambda found: line_at(found[1]), report)


def main():
    # Some tests become another user, who must reach both the copy and the reports.
    with tempfile.TemporaryDirectory(prefix="kidglove-sanitizers-", dir="/var/tmp") as name:
        folder, reports = Path(name), Path(name, "reports")
        folder.chmod(0o755)
        reports.write_bytes(bytes(HEADER.size + ROOM))
        reports.chmod(0o666)
        if not build(folder, reports):
            return "the sanitized core needs gcc, with its libasan and libubsan"
        path = os.pathsep.join(filter(None, (name, os.environ.get("PYTHONPATH"))))
        argv = [sys.executable, "-m", "pytest", "-q", *(sys.argv[1:] or TESTS)]
        status = subprocess.run(argv, cwd=CHECKOUT, env=os.environ | {"PYTHONPATH": path}).returncode
        content = reports.read_bytes()
        starts, used = HEADER.unpack_from(content)
        if used:
            report = content[HEADER.size :][:used].decode(errors="replace")
            return f"{with_lines(report, folder / PROGRAM)}\nFAILED: the sanitizers reported the above"
    if not starts:
        return "FAILED: no test ran the sanitized core"
    print(f"no report from {starts} runs of the sanitized core")
    return status


if __name__ == "__main__":
    sys.exit(main())
