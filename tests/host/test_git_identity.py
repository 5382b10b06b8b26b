"""The user's git identity comes along, and nothing else of their settings."""

import pytest
from support import attempted, on_host, write


@pytest.mark.parametrize(
    "condition",
    ["gitdir:~/work/", "gitdir:work/", "gitdir/i:~/WORK/", "gitdir:./work/", "gitdir:~/*/app/.git", "gitdir:~/play/"],
)
def test_the_identity_is_the_one_git_would_choose(sandbox, home, condition):
    write(home / ".gitconfig", f'[user]\nemail = me@home.test\n[includeIf "{condition}"]\npath = .work\n')
    write(home / ".work", "[user]\nemail = me@work.test\n")
    on_host("git init -q work/app", home)
    ask = "git config user.email"
    assert sandbox(home / "work/app").run(ask).stdout == on_host(ask, home / "work/app")


def test_credentials_and_programs_stay_behind_and_the_repository_has_the_last_word(sandbox, project, home):
    write(home / ".gitconfig", "[user]\nname = Me\n[http]\nextraheader = s3cr3t\n[credential]\nhelper = s3cr3t\n")
    write(home / ".config/git/ignore", "*.tmp\n")
    assert "s3cr3t" in on_host("git config --list", project)
    box = sandbox(project)
    settings = attempted(box, "git config --list").stdout
    assert "user.name=Me" in settings and "s3cr3t" not in settings
    assert box.run("git config user.name; git check-ignore a.tmp").stdout == "Dev\na.tmp\n"
