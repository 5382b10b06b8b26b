"""The documentation's examples run, and what it points at exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import require

from kidglove import Policy

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


@pytest.fixture
def reader(project, home, monkeypatch):
    """What the examples take a reader to have."""
    require("native")
    (project / "kidglove.toml").write_text("")
    (project / "Makefile").write_text("test:\n\ttrue\n")
    (home / "datasets").mkdir()
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    return {"cwd": project, "input": "", "capture_output": True, "text": True, "timeout": 60}


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, reader):
    done = subprocess.run([sys.executable, "-c", code], **reader)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples_run(code, reader):
    done = subprocess.run(["bash", "-ec", code], **reader)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("code", blocks("toml"))
def test_policy_examples_load(code, tmp_path):
    (tmp_path / "kidglove.toml").write_text(code)
    assert Policy.load(tmp_path / "kidglove.toml") != Policy()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_guarantee_names_a_test_that_exists():
    defined = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    rows = [row for row in (ROOT / "docs/guarantees.md").read_text().splitlines() if row.startswith("| ")]
    promises = [re.findall(r"`(test_\w+)`", row) for row in rows if not row.startswith("| promise")]
    assert promises and all(promises)
    assert {name for names in promises for name in names} - defined == set()
