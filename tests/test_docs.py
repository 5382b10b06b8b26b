"""The documentation's examples run, and what it points at exists."""

import os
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


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_lists_every_package_and_state_folder():
    source = ROOT / "src/kidglove"
    packages = {file.parent.name for file in source.glob("*/__init__.py")}
    uses = "".join(file.read_text() for file in source.rglob("*.py"))
    folders = set(re.findall(r"""state_folder\(["']([\w-]+)""", uses))
    first_cells = "".join(re.findall(r"^\| [^|]+", (ROOT / "docs/architecture.md").read_text(), re.M))
    assert packages and packages - set(re.findall(r"`(\w+)`", first_cells)) == set()
    assert folders and folders - set(re.findall(r"`([\w-]+)/", first_cells)) == set()


def test_each_guarantee_names_a_test_that_exists():
    defined = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    rows = [row for row in (ROOT / "docs/guarantees.md").read_text().splitlines() if row.startswith("| ")]
    promises = [re.findall(r"`(test_\w+)`", row) for row in rows if not row.startswith("| promise")]
    assert promises and all(promises)
    assert {name for names in promises for name in names} - defined == set()


def test_the_threat_model_counts_the_lines_of_its_files():
    """Within a tenth. KIDGLOVE_REWRITE_DOCS=1 renews the counts."""
    page = ROOT / "docs/threat-model.md"

    def counted(row):
        sizes = {
            name: (ROOT / "src/kidglove" / name).read_text().count("\n") for name in re.findall(r"`(\S+)` \(", row[1])
        }
        return (
            re.sub(r"`(\S+)` \(\d+\)", lambda each: f"`{each[1]}` ({sizes[each[1]]})", row[1])
            + f"{sum(sizes.values())} |"
        )

    stated = page.read_text()
    true, rows = re.subn(r"^(\|.*\) \| )\d+ \|$", counted, stated, flags=re.M)
    if os.environ.get("KIDGLOVE_REWRITE_DOCS"):
        page.write_text(stated := true)
    said, found = ([int(number) for number in re.findall(r"\d+", text)] for text in (stated, true))
    assert rows and said == pytest.approx(found, rel=0.1, abs=10)
