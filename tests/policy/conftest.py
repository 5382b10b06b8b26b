import pytest


@pytest.fixture
def project_file(tmp_path):
    """Where a repository's policy would be."""
    (tmp_path / "project/.git").mkdir(parents=True)
    return tmp_path / "project/kidglove.toml"


@pytest.fixture
def user_file(home):
    (home / ".config/kidglove").mkdir(parents=True)
    return home / ".config/kidglove/kidglove.toml"
