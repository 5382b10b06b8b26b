"""File calls go from folder to folder by descriptor, and init inherits the client's limit on those."""

import subprocess
import sys

CLIENT = """
import asyncio, resource
from kidglove import Sandbox
from kidglove.sandbox.local.streams import EntryReader, Stream

async def count(action, **fields):
    stream = Stream(box._handle.runtime, action, None, **fields)
    print(action, len(EntryReader().feed(await stream.read_entries())))
    stream.close()

resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with Sandbox() as box:
    box.run("mkdir -p /tmp/top" + "/a" * 600)
    asyncio.run(count("list", path="/tmp/top", depth=1000))
    asyncio.run(count("move", path="/tmp/top", destination="/var/tmp/top"))
    asyncio.run(count("remove", path="/var/tmp/top"))
    print(box.run("ulimit -Sn; find /tmp /var/tmp -name top").stdout, end="")
"""


def test_a_tree_may_be_deeper_than_the_soft_limit_on_descriptors():
    done = subprocess.run([sys.executable, "-c", CLIENT], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("list 600\nmove 1\nremove 0\n512\n", "")
