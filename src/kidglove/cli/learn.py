"""`kidglove learn`. It only prints: the person decides."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator

from kidglove import Policy
from kidglove.cli.audit_records import Reader
from kidglove.cli.output import say
from kidglove.cli.project import add_workspace_flag, chosen_workspace
from kidglove.cli.proposals import Proposal, Refused, propose
from kidglove.host import audit
from kidglove.policy.editing import toml_string
from kidglove.text import printable

_MOST_ENTRIES = 200  # for each key: more than anybody will review
_KEYS = {"filesystem": ("git", "read", "write"), "network": ("allow", "setup")}
_HEADING = (
    "# Proposed from logged refusals. A sandbox chose these names, so check each one.",
    "# Add those you want to kidglove.toml, then run `kidglove trust`.",
)


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove run -- make test; kidglove learn"
    add_workspace_flag(parser)
    parser.add_argument("--policy", metavar="FILE", help="compare with this instead of the project's kidglove.toml")


def main(options: Namespace) -> int:
    workspace = chosen_workspace(options.workspace)
    policy = Policy.discover(workspace, file=options.policy)
    counts: Counter[Proposal] = Counter()
    for refused, count in _refusals(workspace).items():
        if proposal := propose(refused, policy, workspace):
            counts[proposal] += count
    if counts:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in _lines(counts)).encode())
    else:
        say("nothing to propose: no logged refusal calls for a change to the policy (see `kidglove log`)")
    return 0


def _refusals(workspace: str) -> Counter[Refused]:
    refusals: Counter[Refused] = Counter()
    with Reader(workspace) as reader:
        unknown = 0
        for entry in reader.unread():
            if entry["version"] != audit.VERSION:
                unknown += 1
            elif entry["event"] == "denial":
                refusals[Refused.of(entry)] += 1
    if unknown:
        say(f"records left out for not being version {audit.VERSION}: {unknown}. Upgrade kidglove to read them")
    if reader.damaged:
        say(f"damaged lines in {printable(reader.path)}: {reader.damaged}")
    return refusals


def _lines(counts: Counter[Proposal]) -> Iterator[str]:
    yield from _HEADING
    for table, keys in _KEYS.items():
        if any(proposal.table == table for proposal in counts):
            yield from ("", f"[{table}]")
        for key in keys:
            yield from _key(key, [pair for pair in counts.most_common() if pair[0].key == key])


def _key(key: str, entries: list[tuple[Proposal, int]]) -> Iterator[str]:
    if key == "git":
        yield from (f"git = {toml_string(proposal.value)}  # {_times(count)}" for proposal, count in entries)
    elif entries:
        yield f"{key} = ["
        for proposal, count in entries[:_MOST_ENTRIES]:
            line = f"{toml_string(proposal.value)},  # {_times(count)}"
            # Commented out, so that pasting the whole proposal does not grant it.
            yield f"    # {line}. WARNING: {printable(proposal.warning)}" if proposal.warning else f"    {line}"
        if len(entries) > _MOST_ENTRIES:
            yield f"    # and {len(entries) - _MOST_ENTRIES:,} more, refused no more often than these"
        yield "]"


def _times(count: int) -> str:
    return "refused once" if count == 1 else f"refused {count:,} times"
