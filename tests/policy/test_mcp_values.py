import pytest
from support import write

from kidglove import Policy, PolicyError

GOOD = {"command": ["server"], "tools": ["get_issue", "list_*"]}


def test_a_server_is_read_as_people_write_it(tmp_path):
    text = (
        '\ufeff[mcp.My-Hub]\r\nCommand = ["bin/server", "a/b"]\r\nenv = "TOKEN"\r\ntools = ["get_issue", "list_*"]\r\n'
    )
    (server,) = Policy.load(write(tmp_path / "p.toml", text)).mcp
    assert (server.name, server.variable, server.env) == ("my-hub", "KIDGLOVE_MCP_MY_HUB", ("TOKEN",))
    assert server.command == (f"{tmp_path}/bin/server", "a/b")
    asked = ["get_issue", "list_x", "Get_issue", "get_issues", "unlist_x", "", "list_" + "x" * 200]
    assert list(filter(server.offers, asked)) == ["get_issue", "list_x"]


def test_an_empty_list_of_tools_allows_nothing():
    assert not Policy(mcp={"s": GOOD | {"tools": []}}).mcp[0].offers("get_issue")


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        (["s"], "a table for each server"),
        ({"s": {"command": ["server"]}}, "list the tools"),
        ({"s": {"tools": []}}, "say how to start it"),
        ({"s": GOOD | {"command": "server --key hunter2"}}, "list of arguments"),
        ({"s": GOOD | {"command": []}}, "is empty"),
        ({"s": GOOD | {"env": ["TOKEN=hunter2"]}}, "without values"),
        ({"s": GOOD | {"env": {"TOKEN": "hunter2"}}}, "expected a list"),
        ({"s": GOOD | {"tools": ["a, b"]}}, "one tool's name"),
        ({"s": GOOD | {"tool": []}}, "did you mean tools"),
        ({"a/b": GOOD}, "a name is"),
        ({"a-b": GOOD, "A_b": GOOD}, "share the variable"),
        ({f"s{number}": GOOD for number in range(65)}, "most allowed"),
    ],
)
def test_mistakes_are_named_and_no_value_is_shown(servers, message):
    with pytest.raises(PolicyError, match=message) as caught:
        Policy(mcp=servers)
    assert "hunter2" not in str(caught.value)


def test_a_projects_server_needs_trust(project):
    write(project / "kidglove.toml", '[mcp.s]\ncommand = ["server"]\ntools = []\n')
    with pytest.raises(PolicyError, match="kidglove trust"):
        Policy.discover(project)
