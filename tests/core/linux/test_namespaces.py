import subprocess
import sys

from support import require

ORPHANING = """
import os
from kidglove.core.linux import namespaces
namespaces._LONGEST_HOLD = 1
namespaces._Holder(namespaces.USER)
print("held", flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_namespaces_holder_lets_go_of_a_killed_parents_descriptors():
    require("native")
    assert subprocess.run([sys.executable, "-c", ORPHANING], capture_output=True, timeout=30).stdout == b"held\n"
