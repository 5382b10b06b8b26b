"""A kernel's end of the conversation. Descriptors 1 and 2 become pipes, so that a child's output is caught too."""

import codecs
import io
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PIECE = 1 << 16
_GATHERING = 0.02  # Lines that are printed together travel together.
_MOST_PIECES = 16  # at once, or a child that never stops would hold back the end of a cell


class Channel:
    def __init__(self) -> None:
        self.is_running = False  # a cell, which may be interrupted
        self._requests, self._replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._is_sending = self._was_interrupted = False
        self._pipes = {self._capture(number): name for number, name in ((1, "stdout"), (2, "stderr"))}
        self._decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in self._pipes}
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(open(number, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
            for number in (1, 2)
        )
        signal.signal(signal.SIGINT, self._interrupt)
        threading.Thread(target=self._pump, daemon=True).start()

    def requests(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._requests)

    def send(self, kind: str, **fields: object) -> None:
        """After what has been printed so far."""
        if os.getpid() != self._pid:
            return
        line = json.dumps({"type": kind, **fields}, allow_nan=False).encode() + b"\n"
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # A cell may have closed or replaced it.
                stream.flush()
        is_main = threading.current_thread() is threading.main_thread()
        self._is_sending |= is_main
        try:
            with self._lock:
                self._drain()
                self._replies.write(line)
                self._replies.flush()
        finally:
            self._is_sending &= not is_main
        if is_main and self._was_interrupted:
            self._was_interrupted = False
            self._interrupt()

    def _interrupt(self, *_: object) -> None:
        __tracebackhide__ = True  # from IPython's traceback
        if self._is_sending:  # Half a line would spoil all that follow.
            self._was_interrupted = True
        elif self.is_running:
            raise KeyboardInterrupt

    @staticmethod
    def _capture(number: int) -> int:
        reading, writing = os.pipe()
        os.dup2(writing, number)  # `writing` stays open, so that the pipe never ends.
        os.set_blocking(reading, False)
        return reading

    def _pump(self) -> None:
        size = 0
        while select.select(list(self._pipes), [], []):
            if size < _PIECE // 4:
                time.sleep(_GATHERING)
            with self._lock:
                size = self._drain()
                self._replies.flush()

    def _drain(self) -> int:
        size = 0
        for pipe, name in self._pipes.items():
            with suppress(BlockingIOError):
                for _ in range(_MOST_PIECES):
                    size += len(data := os.read(pipe, _PIECE))
                    if text := self._decoders[pipe].decode(data):
                        self._replies.write(json.dumps({"type": name, "text": text}).encode() + b"\n")
        return size
