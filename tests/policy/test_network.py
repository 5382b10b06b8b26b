import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.errors import PolicyError
from kidglove.policy.hosts import direct_routes, may_inspect
from kidglove.policy.model import Credential, Network, Policy, Rule

FULL = Policy(sandbox="danger-full-access")


def network(**keys):
    return Policy(network=keys).network


def credential(**keys):
    return Policy(credentials={"KEY": {"hosts": "a.test"} | keys}).credentials[0]


@pytest.mark.parametrize(
    ("entry", "rule"),
    [
        (" A.Test. ", Rule("a.test", (80, 443))),
        ("*.Bücher.test:8443", Rule("*.xn--bcher-kva.test", (8443,))),
        ("*:22", Rule("*", (22,))),
        ("::1", Rule("::1")),
        ("[::1]:22", Rule("::1", (22,))),
        ("10.0.0.0/8:22", Rule("10.0.0.0/8", (22,))),
        ("10.0.0.1/32", Rule("10.0.0.1")),
        ("::ffff:10.0.0.0/104", Rule("10.0.0.0/8")),
        *((text, Rule("fd00::/8", (22,))) for text in ("[fd00::/8]:22", "[fd00::]/8:22", "fd00::/8:22")),
        (
            {"Host": "a.test", "methods": "get", "paths": ["/a/*"], "upload": "1K"},
            Rule("a.test", (80, 443), ("GET",), ("/a/*",), 1024),
        ),
    ],
)
def test_entries(entry, rule):
    assert network(allow=[entry]).allow == (rule,)


def test_a_denial_without_a_port_covers_every_port():
    assert network(deny=["a.test", "b.test:22"]).deny == (Rule("a.test", ()), Rule("b.test", (22,)))
    assert Rule("github.com", ()) in network(deny="preset:github").deny


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"allow": "https://me:hunter2@a.test:8443/x?hunter2"}, 'write "a.test:8443"'),
        ({"allow": "https://hunter2/x@a.test"}, "not a URL"),
        ({"allow": "a.test/hunter2"}, 'write "a.test"'),
        ({"allow": "me:hunter2@a.test"}, "network.allow"),
        ({"allow": "preset:pip"}, "choose from pypi"),
        ({"allow": ".a.test"}, "*.example.test"),
        ({"allow": "*a.test"}, "*.example.test"),
        ({"allow": ""}, "cannot be empty"),
        ({"allow": "a.test:0"}, "1 to 65535"),
        ({"allow": "10.0.0.1/8"}, 'write "10.0.0.0/8"'),
        ({"allow": {"host": "a.test", "methods": []}}, "matches nothing"),
        ({"allow": {"host": "a.test", "paths": []}}, "matches nothing"),
        ({"allow": {"host": "a.test", "method": "GET"}}, "did you mean methods?"),
        ({"allow": {"host": "a.test", "methods": "GET, HEAD"}}, "one method"),
        ({"allow": {"host": "a.test", "paths": "a/*"}}, "starts with /"),
        ({"allow": {"host": "a.test", "paths": "/a?key=hunter2"}}, "only the path"),
        ({"allow": {"host": "preset:npm", "methods": "GET"}}, "a preset takes no"),
        ({"allow": {"paths": "/a"}}, "needs a host"),
        ({"deny": {"host": "a.test", "upload": 1}}, "budget"),
        ({"private": "a.test"}, "range of addresses"),
        ({"resolve": {"a": {"test": "10.0.0.1"}}}, "name in quotes"),
        ({"resolve": {"a.test": "b.test"}}, "its address"),
    ],
)
def test_network_errors(keys, message):
    with pytest.raises(PolicyError) as error:
        network(**keys)
    assert message in str(error.value)
    assert "hunter2" not in str(error.value)


@given(st.lists(st.sampled_from([*"*./:[]@a01 ", "::", "://", "10.0.0.0", "/8", "preset:"]), max_size=7).map("".join))
def test_any_entry_is_explained_or_reads_back_from_its_description(text):
    try:
        rules = network(allow=text).allow
    except PolicyError:
        return
    assert network(allow=[str(rule) for rule in rules]).allow == rules


