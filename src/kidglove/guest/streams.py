"""The pipes and terminal behind one command's standard streams."""

from __future__ import annotations

import os
import termios

from kidglove.core import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Streams:
    """The guest's ends are `input`, `outputs` and `terminal`; the command's are `theirs`."""

    def __init__(self) -> None:
        self.input = -1
        self.outputs: dict[int, int] = {}  # descriptor: frame kind
        self.terminal = -1
        self.theirs: list[int] = []
        self.their_terminal = -1

    def open(self, request: dict[str, Any]) -> None:
        on_terminal = request["terminal_streams"]
        if on_terminal:
            self.terminal, self.their_terminal = os.openpty()
            self.outputs[self.terminal] = protocol.STDOUT
            self.resize(*request["terminal_size"])
            _set_modes(self.their_terminal, cooked_output=0 in on_terminal)
        for number, kind in enumerate((protocol.INPUT, protocol.STDOUT, protocol.STDERR)):
            if number in on_terminal:
                self.theirs.append(self.their_terminal)
            elif kind == protocol.INPUT and not request["has_input"]:
                self.theirs.append(os.open(os.devnull, os.O_RDONLY))
            elif kind == protocol.STDERR and request["merge_stderr"]:
                self.theirs.append(self.theirs[1])
            else:
                self._add_pipe(kind)
        if 0 in on_terminal:
            self.input = self.terminal
        for descriptor in {self.input, *self.outputs} - {-1}:
            os.set_blocking(descriptor, False)

    def _add_pipe(self, kind: int) -> None:
        read_end, write_end = os.pipe()
        if kind == protocol.INPUT:
            self.input = write_end
            self.theirs.append(read_end)
        else:
            self.outputs[read_end] = kind
            self.theirs.append(write_end)

    def resize(self, rows: int, columns: int) -> None:
        if self.terminal >= 0:
            termios.tcsetwinsize(self.terminal, (rows, columns))

    def is_in_line_mode(self) -> bool:
        return self.terminal < 0 or bool(termios.tcgetattr(self.terminal)[3] & termios.ICANON)

    def release_theirs(self) -> None:
        for descriptor in {*self.theirs, self.their_terminal} - {-1}:
            os.close(descriptor)
        self.theirs, self.their_terminal = [], -1

    def close_input(self) -> None:
        if self.input not in (-1, self.terminal):
            os.close(self.input)
        self.input = -1

    def close_output(self, descriptor: int) -> None:
        del self.outputs[descriptor]
        if descriptor == self.terminal:
            # Closing the terminal would hang up a command that has merely redirected its streams.
            self.close_input()
        else:
            os.close(descriptor)

    def close(self) -> None:
        self.release_theirs()
        self.close_input()
        for descriptor in {*self.outputs, self.terminal} - {-1}:
            os.close(descriptor)
        self.outputs, self.terminal = {}, -1


def _set_modes(terminal: int, *, cooked_output: bool) -> None:
    iutf8 = 0x4000
    modes = termios.tcgetattr(terminal)
    modes[0] |= iutf8
    if not cooked_output:
        # The person's own terminal stays cooked in this case, and would add a second carriage return.
        modes[1] &= ~termios.OPOST
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
