"""What the command line itself says."""

import os
from collections.abc import Sequence

from kidglove.text import printable

FAILED = 125  # the exit status when kidglove fails


def say(message: str, end: str = "\n") -> None:
    """kidglove's own words go to stderr, with anything that a terminal would act on escaped."""
    lines = "\n".join(printable(line) for line in message.split("\n"))
    try:
        os.write(2, f"kidglove: {lines}{end}".encode())
    except OSError:
        pass


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The cells must be safe to print."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
