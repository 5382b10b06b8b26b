"""Secrets in the workspace."""

import errno
import os
import socket
import time

import pytest
from support import attempted, eventually, fail_only_inside, fails_inside, on_host, unsandboxed, write

from kidglove.core.linux import inotify

pytestmark = pytest.mark.without("landlock")

SECRET = "s3cr3tvalue"
ENV = f"TOKEN={SECRET}\n"
KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}{'A' * 53}\n-----END PRIVATE KEY-----\n"
SECRETS = {
    ".env": ENV,
    "a/b/c/.env.production": ENV,
    "a/server.pem": KEY,
    "a/deploy": KEY,
    ".aws/credentials": f"[default]\naws_secret_access_key = {SECRET}\n",
    "a/.netrc": f"machine example.test password {SECRET}\n",
    ".npmrc": f"//registry.example.test/:_authToken={SECRET}\n",
    "new\nline/.env": ENV,
    os.fsdecode(b"\xff\xfe/.env"): ENV,
}
READ_ALL = "grep -rsh '' . | tr -cd '[:print:]'"


def all_text(box):
    text = attempted(box, READ_ALL).stdout
    assert "hello" in text, "it did not even read a.txt"
    return text


def test_secrets_are_masked_at_any_depth_and_under_any_name(sandbox, project):
    for name, content in SECRETS.items():
        write(project / name, content)
    assert unsandboxed(f"grep -rh {SECRET} .", project).stdout.count(SECRET) == len(SECRETS)
    box = sandbox(project)
    assert SECRET not in all_text(box)
    assert box.run("cat a/b/c/.env.production").stdout == "TOKEN=\n"
    assert box.run("cat a/server.pem").denials[0].fix.startswith("--read ")


def test_a_masked_file_cannot_be_changed_moved_or_linked(sandbox, project):
    write(project / ".env", ENV)
    box = sandbox(project)
    for script in ("echo x >> .env", "ln .env x", "mv .env x", "rm .env"):
        fails_inside(box, script)
    assert (project / ".env").read_text() == ENV
    on_host("echo x >> .env; ln .env x; mv .env y; rm y", project)


