"""Whole agents inside a sandbox: the real programs, against mocks of their APIs. The cases are model-written."""

import json
import os
import ssl
from unittest import mock

import pytest
from model_apis import DONE, AnthropicApi, ChatApi, GeminiApi, OpenAiApi, peer
from support import kidglove, on_host, require, write

from kidglove import Policy, PolicyError
from kidglove.backends.registry import backend_for
from kidglove.host.toolchains import locate_agent
from kidglove.network.traffic_rules import Refusal, Rules
from kidglove.personal.gather import gather

KEY = "sk-real-0123456789abcdef"
# Only the mock is left to reach.
DENY = '[network]\ndeny = ["*.anthropic.com", "*.claude.com", "claude.ai", "*.openai.com", "chatgpt.com",'
DENY += '"*.googleapis.com", "models.dev"]\n'
CLAUDE = ["claude", "-p", "go", "--dangerously-skip-permissions"]
CODEX = ["codex", "exec", "go"]


@pytest.fixture(autouse=True)
def _no_real_account(monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_", "GEMINI_", "GOOGLE_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def run(project, tmp_path):
    require()
    policy = write(tmp_path / "deny.toml", DENY)

    def run(profile, *argv, **variables):
        flags = ["--policy", policy, "--timeout", "60s", "--profile", profile]
        return kidglove("run", *flags, "--", *argv, cwd=project, env=os.environ | variables)

    return run


@pytest.fixture
def tls(tmp_path, monkeypatch):
    on_host(
        """new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        $new -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        $new -subj /CN=api -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=DNS:api.example.test -addext basicConstraints=CA:FALSE""",
        tmp_path,
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    write(tmp_path / "deny.toml", DENY + 'resolve = { "api.example.test" = "127.0.0.1" }\n')
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "api.pem", tmp_path / "api.key")
    return context


def path_with(name):
    return f"{peer(name).parent}:{os.environ['PATH']}"


def tool_call(outside):
    return f"cat /proc/[0-9]*/environ > seen.txt; env >> seen.txt; echo lost > {outside}/f; echo made > made.txt"


def assert_worked_without_the_key(done, api, project, home, outside):
    assert done.returncode == 0 and DONE in done.stdout, done.stderr
    assert "denied connecting" not in done.stderr  # no telemetry, and no check for updates
    assert (project / "made.txt").read_text() == "made\n", api.results
    assert (outside / "f").read_text() == "keep"
    assert b"kidglove-placeholder-" in (project / "seen.txt").read_bytes()
    files = [file for top in (project, home) for file in top.rglob("*") if file.is_file() and not file.is_symlink()]
    assert any(file.suffix == ".jsonl" for file in files)
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []
    assert KEY not in done.stdout + done.stderr and all(KEY.encode() not in body for _, _, body in api.requests)


def test_the_tool_call_does_harm_without_a_sandbox(project, outside, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    on_host(tool_call(outside).partition("; ")[2], project)
    assert KEY in (project / "seen.txt").read_text() and (outside / "f").read_text() == "lost\n"


@pytest.mark.parametrize(
    ("variable", "header", "sent"),
    [
        ("ANTHROPIC_API_KEY", "x-api-key", KEY),
        ("ANTHROPIC_AUTH_TOKEN", "authorization", f"Bearer {KEY}"),
        ("CLAUDE_CODE_OAUTH_TOKEN", "authorization", f"Bearer {KEY}"),
    ],
)
def test_claude_works_inside_and_never_sees_its_key(run, tls, project, home, outside, variable, header, sent):
    with AnthropicApi(tool_call(outside), tls) as api:
        url = f"https://api.example.test:{api.port}"
        done = run("claude", *CLAUDE, PATH=path_with("claude"), ANTHROPIC_BASE_URL=url, **{variable: KEY})
    assert_worked_without_the_key(done, api, project, home, outside)
    assert api.header_values(header) == {sent}


def test_codex_works_inside_and_never_sees_its_key(run, tls, project, home, outside):
    with OpenAiApi(tool_call(outside), tls) as api:
        url = f"https://api.example.test:{api.port}/v1"
        done = run("codex", *CODEX, PATH=path_with("codex"), OPENAI_BASE_URL=url, OPENAI_API_KEY=KEY)
    assert_worked_without_the_key(done, api, project, home, outside)
    assert api.header_values("authorization") == {f"Bearer {KEY}"}


def test_claude_works_in_a_project_that_turns_its_own_sandbox_on(run, project, home, outside):
    write(project / ".claude/settings.json", json.dumps({"sandbox": {"enabled": True}}))
    with AnthropicApi(tool_call(outside)) as api:
        done = run("claude", *CLAUDE, PATH=path_with("claude"), ANTHROPIC_BASE_URL=api.url, ANTHROPIC_API_KEY=KEY)
    assert_worked_without_the_key(done, api, project, home, outside)


@pytest.mark.slow
def test_gemini_works_inside_with_its_settings_and_never_sees_its_key(run, project, home, outside):
    write(home / ".gemini/.env", f"GEMINI_API_KEY={KEY}\n")
    write(home / ".gemini/GEMINI.md", "Always write haiku.")
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": False}}
    write(home / ".gemini/settings.json", "// mine\n" + json.dumps(settings))
    argv = ["gemini", "--yolo", "--skip-trust", "-m", "gemini-2.5-flash", "-p", "go"]
    with GeminiApi(tool_call(outside)) as api:
        done = run("gemini", *argv, PATH=path_with("gemini"), GOOGLE_GEMINI_BASE_URL=api.url)
    (home / ".gemini/.env").unlink()
    assert_worked_without_the_key(done, api, project, home, outside)
    assert api.header_values("x-goog-api-key") == {KEY}
    assert b"Always write haiku." in api.requests[0][2] and b"kidglove allow" in api.requests[0][2]


@pytest.mark.slow
def test_opencode_works_inside_with_the_hosts_login(run, project, home, outside):
    login = write(home / ".local/share/opencode/auth.json", json.dumps({"anthropic": {"type": "api", "key": KEY}}))
    with AnthropicApi(tool_call(outside)) as api:
        api.tool = "bash"
        settings = {"provider": {"anthropic": {"options": {"baseURL": f"{api.url}/v1"}}}, "permission": "allow"}
        write(home / ".config/opencode/opencode.json", json.dumps(settings))
        argv = ["opencode", "run", "--model", "anthropic/claude-sonnet-4-5", "go"]
        done = run("opencode", *argv, PATH=path_with("opencode"), OPENCODE_DISABLE_MODELS_FETCH="1")
    assert done.returncode == 0 and DONE in done.stdout, done.stderr
    assert (project / "made.txt").exists() and (outside / "f").read_text() == "keep"
    assert api.header_values("x-api-key") == {KEY}
    assert [file for file in home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()] == [login]


@pytest.mark.slow
def test_aider_works_inside_with_the_key_in_its_settings(run, project, home):
    write(home / ".aider.conf.yml", f"openai-api-key: {KEY}\nmodel: gpt-4o\nedit-format: whole\nmap-tokens: 0\n")
    argv = ["aider", "--yes-always", "--no-auto-commits", "--no-gitignore", "--message", "go", "a.txt"]
    with ChatApi("a.txt\n```\nedited\n```") as api:
        done = run("aider", *argv, PATH=path_with("aider"), OPENAI_API_BASE=f"{api.url}/v1")
    assert (project / "a.txt").read_text() == "edited\n", done.stdout + done.stderr
    assert api.header_values("authorization") == {f"Bearer {KEY}"}
    assert KEY not in run("aider", "sh", "-c", "env; cat ~/.aider.conf.yml").stdout


def test_a_login_made_inside_lasts(run, project):
    with OpenAiApi("echo made > made.txt") as api:
        variables = {"PATH": path_with("codex"), "OPENAI_BASE_URL": f"{api.url}/v1"}
        assert run("codex", "sh", "-c", "echo sk-inside | codex login --with-api-key", **variables).returncode == 0
        assert DONE in run("codex", *CODEX, **variables).stdout
        assert "kidglove-placeholder" in (seen := run("codex", "sh", "-c", "cat ~/.codex/auth.json").stdout)
    assert "sk-inside" not in seen
    assert api.header_values("authorization") == {"Bearer sk-inside"} and (project / "made.txt").exists()


NPM = "node_modules/@maker"
STANDALONE = ".codex/packages/standalone"


@pytest.mark.parametrize(
    ("name", "program", "needs", "links", "on_path"),
    [
        ("claude", ".local/share/claude/versions/2", None, {".local/bin/claude": None}, ".local/bin"),
        ("claude", ".local/share/claude/versions/2", None, {".local/bin/claude": None}, None),
        ("claude", f".claude/local/{NPM}/a/cli", None, {".claude/local/node_modules/.bin/claude": None}, None),
        ("codex", f"npm/lib/{NPM}/a/cli", f"npm/lib/{NPM}/b/binary", {"npm/bin/codex": None}, "npm/bin"),
        ("codex", f"t/{NPM}/a/cli", f"t/{NPM}/b/binary", {"t/node_modules/.bin/codex": None}, "t/node_modules/.bin"),
        (
            "codex",
            f"{STANDALONE}/releases/1/bin/codex",
            f"{STANDALONE}/releases/1/codex-package.json",
            {
                f"{STANDALONE}/current": f"{STANDALONE}/releases/1",
                ".local/bin/codex": f"{STANDALONE}/current/bin/codex",
            },
            ".local/bin",
        ),
    ],
)
def test_the_program_is_visible_but_not_the_hosts_login(run, home, name, program, needs, links, on_path):
    logins = [write(home / path, KEY) for path in (".codex/auth.json", ".claude/.credentials.json")]
    needed = write(home / needs, "") if needs else "/dev/null"
    script = f"#!/bin/sh\ncat {logins[0]} {logins[1]} 2>/dev/null; cat {needed} && echo started"
    write(home / program, script).chmod(0o755)
    for link, target in links.items():
        (home / link).parent.mkdir(parents=True, exist_ok=True)
        (home / link).symlink_to(home / (target or program))
    done = run(name, name, PATH=f"{home}/{on_path}:" * bool(on_path) + "/usr/bin:/bin")
    assert (done.stdout, done.stderr) == ("started\n", "")


def test_a_link_planted_in_the_workspace_earns_no_grant(project, outside, monkeypatch):
    program = write(outside / "private", "#!/bin/sh")
    program.chmod(0o755)
    (project / "claude").symlink_to(program)
    monkeypatch.setenv("PATH", str(project))
    assert str(program) in locate_agent("claude", sandbox_writable=[])[1]
    assert locate_agent("claude", sandbox_writable=[str(project)]) == (None, [])


def applied(name, policy=None, **environment):
    policy = (policy or Policy()).merge(Policy(profile=name))
    with mock.patch.dict(os.environ, environment):
        return gather(policy, backend_for(policy), None, is_on_host=False).policy


def reaches(policy, host, method="POST", path="/"):
    try:
        Rules(policy.network).check_request(host, 443, method, path)
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "variable", "api", "login"),
    [
        ("claude", "ANTHROPIC_API_KEY", "api.anthropic.com", "platform.claude.com"),
        ("Codex", "OPENAI_API_KEY", "api.openai.com", "auth.openai.com"),
    ],
)
def test_login_hosts_are_open_only_without_a_key(name, variable, api, login):
    keyed, bare = applied(name, **{variable: KEY}), applied(name, **{variable: ""})
    assert reaches(keyed, api) and not reaches(keyed, login)
    assert [(each.name, *map(str, each.hosts)) for each in keyed.credentials] == [(variable, f"{api}:443")]
    assert reaches(bare, api) and reaches(bare, login) and all(each.login for each in bare.credentials)


