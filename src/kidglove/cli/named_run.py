"""`kidglove run --name`."""

from __future__ import annotations

from kidglove.cli.exec import run_in
from kidglove.cli.policy_flags import workspace_and_policy
from kidglove.cli.running import chosen_command, publish, published_ports
from kidglove.sandbox.named.registry import check_name
from kidglove.sandbox.named.starting import ensure, parse_idle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace


def main(options: Namespace) -> int:
    name, idle, command = check_name(options.name), parse_idle(options.idle), chosen_command(options)
    ports = [published_ports(text) for text in options.publish or ()]
    workspace, policy = workspace_and_policy(options)
    box = ensure(name, options.workspace or workspace, policy, idle)
    publish(box, ports)
    return run_in(box, options.setup or [], command, as_json=options.json)
