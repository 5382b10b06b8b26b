"""`sudo`, and the files that root makes for `user`, where the template allows them and where it does not."""

import pytest
from e2b import CommandExitException, PtySize, Sandbox, SandboxException, TimeoutException
from service.serving import key_of, said
from support import eventually, require

import kidglove


@pytest.fixture
def users(has_users):
    if not has_users:
        pytest.skip("this server's sandboxes have one user id")


def failure(box, command, **options):
    with pytest.raises(CommandExitException) as raised:
        box.commands.run(command, **options)
    return raised.value.exit_code, raised.value.stderr


def test_a_command_has_its_callers_streams_folder_and_status(box):
    script = "cd /tmp; umask 027; echo in | A=1 sudo -n B=2 sh -c 'id -u; cat; pwd; umask; echo $A$B $HOME'"
    assert said(box, script) == "0\nin\n/tmp\n0027\n12 /root\n"
    assert said(box, "echo x | sudo tee /etc/made >/dev/null; stat -c %U /etc/made") == "root\n"
    assert failure(box, "sudo sh -c 'echo no >&2; exit 7'") == (7, "no\n")
    assert failure(box, "sudo sh -c 'kill $$'")[0] == 143
    assert failure(box, "sudo absent")[0] == 127
    assert said(box, "sudo yes | head -1; sudo sudo whoami <&-") == "y\nroot\n"
    assert said(box, "find $(command -v sudo) -perm /6000") == ""


def test_the_usual_flags(box):
    assert (
        said(box, "sudo -v && sudo -k && sudo -E printenv HOME && sudo -EH -- printenv HOME") == "/home/user\n/root\n"
    )
    assert said(box, "sudo -i pwd; sudo -D /etc pwd; echo 'echo $USER' | sudo -s") == "/root\n/etc\nroot\n"
    assert said(box, """sudo -s echo '$USER' '$(id)' '`id`' 'a  "b\\'""") == 'root $(id) `id` a  "b\\\n'
    assert "NOPASSWD: ALL" in said(box, "sudo -l")
    assert failure(box, "sudo -u absent true") == (1, "sudo: unknown user absent\n")
    for wrong in ("sudo", "sudo --wrong true"):
        assert "usage: sudo" in failure(box, wrong)[1]


def test_other_accounts(users, box):
    assert said(box, "sudo -u nobody whoami; sudo -u '#77' -g '#78' sh -c 'id -u; id -G'") == "nobody\n77\n78\n"
    assert said(box, "sudo printenv SUDO_USER; sudo -u user whoami", user="root") == "root\nuser\n"
    assert said(box, "sudo -u user sudo printenv SUDO_USER") == "user\n"
    assert "only the account `user`" in failure(box, "sudo true", user="nobody", cwd="/")[1]
    assert "only the account `user`" in failure(box, "sudo -u nobody sudo true")[1]


def test_what_sudo_started_ends_with_its_caller(box):
    def sleepers():
        return said(box, "pgrep -cx sleep || true")

    with pytest.raises(TimeoutException):
        box.commands.run("sudo sh -c 'setsid sleep 100 & sleep 100'", timeout=1)
    eventually(lambda: sleepers() == "0\n")
    running = box.commands.run("sudo sleep 100", background=True)
    eventually(lambda: sleepers() == "1\n")
    box.commands.run(f"kill -KILL {running.pid}")
    eventually(lambda: sleepers() == "0\n")


def test_ctrl_c_reaches_the_command(box):
    terminal, screen = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.send_stdin(terminal.pid, b"""sudo sh -c 'trap "echo got$((1+1)); exit" INT; sleep 100'; exit 0\n""")
    eventually(lambda: said(box, "pgrep -cx sleep || true") == "1\n")
    box.pty.send_stdin(terminal.pid, b"\x03")
    terminal.wait(on_pty=screen.append)
    assert b"got2" in b"".join(screen)


def test_it_outlasts_a_pause(box):
    box.files.write("/workspace/a", "kept ")
    box.pause(mode="filesystem")
    assert said(Sandbox.connect(box.sandbox_id), "cd /workspace && touch b && cat a && sudo whoami") == "kept root\n"


def test_it_outlasts_a_reset_and_a_fork(sdk, monkeypatch):
    monkeypatch.setenv("KIDGLOVE_API_KEY", key_of("default"))
    with kidglove.Sandbox(server=sdk.url) as remote:
        remote.reset()
        with remote.fork() as twin:
            assert [each.run("sudo whoami").stdout for each in (remote, twin)] == ["root\n"] * 2


def test_new_files_and_folders_can_be_made_anywhere(users, box):
    box.files.write("/workspace/deep/a.txt", "x")
    box.files.write("/etc/new", "x")
    box.files.make_dir("/opt/made")
    assert said(box, "stat -c %U:%G /workspace{,/deep,/deep/a.txt} /etc/new /opt/made") == "user:user\n" * 5
    box.files.remove("/opt/made")
    assert not box.files.exists("/opt/made")
    for refused in (
        lambda: box.files.write("/etc/passwd", ""),
        lambda: box.files.remove("/etc/passwd"),
        lambda: box.files.write("/elsewhere/a", "", user="nobody"),
    ):
        with pytest.raises(SandboxException, match="Permission denied"):
            refused()


@pytest.mark.slow
def test_a_template_without_sudo_gives_nothing_even_to_a_sandbox_that_had_it(users, own_server):
    template = "[templates.narrow]\npool = 0\nsudo = {}"
    with own_server(template.format("true")) as server:
        before = Sandbox.create("narrow", **server.options())
        assert said(before, "cp $(command -v sudo) .; ./sudo whoami") == "root\n"
        before.pause(mode="filesystem")
    with own_server(template.format("false")) as server:
        after = Sandbox.connect(before.sandbox_id, **server.options())
        assert failure(after, "./sudo true") == (1, "sudo: this sandbox's template does not allow sudo\n")
        fresh = Sandbox.create("narrow", **server.options())
        for box, path in ((after, "/app/a.txt"), (fresh, "/app/a.txt"), (fresh, "/workspace/a.txt")):
            with pytest.raises(SandboxException, match="Permission denied"):
                box.files.write(path, "x")


@pytest.mark.slow
def test_under_gvisor(users, own_server):
    require("gvisor")
    with own_server('[templates.deep]\npool = 0\npolicy.backend = "gvisor"') as server:
        box = Sandbox.create("deep", **server.options())
        assert said(box, "cd /tmp; echo in | sudo sh -c 'cat; pwd; whoami'") == "in\n/tmp\nroot\n"
        assert "only the account `user`" in failure(box, "sudo -u nobody sudo true")[1]
        box.pause()
        assert said(Sandbox.connect(box.sandbox_id, **server.options()), "sudo whoami") == "root\n"


@pytest.mark.slow
def test_the_program_is_powerless_in_any_other_sandbox(users):
    with kidglove.Sandbox(policy=kidglove.Policy(image="host")) as box:
        with open(kidglove.core.monitor.PROGRAM, "rb") as program:
            box.write_file("/usr/local/bin/sudo", program.read())
        box.run("chmod 755 /usr/local/bin/sudo")
        assert "does not allow sudo" in box.run("sudo true", user="nobody").stderr
