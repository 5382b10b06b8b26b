"""Grants, and the links on the way to them."""

import pytest

from kidglove import Policy
from kidglove.errors import PolicyError
from kidglove.host.shares import resolve


@pytest.mark.parametrize("grant", ["read", "write"])
@pytest.mark.parametrize("path", ["link", "link/f"])
def test_a_grant_through_a_link_in_the_workspace_is_refused(sandbox, project, outside, grant, path):
    (project / "link").symlink_to(outside)
    with pytest.raises(PolicyError, match="could have planted"):
        sandbox(project, filesystem={grant: [str(project / path)]})


def test_a_grant_through_the_users_own_link_works_under_both_names(sandbox, project, outside, home):
    (home / "data").symlink_to(outside)
    box = sandbox(project, filesystem={"read": [str(home / "data")]})
    assert box.run(f"cat ~/data/f {outside}/f; echo x > ~/data/f").stdout == "keepkeep"
    assert (outside / "f").read_text() == "keep"


@pytest.mark.parametrize("named", ["link", "./link/", "{}/link"])
def test_the_name_that_the_workspace_was_given_by_is_linked(project, tmp_path, monkeypatch, named):
    (tmp_path / "link").symlink_to(project)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", "/stale")
    assert resolve(str(project), Policy(), named.format(tmp_path)).links == ((f"{tmp_path}/link", str(project)),)
