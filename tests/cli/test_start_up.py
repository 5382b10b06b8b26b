"""What a plain run loads."""

import subprocess
import sys
from pathlib import Path

from support import require

import kidglove


def test_a_plain_run_imports_nothing_slow(home, tmp_path):
    require("native")
    program = f"import sys; sys.path.append({str(Path(kidglove.__file__).parents[1])!r}); import kidglove.cli"
    (project := tmp_path / "plain").mkdir()
    argv = [sys.executable, "-S", "-X", "importtime", "-c", f"{program}; kidglove.cli.main()", "run", "--", "true"]
    lines = subprocess.run(argv, cwd=project, input="", capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
    assert "kidglove.backends.native" in loaded
    assert not loaded & {"shutil", "typing", "dataclasses", "pathlib", "subprocess", "asyncio"}
