"""Agents' and tools' files with secrets in them, and the values of an environment file. The cases are model-written."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import on_host, write

from kidglove.workspace import documents, env_files
from kidglove.workspace.secrets import disguise

SECRET = "hunter2hunter2hunter2hunter2"


def server(**fields):
    return json.dumps({"mcpServers": {"notes": {"command": "npx", **fields}}})


FILES = {
    ".claude/.credentials.json": json.dumps({"claudeAiOauth": {"accessToken": SECRET, "refreshToken": SECRET}}),
    ".claude/settings.json": json.dumps({"env": {"MY_KEY": SECRET, "MODEL": "notes"}}),
    ".claude/settings.local.json": json.dumps({"allow": [f"Bash(curl -H 'Authorization: Bearer {SECRET}' notes)"]}),
    ".claude/backups/.claude.json.backup.17": json.dumps({"primaryApiKey": SECRET, "theme": "notes"}),
    ".mcp.json": server(env={"GITHUB_PAT": "hunter2"}),
    "a/.mcp.json": server(args=["--api-key", "hunter2", "--token=hunter2", "-e", "DB_PASSWORD=hunter2"]),
    "b/.mcp.json": server(url=f"https://a.test/s/{SECRET}/mcp?token=hunter2", args=["postgres://u:hunter2@db/x"]),
    "c/.mcp.json": server(args=['{"apiKey":"hunter2"}', "Server=a;Pwd=hunter2;", "curl -u me:hunter2 --token hunter2"]),
    ".vscode/mcp.json": '{ // "token": "hunter2"\n"servers": {"notes": {}},}',
    ".cursor/mcp.json": server(headers={"X-Anything": SECRET, "Authorization": "Bearer hunter2"}).encode("utf-16"),
    "cut/.mcp.json": server(env={"A_KEY": "hunter2"})[:-5],
    ".codex/auth.json": json.dumps({"OPENAI_API_KEY": SECRET}),
    ".codex/config.toml": '[mcp_servers.notes.env]\nBRAVE_KEY = "hunter2"\n',
    ".codex/shell_snapshots/1.sh": "export TOKEN=hunter2",
    ".gemini/oauth_creds.json": json.dumps({"access_token": SECRET}),
    "share/opencode/auth.json": json.dumps({"a": {"key": "hunter2"}}),
    "opencode.json": json.dumps({"provider": {"notes": {"options": {"apiKey": "hunter2"}}}}),
    ".aider.conf.yml": "model: notes\nopenai-api-key: hunter2\napi-key:\n- gemini=hunter2\n",
    "cache/huggingface/token": "hunter2",
    ".m2/settings.xml": "<settings><id>notes</id><password>hunter2</password></settings>",
    "NuGet.Config": '<notes><add key="ClearTextPassword" value="hunter2" /></notes>',
    "gradle.properties": "name=notes\nsigning.password=hunter2",
}


def test_known_files_are_masked_in_any_shared_folder(sandbox, project, outside):
    for name, content in FILES.items():
        write(project / name, content)
        write(outside / name, content)
    box = sandbox(project, filesystem={"read": [outside]})
    for folder in (project, outside):
        for name, content in FILES.items():
            script = f"tr -d '\\0\\377\\376' < '{folder}/{name}'"
            shown = box.run(script).stdout
            assert "hunter2" not in shown and "hunter2" in on_host(script, "/"), name
            assert ("notes" in shown) == ("notes" in str(content) and "cut" not in name) or ".cursor" in name, name


@pytest.mark.parametrize(
    "content",
    [
        server(env={"TOKEN": "${GITHUB_TOKEN}", "ROOT": "/srv/notes"}, headers={"Authorization": "Bearer ${T}"}),
        server(args=["-y", "@maker/server-filesystem@2025.1.14", "--port", "3000", "--no-auth", "--verbose"]),
        json.dumps({"permissions": {"allow": ["Bash(gh auth:*)", "Bash(npm token:*)"]}, "apiKeyHelper": "pass show a"}),
        server(args=["--from", f"git+https://a.test/b@{'1a' * 20}"], env_http_headers={"X-Api-Key": "MY_KEY"}),
        '{"half": ',
    ],
)
def test_settings_without_a_secret_are_left_alone(content):
    assert disguise(".claude", "settings.json", content.encode()) is None


scalars = (
    st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(codec="utf-8")) | st.dates()
)
keys = st.text(st.characters(codec="utf-8"), max_size=4)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


@given(st.dictionaries(keys, values, max_size=3))
def test_toml_is_written_as_it_reads(document):
    assert tomllib.loads(documents.render("a.toml", document).decode()) == document


@pytest.mark.parametrize(
    "line",
    [
        "PORT=8000",
        "DEBUG=True",
        "export NODE_ENV='production'",
        "RATE=0.5",
        "HOST=0.0.0.0",
        "URL=http://localhost:3000/",
    ],
)
def test_a_value_that_cannot_be_a_secret_is_shown(line):
    assert env_files.env_keys(f"{line} # hunter2\nA=hunter2") == f"{line}\nA=\n"


@pytest.mark.parametrize(
    "line",
    ["PIN=1234", "DB_PASS=test", "ApiKey=1", "A=123456", "A=hunter2", "A=http://u:p@localhost", "A=http://localhost/x"],
)
def test_any_other_is_not(line):
    assert env_files.env_keys(line) == f"{line.partition('=')[0]}=\n"


@pytest.mark.parametrize("mode", ["sandbox", "review"])
def test_a_policy_names_further_keys(request, project, mode):
    write(project / ".env", 'PORT=8000\nAPI_URL="https://a.test/#x"\nAPI_KEY=hunter2\n')
    box = request.getfixturevalue(mode)(project, filesystem={"reveal": ["*_URL"]})
    assert box.run("cat .env").stdout == 'PORT=8000\nAPI_URL="https://a.test/#x"\nAPI_KEY=\n'
