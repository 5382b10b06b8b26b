"""`kidglove learn`. The cases are model-written. Addresses appear only in logs that the tests write."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_apis import AnthropicApi
from support import kidglove, require, write

from kidglove import Policy
from kidglove.cli.learn import toml_string
from kidglove.host import audit
from kidglove.text import shell_word


@pytest.fixture
def log(project):
    return audit.Log(audit.path_for(str(project)), "s")


def host(log, grant, **more):
    log.write("denial", kind="network", target=grant, reason="", fix="", grant=grant, **more)


def file(log, kind, path, reason="it is outside the sandbox", tail=""):
    log.write("denial", kind=kind, target=str(path), reason=reason, fix=f"--{kind} {shell_word(str(path))}{tail}")


def learn(project, *flags):
    done = kidglove("learn", *flags, cwd=project)
    assert done.returncode == 0, done.stderr
    assert all(line.isprintable() for line in done.stdout.split("\n"))
    stated = tomllib.loads(done.stdout)
    Policy(**stated)
    return {key: value for table in stated.values() for key, value in table.items() if value}, done.stdout


def test_the_proposal_lifts_real_refusals(project, outside, tmp_path):
    require("native")
    with AnthropicApi("") as api:
        url = f"http://api.example.test:{api.port}/"
        script = f"cat {outside}/f; git commit -q --allow-empty -m next && echo committed; curl -sS {url}"
        assert "keep" not in kidglove("run", "-c", script, cwd=project).stdout
        stated, text = learn(project)
        assert stated == {"git": "commit", "read": [f"{outside}/f"], "allow": [f"api.example.test:{api.port}"]}
        assert not (project / "kidglove.toml").exists()
        policy = write(tmp_path / "learnt.toml", text + 'resolve = { "api.example.test" = "127.0.0.1" }')
        assert kidglove("run", "--policy", policy, "-c", script, cwd=project).stdout == "keepcommitted\n{}"
    assert learn(project, "--policy", policy) == ({}, "")


def test_hosts_are_counted_and_setup_stays_setup(project, log):
    for name in ("a.test", "b.test", "B.test"):
        host(log, name)
    host(log, "c.test", setup=True)
    stated, text = learn(project)
    assert stated == {"allow": ["b.test", "a.test"], "setup": ["c.test"]}
    assert '"b.test",  # refused 2 times' in text and '"a.test",  # refused once' in text


def test_what_the_policy_allows_or_denies_is_left_out(project, log, outside, tmp_path):
    for name in ("a.ok.test", "a.ok.test:8443", "no.test", "no.test:22"):
        host(log, name)
    file(log, "read", outside / "f")
    file(log, "write", outside)
    file(log, "read", project / "private/a", "it is a private key")
    file(log, "write", project / "Makefile", "it is protected")
    log.write("denial", kind="write", target=f"{project}/.git", reason="", fix="--git commit")
    policy = f"""network = {{ allow = ["*.ok.test"], deny = ["no.test"] }}
        filesystem = {{ read = ["{outside}"], hide = ["private"], protect = ["Makefile"], git = "read-only" }}"""
    stated, text = learn(project, "--policy", write(tmp_path / "p.toml", policy))
    assert stated == {"allow": ["a.ok.test:8443"], "write": [str(outside)]} and "WARNING" not in text


def test_dangerous_grants_are_commented_out_with_a_warning(project, log, home, outside):
    hosts = ["169.254.169.254", "10.0.0.1:22", "[::ffff:10.0.0.2]", "127.0.0.1:2375", "metadata.google.internal", "db"]
    for name in hosts:
        host(log, name)
    (outside / "link").symlink_to(home)
    paths = [home, home.parent, "/", "/etc", outside / "link", outside / "gone", write(outside / "id_rsa", "")]
    for path in paths:
        file(log, "write", path)
    file(log, "read", write(home / ".aws/config", ""), tail=", which hands over your credentials")
    file(log, "read", project / "a.txt", "it is a private key\n[env]")
    stated, text = learn(project)
    assert stated == {} and text.count("WARNING") == len(hosts) + len(paths) + 2


def test_hostile_text_stays_a_string(project, log, outside):
    names = ['a"]\nwrite = ["b', "it's, which \\n", "\x1b[2J\u202e\x7f", "plain,"]
    for name in names:
        file(log, "read", write(outside / name, ""))
    file(log, "read", f"{outside}/\udcff")
    file(log, "read", "relative")
    for grant in ("*", "*.test", "preset:npm", "0.0.0.0/0", 'a.test"]', None, ["a.test"]):
        host(log, grant)
    assert learn(project)[0] == {"read": [str(outside / name) for name in names]}


def test_newer_records_are_not_guessed_at(project, log):
    host(log, "a.test", version=2)
    done = kidglove("learn", cwd=project)
    assert done.stdout == "" and "Upgrade" in done.stderr


def test_a_flood_is_cut_short(project, log):
    for number in (*range(300), 299):
        host(log, f"h{number}.test")
    stated, text = learn(project)
    assert len(stated["allow"]) == 200 and stated["allow"][0] == "h299.test" and "100 more" in text


@given(st.text())
def test_any_text_survives_as_toml(text):
    assert tomllib.loads(f"a = {toml_string(text)} # {toml_string(text)}") == {"a": text}
