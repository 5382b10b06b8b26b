"""The rules that keep `make test` quick."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiers import SLOW_FIXTURES, SLOW_FOLDERS, SLOW_TESTS

TESTS = Path(__file__).parent
SAMPLE = """
import pytest
def test_plain(): pass
@pytest.mark.slow
def test_marked(): pass
def test_with_a_vm(prepared_vm): pass
@pytest.mark.parametrize("backend", ["native", "gvisor"])
def test_on(backend): pass
"""
QUICK, SLOW = {"test_plain", "test_on[native]"}, {"test_marked", "test_with_a_vm", "test_on[gvisor]"}


def test_every_rule_names_something_that_exists():
    """A renamed test or fixture would slip into the quick tier."""
    defined = {name for file in TESTS.rglob("*.py") for name in re.findall(r"def (\w+)", file.read_text())}
    assert (SLOW_TESTS | SLOW_FIXTURES) - defined == set()
    assert [name for name in SLOW_FOLDERS if not (TESTS / name).is_dir()] == []


@pytest.mark.parametrize(("arguments", "chosen"), [([], QUICK), (["-m", "slow"], SLOW), (["."], QUICK | SLOW)])
def test_the_two_tiers_divide_the_suite(tmp_path, arguments, chosen):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    argv = [sys.executable, "-m", "pytest", "-p", "tiers", "--collect-only", "-q", *arguments]
    env = {"PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert set(re.findall(r"::(\S+)", done.stdout)) == chosen, done.stdout + done.stderr
