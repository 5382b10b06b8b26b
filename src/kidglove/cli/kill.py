"""`kidglove kill`."""

from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError
from kidglove.cli.output import FAILED, say
from kidglove.sandbox.named.handle import NamedHandle

_TIMEOUT = 10.0


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  kidglove run --name dev -- true && kidglove kill dev"
    parser.add_argument("names", nargs="+", metavar="NAME", help="as listed by `kidglove ps`")
    parser.add_argument("--server", metavar="URL", help="end those of `kidglove serve`, with KIDGLOVE_API_KEY")


def main(options: Namespace) -> int:
    status = 0
    for name in dict.fromkeys(options.names):
        try:
            if options.server is not None:
                from kidglove.cli import served_sandboxes

                served_sandboxes.kill(options.server, name)
                continue
            box = NamedHandle.open(name, _TIMEOUT)
            for denial in box.stop():
                say(str(denial))
            box.close()
        except KidgloveError as error:
            say(str(error))
            status = FAILED
    return status
