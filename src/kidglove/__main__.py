import os
import sys

# `python -m` puts the current folder first on the path, and a sandbox may have left a `json.py` there.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from kidglove.cli import main

main()
