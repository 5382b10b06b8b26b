"""`kidglove gc`."""

from argparse import ArgumentParser, Namespace

from kidglove.cli.output import say
from kidglove.sandbox.garbage import collect_garbage


def configure(parser: ArgumentParser) -> None:
    """It has no options."""


def main(options: Namespace) -> int:
    counts = collect_garbage()
    removed = [f"{kind}: {count}" for kind, count in counts.items() if count]
    say(f"removed {', '.join(removed)}" if removed else "nothing to remove")
    return 0
