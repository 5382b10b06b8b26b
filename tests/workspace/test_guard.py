"""How often the shared folders are scanned."""

import time

import pytest
from support import attempted, make_repository, write

from kidglove.workspace.scan import Scan


@pytest.mark.parametrize("disturbed", [False, True])
def test_the_start_scans_again_only_if_something_changed_meanwhile(sandbox, project, monkeypatch, disturbed):
    settings = write(make_repository(project / "nested") / ".npmrc", "fund=false\n")
    time.sleep(0.05)  # File times lag the clock.
    take, takes = Scan.take, []

    def counted(scan, **options):
        take(scan, **options)
        takes.append(scan)
        if disturbed and len(takes) == 1:
            settings.write_text("//registry.example.test/:_authToken=s3cr3t\n")

    monkeypatch.setattr(Scan, "take", counted)
    box = sandbox(project)
    assert (len(takes) > 1) == disturbed
    shown = attempted(box, "cat nested/.npmrc")
    assert shown.exit_code == 0 and "s3cr3t" not in shown.stdout and ("fund=false" in shown.stdout) != disturbed
