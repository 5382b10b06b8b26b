"""`kidglove serve`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from kidglove import KidgloveError, Policy
from kidglove.sandbox.rpc.over_http import KEY_VARIABLE
from kidglove.service import config, tenants

_LIBRARIES = ("obstore", "prometheus_client", "python_multipart", "starlette", "uvicorn", "websockets")
_LAST_PORT = 65535
_EXAMPLES = f"""The key is {KEY_VARIABLE}. For example:
  kidglove serve --port 8700

To use the service from E2B's SDK:
  E2B_API_URL=http://127.0.0.1:8700 E2B_SANDBOX_URL=http://127.0.0.1:8700
  E2B_DOMAIN=localhost E2B_API_KEY=${KEY_VARIABLE}"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("--port", type=int, default=8700, metavar="N", help="default 8700; 0 takes a free one")
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="to listen on; default 127.0.0.1")
    parser.add_argument("--config", metavar="FILE", help="tenants, templates, the store and TLS")
    parser.add_argument("--backend", metavar="NAME", help="for every template")
    parser.add_argument("--cluster", metavar="ADDRESS", help="run on a Ray cluster: its head's HOST:PORT, or auto")
    parser.add_argument("--new-key", action="store_true", help="print a new key and its hash, and exit")


def main(options: Namespace) -> int:
    if options.new_key:
        print(key := tenants.new_key(), tenants.hashed(key), sep="\n")
        return 0
    if not all(map(find_spec, _LIBRARIES)):
        raise KidgloveError('the service needs its libraries: run `pip install ".[service]"` in a clone of kidglove')
    if not 0 <= options.port <= _LAST_PORT:
        raise KidgloveError(f"--port takes a number from 0 to {_LAST_PORT}")
    settings = config.load(options.config) if options.config is not None else config.Config()
    if options.backend:
        chosen = Policy(backend=options.backend)
        templates = {name: replace(each, policy=each.policy.merge(chosen)) for name, each in settings.templates.items()}
        settings = replace(settings, templates=templates)
    from kidglove.service.server import serve

    # Out of the environment, where a template's `env.pass` could pick it up.
    key = os.environ.pop(KEY_VARIABLE, "").strip()
    if options.cluster is None:
        serve(settings, options.host, options.port, key or None)
    else:
        from kidglove.service.fleet.cluster_runner import ClusterRunner

        serve(settings, options.host, options.port, key or None, partial(ClusterRunner, options.cluster))
    return 0