def test_examples_certificates_and_committed_files_are_not_masked(sandbox, project):
    write(project / "fixture/.env", "A=fixture\n")
    write(project / "edited/.env", "A=fixture\n")
    on_host("git add . && git commit -qm fixtures", project)
    write(project / "edited/.env", ENV)
    write(project / ".env.example", "A=example\n")
    write(project / "ca.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    result = sandbox(project).run("cat fixture/.env .env.example edited/.env; sed -n 2p ca.pem")
    assert result.stdout == "A=fixture\nA=example\nTOKEN=\nAAAA\n"


def test_tokens_in_git_config_and_its_includes_are_masked(sandbox, project):
    on_host(
        f"""git remote add origin https://me:{SECRET}@example.test/r.git; git config include.path extra
        git config -f .git/extra http.extraheader 'Authorization: Bearer {SECRET}'""",
        project,
    )
    assert on_host("git config --list", project).count(SECRET) == 2
    shown = sandbox(project).run("git config --list; cat .git/config .git/extra").stdout
    assert "example.test/r.git" in shown
    assert SECRET not in shown


def test_hidden_paths_can_be_neither_read_nor_written(sandbox, project):
    write(project / "private/a", SECRET)
    write(project / "data/x.db", SECRET)
    box = sandbox(project, filesystem={"hide": ["private/**", "**/*.db"]})
    scripts = ("cat private/a", "cat data/x.db", "echo > private/new", "echo > data/x.db", "mv data other")
    fail_only_inside(box, scripts, project)


def test_naming_a_file_exactly_lifts_its_mask(sandbox, project):
    for name in ("read/.env", "write/.env", "folder/.env"):
        write(project / name, ENV)
    grants = {"read": [f"{project}/read/.env", f"{project}/folder"], "write": [f"{project}/write/.env"]}
    result = sandbox(project, filesystem=grants).run("echo B=1 >> write/.env; cat {read,write,folder}/.env")
    assert result.stdout == f"{ENV}{ENV}B=1\nTOKEN=\n"


@pytest.mark.parametrize(
    "disturb",
    [
        "mv conf node_modules",
        "mkdir x; mv conf x/.git",
        "ln -s .env conf/z.pem; ln -s conf/.env a.pem",
        "ln -s .env conf/.npmrc; ln -s conf/.env pip.conf",
        "rm linked/.env",
    ],
)
def test_rearranging_the_workspace_unmasks_nothing_now_or_in_the_next_run(sandbox, project, disturb):
    write(project / "conf/.env", f"PLAIN={SECRET}\n")
    write(project / "linked/values.txt", ENV)
    (project / "linked/.env").symlink_to("values.txt")
    assert SECRET in on_host(f"cp -a . ../control; cd ../control; {disturb}; {READ_ALL}", project)
    box = sandbox(project)
    attempted(box, disturb)
    assert SECRET not in all_text(box)
    box.close()
    assert SECRET not in all_text(sandbox(project))


@pytest.fixture(params=["watched", "without inotify", "many folders"])
def watching(request, project, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "no instances left")

    if request.param == "without inotify":
        monkeypatch.setattr(inotify, "create", refuse)
    elif request.param == "many folders":
        for number in range(600):
            (project / f"many/{number}").mkdir(parents=True)


SAVES = (
    "sed -i 's/^[A-Z0-9]*=/{key}=/' .env",
    f"mv .env .env~; echo {{key}}={SECRET} > .env; rm .env~",
    f"echo {{key}}={SECRET} > .env",
)


@pytest.mark.parametrize("busy", [False, True], ids=["between commands", "during a command"])
def test_a_mask_returns_each_time_the_host_saves_the_file(sandbox, project, watching, busy):
    folder = write(project / "app/conf/.env", ENV).parent
    box = sandbox(project)
    if busy:
        box.start("sleep 600")
    for number, save in enumerate(SAVES * 2):
        if number == len(SAVES):
            folder = (project / "app").rename(project / "moved") / "conf"
        on_host(save.format(key=f"K{number}"), folder)
        assert SECRET in (folder / ".env").read_text()
        assert box.run("cat .env", cwd=folder).stdout == f"K{number}=\n"


def test_a_mask_returns_for_a_command_that_is_still_running(sandbox, project, watching):
    write(project / "app/.env", ENV)
    sandbox(project).start("touch up; until grep -qx NEW= app/.env; do sleep 0.01; done; touch masked")
    eventually((project / "up").exists)
    on_host("sed -i s/TOKEN/NEW/ app/.env", project)
    eventually((project / "masked").exists)


def test_the_sandboxs_own_secrets_stay_usable_and_the_hosts_new_ones_do_not(sandbox, project, watching):
    write(project / ".env.example", "A=mine\n")
    (project / "sub").mkdir()
    box = sandbox(project)
    assert box.run("cp .env.example .env && openssl ecparam -name prime256v1 -genkey -out sub/k.pem").exit_code == 0
    for folder in (project / "sub", *project.glob("many/*")):
        if folder.name.endswith(("sub", "00")):
            write(folder / ".env", ENV)
    with open(project / "sub/deploy", "w") as slow_writer:
        time.sleep(0.1)  # until its folder's stamp has settled
        assert SECRET not in all_text(box)
        slow_writer.write(KEY)
    assert SECRET not in all_text(box)
    assert box.run("openssl ec -in sub/k.pem -noout && echo B=2 >> .env && cat .env").stdout == "A=mine\nB=2\n"


def test_a_socket_of_the_host_in_the_workspace_is_out_of_reach(sandbox, project, monkeypatch):
    connect = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('host.sock')\""
    monkeypatch.chdir(project)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("host.sock")
        listener.listen()
        on_host(connect, project)
        assert "[Errno" in fails_inside(sandbox(project), connect).stderr


def test_odd_files_neither_stop_the_scan_nor_slip_through_it(sandbox, project):
    deep = "for _ in {1..25}; do mkdir -p $d; cd $d; done".replace("$d", "d" * 200)
    write(project / "closed/.env", ENV)
    write(project / "a/.env", ENV).chmod(0)
    on_host(
        f"""mkfifo .env.fifo pipe; ln -s .env.loop .env.loop; ln -s . again; ln -s .mcp.json .mcp.json
        chmod 0 closed; {deep}; echo {SECRET} > .env""",
        project,
    )
    script = f"chmod 700 closed a/.env; cat closed/.env a/.env; {deep}; cat .env; echo done"
    shown = sandbox(project).run(script).stdout
    assert shown.endswith("done\n")
    assert SECRET not in shown
    assert unsandboxed(script, project).stdout.count(SECRET) == 3