def test_credentials(home):
    assert credential() == Credential("KEY", (Rule("a.test"),), from_env="KEY")
    assert credential(from_file="~/key").from_file == f"{home}/key"
    assert credential(from_command="a | b").from_command == ("/bin/sh", "-c", "a | b")
    assert credential(from_command=["a", "b", "b"]).from_command == ("a", "b", "b")
    assert credential(header="Authorization: Bearer {}").header == ("Authorization", "Bearer {}")
    assert credential(base_urls={"URL": "https://A.test/v1/"}).base_urls == (("URL", "https://a.test:443/v1"),)
    assert credential(hosts="localhost:81", base_urls={"URL": "http://127.0.0.1:81"}).base_urls
    assert "hunter2" not in repr(credential(from_command="echo hunter2")) + repr(credential(from_env="hunter2"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hosts": []}, "where the real value may go"),
        *(({"hosts": host}, "name each host") for host in ("*", "10.0.0.0/8", "preset:github")),
        ({"value": "hunter2"}, "unknown key value"),
        ({"from_env": "sk-hunter2"}, "not its value"),
        ({"from_env": "A", "from_command": "echo hunter2"}, "keep one"),
        ({"from_command": []}, "empty"),
        ({"from_command": "echo\N{NO-BREAK SPACE}hunter2"}, "no-break space"),
        *(({"header": text}, "one {}") for text in ("A: hunter2", "A: {}{}", "A B: {}", "A: {}\r\nB: c", ": {}")),
        ({"header": "A: Bearer\N{NO-BREAK SPACE}{}"}, "only ASCII"),
        ({"header": "Host: {}"}, "another header"),
        ({"header": "A: {}", "basic_user": "me"}, "keep one"),
        ({"basic_user": "me:hunter2"}, "user name alone"),
        ({"base_urls": {"URL": "https://a.test:8443"}}, "not in hosts"),
        ({"base_urls": {"URL": "http://a.test"}}, "use https"),
        ({"base_urls": {"URL": "https://hunter2@a.test"}}, "without a user"),
        ({"base_urls": {"URL": "https://a.test/?hunter2"}}, "query"),
        ({"other_keys": "hunter2"}, '"refuse" or "allow"'),
    ],
)
def test_credential_errors(keys, message):
    with pytest.raises(PolicyError) as error:
        credential(**keys)
    assert message in str(error.value)
    assert "hunter2" not in str(error.value)


def test_lists_accumulate_and_the_later_name_wins():
    def layer(host, address):
        return Policy(network={"allow": host, "resolve": {"a.test": address}}, credentials={"KEY": {"hosts": host}})

    later = layer("b.test", "10.0.0.2")
    merged = layer("a.test", "10.0.0.1").merge(later)
    assert merged.network == Network(allow=(Rule("a.test"), Rule("b.test")), resolve=(("a.test", "10.0.0.2"),))
    assert merged.credentials == later.credentials


def test_full_access_drops_grants_but_never_a_denial():
    for keys in ({"network": {"allow": "a.test"}}, {"credentials": {"KEY": {"hosts": "a.test"}}}):
        assert Policy(**keys).merge(FULL) == FULL
        with pytest.raises(PolicyError, match="confines nothing"):
            Policy(sandbox="danger-full-access", **keys)
    with pytest.raises(PolicyError, match=r"network\.deny"):
        Policy(network={"deny": "a.test"}).merge(FULL)


def test_a_credential_cannot_also_be_set():
    with pytest.raises(PolicyError, match="KEY is in both"):
        Policy(credentials={"KEY": {"hosts": "a.test"}}).merge(Policy(env={"set": {"KEY": "x"}}))


def test_what_the_sandbox_must_be_prepared_for():
    plain = network(allow=["a.test", "*", "localhost:81", "127.0.0.1:81"], setup="10.0.0.0/8:22", deny="10.0.0.1")
    assert direct_routes(plain) == [("127.0.0.1", 81), ("10.0.0.0/8", 22)]
    assert not may_inspect(plain, ())
    assert may_inspect(plain, [credential()])
    assert may_inspect(network(setup="preset:github"), ())
