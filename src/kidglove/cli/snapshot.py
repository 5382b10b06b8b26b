"""`kidglove snapshot`."""

import os
import time
from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.output import FAILED, print_table, say
from kidglove.policy.units import format_size
from kidglove.storage.layers.manifest import is_word
from kidglove.storage.layers.snapshot_store import Store
from kidglove.storage.layers.snapshots import Snapshot, remove_named
from kidglove.text import printable

_EXAMPLES = """examples:
  kidglove snapshot export base base.tar
  kidglove snapshot import base.tar --name copy"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(metavar="ACTION", title="actions", required=True)
    actions.add_parser("ls", help="list the named snapshots").set_defaults(action=_list)

    export = actions.add_parser("export", help="write a snapshot to a file")
    export.add_argument("name", metavar="NAME")
    export.add_argument("file", metavar="FILE", help="/dev/stdout for a pipe")
    export.set_defaults(action=_export)

    load = actions.add_parser("import", help="store the snapshot that is in a file", epilog=_EXAMPLES)
    load.add_argument("file", metavar="FILE")
    load.add_argument("--name", help="its name (default: the file's, without the extension)")
    load.set_defaults(action=_import)

    remove = actions.add_parser("rm", help="remove snapshots; sandboxes that use them carry on")
    remove.add_argument("names", metavar="NAME", nargs="+")
    remove.set_defaults(action=_remove)


def main(options: Namespace) -> int:
    status: int = options.action(options)
    return status


def _list(options: Namespace) -> int:
    snapshots = Snapshot.list()
    rows = [("NAME", "ID", "CREATED", "SIZE", "BENEATH")]
    for each in snapshots:
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.created))
        rows.append((each.name or "", each.id, created, format_size(each.size), _beneath(each)))
    print_table(rows)
    for name in sorted(Store().names().keys() - {each.name for each in snapshots}):
        say(f"the snapshot {name} cannot be read: `kidglove snapshot rm {name}` removes it")
    return 0


def _beneath(snapshot: Snapshot) -> str:
    workspace = "a workspace that you name" if snapshot._needs_workspace else snapshot._workspace
    image = snapshot._image and f"image {snapshot._image}"
    return printable(", ".join(filter(None, (workspace, image)))) or "-"


def _export(options: Namespace) -> int:
    Snapshot.get(options.name).export(options.file)
    return 0


def _import(options: Namespace) -> int:
    name = options.name if options.name is not None else os.path.splitext(os.path.basename(options.file))[0]
    if options.name is None and not is_word(name):
        raise KidgloveError(f"'{printable(name)}' cannot name a snapshot: give it another with --name NAME")
    say(f"imported {Snapshot.load(options.file, name).name}")
    return 0


def _remove(options: Namespace) -> int:
    status = 0
    for name in dict.fromkeys(options.names):
        try:
            remove_named(name)
        except KidgloveError as error:
            say(str(error))
            status = FAILED
    return status