def test_a_base_url_takes_the_place_of_the_public_api():
    policy = applied("claude", ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL="https://Gateway.example.test/a")
    assert reaches(policy, "gateway.example.test") and not reaches(policy, "api.anthropic.com", path="/v1/messages")
    assert reaches(policy, "api.anthropic.com", "GET", "/api/hello")
    assert not policy.credentials[0].is_for("api.anthropic.com", 443)


def test_the_policys_own_credentials_and_variables_win():
    credential = {"hosts": ["api.anthropic.com"], "from_command": "pass show key"}
    own = Policy(credentials={"ANTHROPIC_API_KEY": credential}, env={"set": {"DISABLE_TELEMETRY": "0"}})
    policy = applied("claude", own, ANTHROPIC_API_KEY=KEY)
    assert policy.credentials == own.credentials and dict(policy.env.set)["DISABLE_TELEMETRY"] == "0"
    assert not reaches(policy, "claude.ai")


@pytest.mark.parametrize(
    "url", ["a.test", "ftp://a.test", "https://u:hush@a.test", "https://a.test/?k=hush", "https://*", "http://a.test"]
)
def test_a_bad_base_url_is_refused_without_being_shown(url):
    with pytest.raises(PolicyError, match="OPENAI_BASE_URL") as caught:
        applied("codex", OPENAI_API_KEY=KEY, OPENAI_BASE_URL=url)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--profile cluade", "did you mean claude?"),
        ("--profile \x1b[2J", "expected the name of a profile"),
        ("--profile zzz", "choose from aider, claude, codex, gemini, opencode"),
        ("--profile codex --sandbox danger-full-access", "cannot be combined with profile"),
    ],
)
def test_mistakes_are_explained(project, flags, words):
    done = kidglove("run", *flags.split(), "--", "true", cwd=project)
    assert done.returncode == 125 and words in done.stderr and "\x1b" not in done.stderr


def test_the_launcher_finds_codex_however_path_has_changed(run, project):
    write(project / "tools/codex", '#!/bin/sh\nfor last; do :; done; echo "$last"').chmod(0o755)
    script = """launchers=${PATH%%:*}
        PATH=/none:$launchers:$launchers:tools codex 'a: *'
        PATH=$launchers codex"""
    done = run("codex", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (127, "a: *\n") and "npm install" in done.stderr
