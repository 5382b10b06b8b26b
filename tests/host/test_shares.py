"""Grants, and the links on the way to them."""

import pytest

from kidglove.errors import PolicyError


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
