"""Secrets in the workspace."""

import errno
import os
import socket
import subprocess
import time
from functools import partial

import pytest
from support import attempted, eventually, fail_only_inside, fails_inside, on_host, unsandboxed, write

from kidglove.core.linux import inotify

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


@pytest.mark.needs("layers")
def test_a_review_masks_and_locks_with_mounts(sandbox, review, project):
    write(project / ".env", ENV)
    write(project / ".mcp.json", "{}")
    assert sandbox(project).run("mkdir a; echo A=own > a/.env").exit_code == 0
    box = review(project)
    on_host("sed -i s/TOKEN/NEW/ .env", project)
    assert box.run("cat .env a/.env").stdout == "NEW=\nA=own\n"
    fail_only_inside(box, ("echo x > .mcp.json", "git commit -qm x --allow-empty"), project)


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


LOOP = """import os, sys
seen = reads = 0
open("up", "w").close()
while not os.path.exists("done"):
    for name in os.listdir("app"):
        try:
            with open(f"app/{name}") as file:
                seen += sys.argv[1] in file.read()
                reads += 1
        except OSError:
            pass
print(seen, reads)
"""


@pytest.mark.parametrize("save", [*SAVES, f"rm .env; echo {{key}}={SECRET} > t.tmp; mv t.tmp .env"])
def test_a_tight_loop_never_reads_a_secret_that_the_host_is_saving(sandbox, project, save):
    def race(start):
        (project / "app").mkdir()
        wait = start(["python3", "-c", LOOP, SECRET])
        eventually((project / "up").exists)
        write(project / "app/.env", ENV)
        on_host("\n".join(save.format(key=f"K{number}") for number in range(200)), project / "app")
        (project / "done").touch()
        seen, reads = map(int, wait().split())
        on_host("rm -r app up done", project)
        assert reads
        return seen

    box = sandbox(project)
    assert race(lambda argv: partial(lambda process: process.wait().stdout, box.start(argv))) == 0
    assert race(lambda argv: subprocess.Popen(argv, cwd=project, stdout=subprocess.PIPE, text=True).stdout.read) > 0


def test_a_descriptor_does_not_show_a_secret_that_is_written_later(sandbox, project):
    script = "exec 3<.env; touch up; until test -e done; do sleep 0.02; done; cat <&3; echo end"
    write(project / ".env", "")
    running = sandbox(project).start(script)
    eventually((project / "up").exists)
    on_host(f"echo A={SECRET} >> .env; touch done", project)
    assert SECRET not in running.wait().stdout
    assert SECRET in on_host(script, project)


@pytest.mark.parametrize("mode", ["read-only", "workspace-write"])
def test_an_open_that_may_create_gives_the_mask_too(sandbox, project, mode):
    write(project / ".env", ENV)
    script = "python3 -Sc \"import os; print(os.read(os.open('.env', os.O_CREAT), 99))\""
    assert SECRET not in attempted(sandbox(project, sandbox=mode), script).stdout
    assert SECRET in on_host(script, project)


def test_holding_the_hosts_empty_file_open_does_not_make_its_secret_the_sandboxs(sandbox, project):
    write(project / ".env", "")
    box = sandbox(project)
    running = box.start("exec 3>>.env; sleep 1.2; touch up; until test -e done; do sleep 0.02; done; cat .env")
    eventually((project / "up").exists)
    on_host(f"echo A={SECRET} >> .env; touch done", project)
    assert running.wait().stdout == sandbox(project).run("cat .env").stdout == "A=\n"


@pytest.mark.parametrize(
    ("make", "script"),
    [
        ("echo TOKEN=next >> app/.env; cp app/.env app/sedAb12", "mv app/sedAb12 .mcp.json; cat .mcp.json"),
        (
            f"git init -q --bare b; git -C b remote add o https://u:{SECRET}@example.test",
            "mv b/HEAD b/H; sleep 0.2; cat b/config",
        ),
    ],
    ids=["an editor's copy", "a git config"],
)
def test_renaming_unmasks_nothing(sandbox, project, make, script):
    write(project / "app/.env", ENV)
    box = sandbox(project)
    on_host(make, project)
    assert SECRET not in attempted(box, script).stdout
    assert SECRET in unsandboxed(script, project).stdout


def test_a_link_or_a_second_name_that_the_host_adds_masks_at_once(sandbox, project):
    write(project / "values.txt", ENV)
    write(project / "a/.env", ENV)
    box = sandbox(project)
    assert box.run("cat values.txt").stdout == ENV
    on_host("ln -s values.txt .env; ln a/.env twin.txt", project)
    assert box.run("cat values.txt twin.txt").stdout == "TOKEN=\n" * 2


def test_a_sandboxs_own_secret_stays_its_own_until_the_host_changes_it(sandbox, project):
    with sandbox(project) as box:
        assert (
            box.run("echo A=mine > .env; ssh-keygen -qN '' -t ed25519 -f deploy; mkdir a; cp .env a; mv a b").exit_code
            == 0
        )
    box = sandbox(project)
    assert box.run("cat .env b/.env && grep -c PRIVATE deploy").stdout == "A=mine\nA=mine\n2\n"
    on_host(f"echo B={SECRET} >> .env", project)
    assert box.run("cat .env").stdout == "A=\nB=\n"


@pytest.mark.parametrize("mode", ["workspace-write", "read-only"])
def test_a_named_pipe_of_the_host_is_no_way_out_whenever_it_appears(sandbox, project, mode):
    assert sandbox(project).run("mkfifo pipe; (echo mine > pipe &) ; cat pipe").stdout == "mine\n"
    box = sandbox(project, sandbox=mode)
    (project / "pipe").unlink(missing_ok=True)  # The next one may well get the same inode.
    os.mkfifo(project / "pipe")
    reader = os.open(project / "pipe", os.O_RDWR | os.O_NONBLOCK)
    try:
        script = "ln pipe twin; mv twin moved; for name in pipe moved; do echo out 1<> $name; done; rm -f moved"
        attempted(box, script)
        on_host("echo control > pipe", project)
        assert os.read(reader, 100) == b"control\n"
    finally:
        os.close(reader)


def test_a_socket_of_the_host_in_the_workspace_is_out_of_reach(sandbox, project, monkeypatch):
    connect = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('host.sock')\""
    monkeypatch.chdir(project)
    box = sandbox(project)
    assert box.run("ls").exit_code == 0
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("host.sock")
        listener.listen()
        on_host(connect, project)
        assert "[Errno" in fails_inside(box, connect).stderr


@pytest.mark.without("gvisor")  # bash aborts on what its `getcwd` says of a folder that cannot be entered.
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
    result = sandbox(project).run(script)
    assert result.stdout.endswith("done\n"), result.stderr[-300:]
    assert SECRET not in result.stdout
    assert unsandboxed(script, project).stdout.count(SECRET) == 3
