"""What commit 9110e05 stored, opened with today's code. `write.py` says how it was made."""

import shutil
import subprocess

import pytest
from stored.account import KINDS, TAR, Account, archive_of
from support import IS_ROOT, missing, require


@pytest.fixture(params=KINDS)
def account(request, tmp_path):
    """An account that has used 9110e05, and has just upgraded."""
    if request.param == "root" and not IS_ROOT:
        pytest.skip("only root can open what root stored")
    require("native")
    if not shutil.which("busybox"):
        missing("busybox, from the package busybox-static")
    account = Account(request.param, tmp_path / "top")
    subprocess.run([*TAR, "-xpf", archive_of(request.param), "-C", account.home], check=True)
    yield account
    account.remove()
