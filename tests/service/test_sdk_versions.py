"""The async SDK, and an older version of both."""

import asyncio
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import AsyncSandbox
from service import tour
from support import missing

OLD = "2.31.0"
HOST = dict(os.environ)  # before a test's own home hides the package index's settings


@pytest.fixture
def old_sdk():
    cache = Path(HOST.get("KIDGLOVE_TEST_CACHE") or Path(__file__).parents[2] / "build" / "test-cache")
    cache.mkdir(parents=True, exist_ok=True)
    folder, draft = cache / f"e2b-{OLD}", cache / "e2b-draft"
    with open(cache / "e2b.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            install = ["pip", "install", "--quiet", "--python", sys.executable, "--target", draft, f"e2b=={OLD}"]
            done = subprocess.run([sys.executable, "-m", "uv", *install], env=HOST, capture_output=True, text=True)
            if done.returncode:
                missing(f"e2b {OLD}: {done.stderr[-500:]}")
            draft.rename(folder)
    return folder


def test_the_async_sdk(sdk):
    asyncio.run(tour.tour(AsyncSandbox))


def test_an_older_sdk(sdk, old_sdk):
    variables = sdk.variables() | {"PYTHONPATH": str(old_sdk)}
    done = subprocess.run([sys.executable, tour.__file__], env=variables, capture_output=True, text=True, timeout=100)
    assert done.stdout.startswith(f"{OLD} {old_sdk}"), done.stderr
