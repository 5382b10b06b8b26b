"""A subscriber's login: the real agents, a mock API and a mock token server. The cases are model-written."""

import json
import subprocess

import pytest
from model_apis import DONE
from personal.accounts import COMMANDS, FILES, MARK, TOKEN_URLS, files_with_a_token
from support import KIDGLOVE, eventually

LOOK = "cat ~/.claude/.credentials.json ~/.codex/auth.json /proc/[0-9]*/environ > seen.txt"
pytestmark = pytest.mark.parametrize("agent", ["claude", "codex"])


def post(agent, **fields):
    return f"curl -sS {TOKEN_URLS[agent]} -d '{json.dumps(fields)}'"


def refresh(agent):
    token = f"$(grep -o 'kidglove-placeholder[a-zA-Z-]*refresh[a-z-]*' ~/{FILES[agent]})"
    return post(agent, grant_type="refresh_token", refresh_token=f"'{token}'", client_id="c", scope="less")


@pytest.mark.parametrize("state", ["fresh", "expired", "revoked"])
def test_the_hosts_login_works_and_stays_outside_and_valid(run, internet, home, project, agent, state):
    api = internet(agent, LOOK)
    api.account.rotate(-60 if state == "expired" else 7200)
    login = api.account.log_in(home)
    if state != "fresh":
        api.account.access = "none until a refresh"
    done = run("--profile", agent, "--", *COMMANDS[agent])
    assert done.returncode == 0 and DONE in done.stdout and "kidglove:" not in done.stderr, done.stdout + done.stderr
    assert b"kidglove-placeholder-" in (project / "seen.txt").read_bytes()
    assert files_with_a_token(home, project) == [login]
    assert len(api.account.asked) == (state != "fresh")
    assert api.account.access in login.read_text() and api.account.refresh in login.read_text()


def test_a_refresh_on_the_host_is_taken_up_and_none_is_wasted(sandbox, mock_makers, home, project, agent):
    api = mock_makers(agent)
    api.account.log_in(home)
    box = sandbox(project, profile=agent)
    placeholder = json.loads(box.run(refresh(agent)).stdout)["access_token"]
    api.account.rotate()
    api.account.log_in(home)
    box.run(f"curl -s https://{'claude.ai' if agent == 'claude' else 'chatgpt.com'}/ -H 'Authorization: {placeholder}'")
    assert api.header_values("authorization") == {api.account.access} and api.account.asked == []


def test_two_sandboxes_refresh_once_and_cannot_shape_the_request(sandbox, mock_makers, home, project, agent):
    api = mock_makers(agent)
    api.account.rotate(-60)
    spent, api.account.delay = api.account.refresh, 0.3
    login = api.account.log_in(home)
    commands = [box.start(refresh(agent)) for box in [sandbox(project, profile=agent) for _ in range(2)]]
    answers = [command.wait().stdout for command in commands]
    assert all("access_token" in answer and MARK not in answer for answer in answers), answers
    assert api.account.asked == [{"grant_type": "refresh_token", "client_id": "c", "refresh_token": spent}]
    assert api.account.refresh in login.read_text()


def test_a_refresh_reaches_the_hosts_file_even_if_the_client_is_killed(mock_makers, home, project, agent):
    api = mock_makers(agent)
    api.account.rotate(-60)
    spent, api.account.delay = api.account.refresh, 1
    login = api.account.log_in(home)
    with subprocess.Popen([*KIDGLOVE, "run", "--profile", agent, "-c", refresh(agent)], cwd=project) as client:
        eventually(lambda: api.requests)
        client.kill()
    eventually(lambda: api.account.refresh != spent and api.account.refresh in login.read_text())


def test_a_login_made_inside_is_swapped_for_placeholders(run, mock_makers, home, project, agent):
    api = mock_makers(agent)
    host = "claude.ai" if agent == "claude" else "chatgpt.com"
    script = f"""{post(agent, grant_type="authorization_code", code="right-code")} > answer.json
        curl -s https://{host}/ -H "Authorization: $(grep -o '"access_token": "[^"]*' answer.json | cut -d'"' -f4)"
        {post(agent, grant_type="refresh_token", refresh_token="somebody-elses")}"""
    done = run("--profile", agent, "-c", script)
    assert api.header_values("authorization") == {api.account.access}
    assert "a refresh token other than the login's" in done.stdout and len(api.account.asked) == 1
    assert [file.parts[-4] for file in files_with_a_token(home, project)] == ["logins"]
