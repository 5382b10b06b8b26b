"""Pools, episodes and the service on a Ray cluster. Nothing else imports Ray, and one machine never imports this.

    cluster_pool, cluster_runner  ->  reservations  ->  link  ==Ray==>  actors, one on each node
    episodes                                                 ==Ray==>  a task for each episode

The process that names the cluster is the *driver*. It owns all that it makes there, so Ray clears that away when it
dies. Ray's workers run only kidglove's own code and the caller's agent, and start sandboxes as any client does. What a
sandbox produced crosses inside `bytes` and `str` values.
"""

from importlib.util import find_spec

from kidglove.errors import KidgloveError

if find_spec("ray") is None:
    raise KidgloveError('a cluster needs Ray: run `pip install ".[fleet]"` in a clone of kidglove')
