"""A pinned clock and a seeded random source, by a small library that is preloaded into the agent's programs.

libfaketime 0.9.10 would do both, but under it Python's `time.sleep` fails or its timed waits hang.
"""

import functools
import os
import subprocess
import tempfile

from kidglove.errors import KidgloveError
from kidglove.sandbox.sandbox import Sandbox
from kidglove.text import excerpt
from kidglove.training.task_files import START

_PLACE = "/var/lib/kidglove/pinning.so"
_CLOCK = START + 30 * 60  # Later than the files of all but the longest episodes, or `make` and `tar` would warn.


def install(box: Sandbox, *, clock: bool, random: bool, seed: int) -> dict[str, str]:
    """Returns the variables that switch it on."""
    if not (clock or random):
        return {}
    box.write_file(_PLACE, _library(), user="root")
    variables = {"LD_PRELOAD": _PLACE}
    if clock:
        variables["KIDGLOVE_CLOCK"] = str(_CLOCK)
    if random:
        variables["KIDGLOVE_RANDOM"] = str(seed)
    return variables


@functools.cache
def _library() -> bytes:
    source = os.path.join(os.path.dirname(__file__), "pinning.c")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/pinning.so"
        argv = ["cc", "-O2", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", "-o", built, source, "-lgcc"]
        try:
            subprocess.run(argv, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError) as error:
            said = error.strerror if isinstance(error, OSError) else error.stderr.decode(errors="replace")
            raise KidgloveError(
                "a pinned clock or a seeded random source needs a C compiler on the host, as from"
                f" `apt install gcc libc6-dev` (cc: {excerpt(said or '')})"
            ) from None
        with open(built, "rb") as file:
            return file.read()
