"""A pending change, and two applies that can be undone."""

from stored.trees import AFTER, BEFORE, LIST, files_in, parsed


def test_a_further_run_sees_the_whole_pending_change(account):
    listed = account.kidglove("run", "--review", "-c", LIST, cwd="pending").stdout
    assert parsed(listed) == AFTER | {".envrc": "644 echo planted"}
    assert files_in(account, "pending") == BEFORE


def test_a_pending_change_makes_a_patch_without_its_protected_file(account):
    shown = account.kidglove("diff", cwd="pending")
    assert ".envrc" in shown.stderr
    (account.home / "patch").write_text(shown.stdout)
    account.run("git", "apply", "../patch", cwd="pending")
    beyond_a_patch = {"empty": "folder 700", "folder": "folder 750", "retyped": "folder 755"}
    assert files_in(account, "pending") | beyond_a_patch == AFTER


def test_a_pending_change_is_applied_where_the_hosts_files_are_as_they_were(account):
    """A file in a deleted folder is known by its inode alone, so unpacking it made a conflict. Others have a digest."""
    (account.home / "pending/edited").write_text("the host's\n")
    refusal = account.kidglove("apply", cwd="pending", status=125).stderr
    assert {name for name in BEFORE if f" {name}: changed" in refusal} == {"edited", "folder/inner"}, refusal

    (account.home / "pending/edited").write_text("old\n")
    account.kidglove("apply", "deleted", "edited", "empty", "link", "new é", "retyped", "script", cwd="pending")
    applied = {name: what for name, what in AFTER.items() if not name.startswith("folder")}
    assert files_in(account, "pending") == applied | {"folder": "folder 755", "folder/inner": "644 inner"}


def test_each_apply_is_undone_and_becomes_pending_again(account):
    newest = AFTER | {"edited": "644 newer"}
    assert files_in(account, "applied") == newest
    account.kidglove("undo", cwd="applied")
    assert files_in(account, "applied") == AFTER
    assert "-new\n+newer\n" in account.kidglove("diff", cwd="applied").stdout
    account.kidglove("discard", cwd="applied")

    account.kidglove("undo", cwd="applied")
    assert files_in(account, "applied") == BEFORE
    account.kidglove("apply", cwd="applied")
    assert files_in(account, "applied") == AFTER
