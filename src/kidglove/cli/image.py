"""`kidglove image`."""

import sys
import time
from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError, Policy
from kidglove.cli.output import print_table, say
from kidglove.cli.project import chosen_workspace
from kidglove.policy.units import format_size
from kidglove.storage.images import image_store, layout
from kidglove.text import printable

_EXAMPLES = """examples:
  kidglove image pull debian:12
  docker save app | kidglove image import app -
  kidglove image build tools --from debian:12 --allow-host preset:apt \\
      --run 'apt-get update && apt-get install -y gcc'
  kidglove image ls --json
  kidglove run --image tools -- gcc --version"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)

    def action(name: str, summary: str) -> ArgumentParser:
        return actions.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EXAMPLES
        )

    action("pull", "fetch an image from its registry, or refresh `host`").add_argument("ref", metavar="REF")
    add = action("import", "read an OCI archive, one from `docker save`, or a root filesystem's").add_argument
    add("name", metavar="NAME")
    add("file", metavar="FILE", help="a tar archive, compressed or not; - is standard input")
    add = action("build", "run commands in an image, and keep the result as a new one").add_argument
    add("name", metavar="NAME")
    add("--from", dest="base", metavar="REF", required=True, help="the image to start from")
    add("--run", action="append", metavar="CMD", required=True, help="a step; each is cached")
    add("--allow-host", action="append", metavar="HOST[:PORT]", help="also *.DOMAIN, a CIDR block or preset:NAME")
    add("--policy", metavar="FILE", help="use this instead of the project's kidglove.toml")
    action("ls", "list the images").add_argument("--json", action="store_true", help="print one JSON list")
    action("rm", "remove images").add_argument("refs", metavar="REF", nargs="+", help="a name or an id")


def main(options: Namespace) -> int:
    return {"pull": _pull, "import": _import, "build": _build, "ls": _list, "rm": _remove}[options.action](options)


def _pull(options: Namespace) -> int:
    print(image_store.pull(options.ref, progress=True).id)
    return 0


def _import(options: Namespace) -> int:
    from kidglove.storage.images.importing import import_archive

    name = image_store.new_name(options.name)
    if options.file == "-" and sys.stdin and sys.stdin.isatty():
        raise KidgloveError("standard input is a terminal: pipe an archive in, or name a file")
    try:
        with open(0 if options.file == "-" else options.file, "rb") as file:
            print(import_archive(name, file, progress=True).id)
    except OSError as error:
        raise KidgloveError(f"cannot import {options.file}: {error.strerror or error}") from None
    return 0


def _build(options: Namespace) -> int:
    from kidglove.cli.running import report
    from kidglove.sandbox.build import StepFailed, build

    policy = Policy.discover(chosen_workspace(None), file=options.policy)
    policy = policy.merge(Policy(network={"allow": options.allow_host}))
    try:
        print(build(options.name, options.base, options.run, policy, tell=say, output=2))
    except StepFailed as failure:
        status = report(failure.result, policy, as_json=False)
        say(str(failure))
        return status or 1
    return 0


def _list(options: Namespace) -> int:
    found = [(name, stored) for name, image_id in sorted(layout.names().items()) if (stored := layout.read(image_id))]
    if options.json:
        import json

        print(json.dumps([{"name": n, "id": s.id, "size": s.size, "created": s.created // 10**9} for n, s in found]))
        return 0
    rows = [("NAME", "ID", "SIZE", "ADDED")]
    for name, stored in found:
        added = time.strftime("%Y-%m-%d %H:%M", time.localtime(stored.created // 10**9))
        rows.append((printable(name), stored.id[: image_store.SHORT_ID], format_size(stored.size), added))
    print_table(rows)
    return 0


def _remove(options: Namespace) -> int:
    from kidglove.storage.images import image_store

    for ref in options.refs:
        image_store.remove(ref)
    return 0
