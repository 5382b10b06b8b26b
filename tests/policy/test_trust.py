import pytest

from kidglove.errors import PolicyError
from kidglove.policy.keys import SCHEMA
from kidglove.policy.model import Policy
from kidglove.policy.trust import revoke, trust

WIDENING = {
    "sandbox": '"danger-full-access"',
    "backend": '"landlock"',
    "devices": '["/dev/dri"]',
    "env.pass": '"*"',
    "env.set": '{ A = "hunter2" }',
    "filesystem.read": '"~"',
    "filesystem.write": '"/w"',
    "filesystem.unprotect": '".vscode"',
    "filesystem.git": '"commit"',
    "filesystem.undo_size": '"off"',
    "filesystem.undo_age": '"1s"',
    "limits.memory": '"1P"',
    "limits.pids": "5000",
    "limits.disk": '"17G"',
    "limits.output": '"1G"',
    "network.allow": '"a.test"',
    "network.setup": '"a.test"',
    "network.grader": '"a.test"',
    "network.private": '"10.0.0.0/8"',
    "network.resolve": '{ "a.test" = "10.0.0.1" }',
    "image": '"debian:12"',
    "profile": '"claude"',
    "publish": "[3000]",
    "gpu": "true",
    "ssh_agent": "true",
    "filesystem.reveal": '"API_URL"',
    "commands.allow": '"make *"',
    "mcp": '{ notes = { command = ["notes-server"], tools = ["read"] } }',
    "credentials": '{ KEY = { hosts = "a.test", header = "X-Key: hunter2 {}" } }',
}
HARMLESS_BY_DEFAULT = {
    "isolation": '"own-kernel"',
    "version": "1",
    "review": "true",
    "approval": '"never"',
    "filesystem.hide": '"a"',
    "filesystem.protect": '"a"',
    "network.deny": '"a.test"',
    "commands.deny": '"rm *"',
    "commands.ask": '"mv *"',
    "limits.cpus": "64",
    "limits.fuel": "1000",
    "limits.timeout": '"1d"',
}


def assert_untrusted(project_file, message="kidglove trust"):
    with pytest.raises(PolicyError, match=message) as error:
        Policy.discover(project_file.parent)
    assert "hunter2" not in str(error.value)


def test_every_key_has_been_judged():
    keys = {f"{table}.{key}".lstrip(".") for table, readers in SCHEMA.items() for key in readers}
    assert keys == {*WIDENING, *HARMLESS_BY_DEFAULT}


@pytest.mark.parametrize("key", WIDENING)
def test_widening_needs_trust(project_file, key):
    project_file.write_text(f"{key} = {WIDENING[key]}")
    assert_untrusted(project_file, f"(?s){key}: .*kidglove trust")
    [line] = trust(project_file)
    assert line.startswith(key)
    assert Policy.discover(project_file.parent) == Policy.load(project_file)
    assert revoke(project_file)
    assert not revoke(project_file)
    assert_untrusted(project_file)


@pytest.mark.parametrize("key", WIDENING)
def test_what_the_user_already_grants_needs_none(project_file, user_file, key):
    for file in (project_file, user_file):
        file.write_text(f"{key} = {WIDENING[key]}")
    assert Policy.discover(project_file.parent) == Policy.load(user_file)


def test_narrowing_needs_none(project_file):
    settings = HARMLESS_BY_DEFAULT | {"sandbox": '"read-only"', "limits.pids": "10"}
    project_file.write_text("\n".join(f"{key} = {value}" for key, value in settings.items()))
    assert Policy.discover(project_file.parent) == Policy.load(project_file)


@pytest.mark.parametrize(
    ("users", "projects"),
    [
        ('sandbox = "read-only"', 'sandbox = "workspace-write"'),
        ("limits.timeout = 5", "limits.timeout = 6"),
        ("limits.cpus = 1", "limits.cpus = 2"),
        ('filesystem.read = "/a"', 'filesystem.write = "/a"'),
        ('filesystem.read = "/a"', 'filesystem.read = "/a/link"'),
        ('env = { pass = "A", set = { A = "mask" } }', 'env.pass = "A"'),
    ],
)
def test_widening_is_relative_to_the_users_file(project_file, user_file, users, projects):
    user_file.write_text(users)
    project_file.write_text(projects)
    assert_untrusted(project_file)


def test_trust_shows_the_command_that_a_credential_runs(project_file):
    project_file.write_text('credentials.KEY = { hosts = "a.test", from_command = "gh auth token" }')
    [line] = trust(project_file)
    assert "gh auth token" in line
    assert "a.test" in line


def test_redirecting_the_users_credential_needs_trust(project_file, user_file):
    user_file.write_text('credentials.KEY.hosts = "a.test"')
    project_file.write_text('credentials.KEY.hosts = "other.test"')
    assert_untrusted(project_file, "other.test")


def test_trust_is_for_one_content(project_file):
    project_file.write_text('env.pass = "A"')
    trust(project_file)
    project_file.write_text('env.pass = "B"')
    assert_untrusted(project_file, "has changed")


def test_trust_is_for_one_place(project_file, tmp_path):
    project_file.write_text('filesystem.write = "out"')
    trust(project_file)
    (tmp_path / "alias").symlink_to(project_file.parent)
    assert Policy.discover(tmp_path / "alias").filesystem.write
    (tmp_path / "kidglove.toml").symlink_to(project_file)
    assert_untrusted(tmp_path / "kidglove.toml")


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace(": 1,", ": 2,")])
def test_an_unreadable_record_grants_nothing(project_file, home, damage):
    project_file.write_text('env.pass = "A"')
    trust(project_file)
    [record] = (home / ".local/state/kidglove/trust").iterdir()
    record.write_text(damage(record.read_text()))
    assert_untrusted(project_file)


def test_the_message_is_short_and_inert(project_file):
    project_file.write_text("filesystem.read = [" + "".join(f'"/\\u001b{n}",' for n in range(30)) + "]")
    assert_untrusted(project_file, r"(?s)/\\x1b0.*and 10 more")
