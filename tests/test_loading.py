"""The shorter way to compiled modules must never run other code than Python's own way would."""

import importlib.util
import os
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

from kidglove import loading

PROGRAM = """
from kidglove import loading
loading.take_shortcut()
from kidglove import part
print(part.VALUE, type(part.__loader__).__name__, part.__file__, part.__cached__)
"""


@pytest.fixture
def part(tmp_path):
    package = tmp_path / "kidglove"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "loading.py").write_bytes(Path(loading.__file__).read_bytes())
    (package / "part.py").write_text("VALUE = 1")
    compile_(package / "part.py")
    return package / "part.py"


def compile_(source, mode=py_compile.PycInvalidationMode.TIMESTAMP):
    py_compile.compile(source, invalidation_mode=mode)


def imported(part, *options):
    argv = [sys.executable, "-SB", *options, "-c", PROGRAM]
    return subprocess.check_output(argv, cwd=part.parents[1], env={}, text=True).split()


def test_a_compiled_module_is_found_and_described_as_usual(part):
    assert imported(part) == ["1", "_Loader", str(part), importlib.util.cache_from_source(part)]


@pytest.mark.parametrize(("source", "seconds_later"), [("VALUE = 2", 1), ("VALUE =  2", 0)])
def test_an_edit_is_noticed_by_its_time_or_its_size(part, source, seconds_later):
    when = part.stat().st_mtime + seconds_later
    part.write_text(source)
    os.utime(part, (when, when))
    assert imported(part)[:2] == ["2", "SourceFileLoader"]


@pytest.mark.parametrize("oddity", ["missing", "empty", "another interpreter's", "checked by hash", "optimised"])
def test_all_else_is_left_to_python(part, oddity):
    compiled = Path(importlib.util.cache_from_source(part))
    if oddity == "missing":
        compiled.unlink()
    elif oddity == "empty":
        compiled.write_bytes(b"")
    elif oddity == "another interpreter's":
        compiled.write_bytes(b"\0\0" + compiled.read_bytes()[2:])
    elif oddity == "checked by hash":
        compile_(part, py_compile.PycInvalidationMode.CHECKED_HASH)
    assert imported(part, *["-O"] * (oddity == "optimised"))[:2] == ["1", "SourceFileLoader"]
