"""The agent's actions with their screenshots, as one HTML page that can be opened at any moment."""

import html
import os
import time

from kidglove.errors import KidgloveError
from kidglove.integrations.desktop.actions import encoded
from kidglove.text import printable

LARGEST = 1 << 29
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="kidglove-recording-version" content="1">
<title>kidglove desktop recording</title>
<style>
body { max-width: 70em; margin: 2em auto; padding: 0 2em; font: 15px system-ui, sans-serif; }
li { margin-bottom: 2em; overflow-wrap: anywhere; }
time { margin-right: 1em; color: #555; }
img { display: block; max-width: 100%; margin-top: 0.5em; border: 1px solid #bbb; }
</style>
<h1>Desktop recording</h1>
<ol>
"""


class Recording:
    """Without a path it keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = path
        self._file = None
        if path is not None:
            try:
                self._file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
            except OSError as error:
                name = printable(os.fspath(path))
                raise KidgloveError(f"cannot record to {name} ({error.strerror}): name a new file") from None
            self._write(_HEAD)

    def add(self, text: str, screenshot: bytes | None = None) -> None:
        if self._file is None:
            return
        picture = (
            f'<img alt="The screen afterwards" src="data:image/png;base64,{encoded(screenshot)}">' if screenshot else ""
        )
        self._write(
            f"<li><time>{time.strftime('%H:%M:%S')}</time><code>{html.escape(printable(text))}</code>{picture}\n"
        )
        if self._file.tell() > LARGEST:
            self._write(f"<li>The recording stops here, at its limit of {LARGEST >> 20} MiB.\n")
            self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def discard(self) -> None:
        self.close()
        if self._path is not None:
            os.unlink(self._path)

    def _write(self, text: str) -> None:
        assert self._file
        self._file.write(text.encode(errors="replace"))
        self._file.flush()
