"""The read, write and edit tools.

Each is a plain command in the sandbox. So it has a command's rights, meets the same rules and questions, is in the
audit log, and has its refusals explained. A file is written in place, which keeps its mode and its links.
"""

from __future__ import annotations

import hashlib
import os
import shlex

from kidglove.integrations.mcp import text_files
from kidglove.integrations.mcp.calls import Call
from kidglove.integrations.mcp.text_files import Unfit
from kidglove.sandbox.results import Result
from kidglove.sandbox.sandbox import Sandbox
from kidglove.text import printable

LARGEST_FILE = 8 << 20
_TIMEOUT = 30  # A FIFO would keep the command waiting for ever.
_CHECKSUM_DIGITS = 16
_PREVIEW_LINES = 20
_PREVIEW_WIDTH = 200


class Files:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def read(self, path: str, offset: int, limit: int) -> str:
        return text_files.excerpt(self._load(path), offset, limit)

    def write(self, call: Call, path: str, content: str) -> str:
        call.details = _preview("+", content)
        data = content.encode()
        folder = os.path.dirname(path)
        self._store(path, data, first=f"mkdir -p {_word(folder)} && " if folder else "")
        return f"Wrote {len(data)} bytes to {path}."

    def edit(self, call: Call, path: str, old: str, new: str) -> str:
        before = self._load(path)
        after, line = text_files.replace_once(before, old, new)
        call.details = _preview("-", old) + _preview("+", new)
        # The person may save the file while a question is open. And a grant may reveal that what was read was a mask.
        checksum = hashlib.sha256(before).hexdigest()[:_CHECKSUM_DIGITS]
        self._store(path, after, first=f"sha256sum < {_word(path)} | grep -q ^{checksum} && ")
        return f"Replaced the text at line {line} of {path}."

    def _load(self, path: str) -> bytes:
        result = self._sandbox.run(f"head -c {LARGEST_FILE + 1} {_word(path)}", timeout=_TIMEOUT)
        if result.limit == "output" or len(result.stdout_bytes) > LARGEST_FILE:
            raise Unfit(
                f"{path} is over {LARGEST_FILE >> 20} MiB, or over the policy's output limit:"
                " use run, with grep or sed, to work on part of it"
            )
        _check(result, f"{path} was not read")
        return result.stdout_bytes

    def _store(self, path: str, content: bytes, first: str = "") -> None:
        if len(content) > LARGEST_FILE:
            raise Unfit(f"{path} would be over {LARGEST_FILE >> 20} MiB: have a command generate it instead")
        result = self._sandbox.run(f"{first}cat > {_word(path)}", stdin=content, timeout=_TIMEOUT)
        if result.exit_code == 1 and not (result.stderr or result.denials or result.limit):  # grep's silent no
            raise Unfit(f"{path} is no longer as it was read, so nothing was written: read it again")
        _check(result, f"writing {path} failed")
        full = os.path.normpath(os.path.join(self._sandbox.workspace, path))
        for denial in result.denials:  # The write may have succeeded, and the file have been set aside afterwards.
            if f"{full}/".startswith(f"{denial.target}/"):
                raise Unfit(str(denial))


def _word(path: str) -> str:
    if not path or "\0" in path:
        raise Unfit("path is empty or holds a NUL: give an absolute path, or one relative to the workspace")
    if path == "~" or path.startswith("~/"):
        raise Unfit("~ is not expanded: give an absolute path, or one relative to the workspace")
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def _check(result: Result, what: str) -> None:
    if result.exit_code == 0 and not result.limit:
        return
    causes = [str(denial) for denial in result.denials] or [result.stderr.strip()[-1000:]]
    if result.limit:
        causes.append("it is not a regular file" if result.limit == "timeout" else f"the {result.limit} limit was hit")
    raise Unfit(f"{what}: {'; '.join(filter(None, causes))}")


def _preview(sign: str, text: str) -> list[str]:
    lines = text.removesuffix("\n").split("\n") if text else []
    shown = [line[:_PREVIEW_WIDTH] + "…" * (len(line) > _PREVIEW_WIDTH) for line in lines[:_PREVIEW_LINES]]
    rest = [f"  ({len(lines) - len(shown)} more lines are not shown)"] * (len(lines) > len(shown))
    return [f"  {sign} {printable(line)}" for line in shown] + rest
