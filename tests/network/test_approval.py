"""Granting, revoking and holding, in a running sandbox."""

import queue
import threading

import pytest
from network.clients import DIRECT, curl, lingering, python, reasons, script, statuses, succeeded
from support import eventually

from kidglove import PolicyError
from kidglove.network.egress import Egress
from kidglove.policy.hosts import Rule
from kidglove.sandbox.local import runtime


def egress(box):
    return box._handle.runtime.egress


def rule_for(server, host="ok.test"):
    return Rule(host, (server.port,))


class Person:
    """Answers when the test says so."""

    def __init__(self):
        self.asked = []
        self.answers = queue.Queue()

    def __call__(self, text):
        self.asked.append(text)
        answer = self.answers.get(timeout=60)
        return answer() if callable(answer) else answer


@pytest.fixture
def person(monkeypatch):
    person = Person()
    monkeypatch.setattr(runtime, "Egress", lambda *parts, **_: Egress(*parts[:3], approve=person))
    yield person
    for _ in person.asked:
        person.answers.put(False)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("host", ["ok.test", "127.0.0.1"])
def test_a_grant_holds_until_revoked_as_often(online, plain, host, started):
    box, rule = online(), rule_for(plain, host)

    def ways_through():
        return [curl(box, "-f", "--noproxy", spared, plain.url(host)).stdout for spared in ("", "*")]

    if started:
        assert ways_through() == ["", ""]
    egress(box).grant(rule)
    egress(box).grant(rule)
    assert ways_through() == ["hello", "hello"]
    egress(box).revoke(rule)
    assert ways_through() == ["hello", "hello"]
    egress(box).revoke(rule)
    assert ways_through() == ["", ""]


def test_revoking_closes_only_what_the_grant_alone_allowed(online, plain):
    box = online(plain.at("other.test"))
    for host in ("ok.test", "other.test"):
        egress(box).grant(rule_for(plain, host))
    granted, listed = lingering(box, plain), lingering(box, plain, "other.test")
    for host in ("ok.test", "other.test"):
        egress(box).revoke(rule_for(plain, host))
    succeeded(granted.wait())
    eventually(lambda: len(plain.open) == 1)
    assert curl(box, plain.url("other.test")).stdout == "hello"
    assert len(plain.open) >= 1 and listed.poll() is None


def test_revoking_closes_a_tunnel_that_would_now_be_inspected(online, plain):
    box = online({"host": plain.at(), "methods": ["HEAD"]})
    egress(box).grant(rule_for(plain))
    process = lingering(box, plain)
    egress(box).revoke(rule_for(plain))
    succeeded(process.wait())


def test_a_denial_beats_a_grant(online, plain):
    box = online(deny=["ok.test"])
    egress(box).grant(rule_for(plain))
    assert "network.deny" in reasons(curl(box, plain.url()))
    assert plain.accepted == 0


def test_a_grant_cannot_need_inspection_without_a_ca(online):
    with pytest.raises(PolicyError, match="need a CA"):
        egress(online()).grant(Rule("ok.test", methods=("GET",)))


def test_a_late_grant_goes_through_the_parent_proxy(online, parent):
    box = online()
    assert curl(box, "-i", "http://far.test/").stdout.startswith("HTTP/1.1 403")
    egress(box).grant(Rule("far.test"))
    assert "far.test" in curl(box, "http://far.test/").stdout
    assert [seen.target for seen in parent.seen] == ["http://far.test/"]


def test_held_requests_are_merged_and_pass_once(online, person, plain, secure):
    box = online(secure.at("other.test"))
    code = """
        links = [dial() for _ in range(5)]
        for link in links:
            link.sendall(f"GET {sys.argv[1]} HTTP/1.0\\r\\n\\r\\n".encode())
        open("sent", "w")
        print(sum(rest(link).endswith(b"hello") for link in links))
    """
    waiting = box.start(script(code, plain.url()))
    succeeded(box.run("until [ -e sent ]; do sleep 0.01; done", timeout=30))
    assert curl(box, secure.url("other.test")).stdout == "hello"
    assert egress(box).refusals(0) == [] and plain.accepted == 0
    person.answers.put(True)
    assert succeeded(waiting.wait()) == "5\n"
    assert person.asked == [plain.at()]
    person.answers.put(False)
    assert "not in network.allow" in reasons(curl(box, plain.url()))
    assert person.asked == [plain.at()] * 2


def test_the_callback_can_grant_for_good(online, person, plain):
    box = online()
    person.answers.put(lambda: egress(box).grant(rule_for(plain)) or True)
    process = lingering(box, plain)
    assert curl(box, plain.url()).stdout == "hello"
    assert person.asked == [plain.at()]
    egress(box).revoke(rule_for(plain))
    succeeded(process.wait())


def test_a_held_host_with_a_credential_gets_it(online, person, secure):
    box = online(token={"hosts": [secure.at()], "header": "X-Api-Key: {}"})
    person.answers.put(True)
    assert curl(box, secure.url()).stdout == "hello"
    assert secure.seen[0].headers["x-api-key"].startswith("sk-real")


def test_a_held_lookup_lets_its_connections_through_for_a_while(own_proxy, online, person, parent):
    own_proxy(policy_check={"AFTER_A_LOOKUP": 2})
    box = online()
    waiting = box.start(["curl", "-sS", *DIRECT, "https://far.test/"])
    eventually(lambda: person.asked)
    assert python(box, "print(socket.gethostbyname('a.localhost'))") == "127.0.0.1\n"
    assert parent.accepted == 0
    person.answers.put(True)
    assert succeeded(waiting.wait()) == "hello"
    assert person.asked == ["far.test"]
    person.answers.put(False)
    eventually(lambda: box.run("sleep 0.1; getent ahostsv4 far.test").exit_code == 2)
    assert person.asked == ["far.test"] * 2


def test_denied_and_malformed_hosts_are_never_held(online, person, plain):
    box = online(deny=["ok.test"], setup=[plain.at("other.test")])
    places = (plain.at(), plain.at("other.test"), plain.at("a%2e.test"))
    assert statuses(box, *(f"CONNECT {place} HTTP/1.0\r\n\r\n" for place in places)) == [403] * 3
    assert "Could not resolve host" in curl(box, *DIRECT, plain.url()).stderr
    assert person.asked == []


def test_held_hosts_and_the_wait_are_bounded(own_proxy, online, person, plain):
    own_proxy(policy_check={"LONGEST_WAIT": 0.02})
    box = online()
    assert statuses(box, *(f"CONNECT h{n}.test:443 HTTP/1.0\r\n\r\n" for n in range(20))) == [403] * 20
    eventually(lambda: sorted(person.asked) == sorted(f"h{n}.test" for n in range(16)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_callback_that_fails_means_no(online, person, plain):
    person.answers.put(lambda: 1 / 0)
    assert "not in network.allow" in reasons(curl(online(), plain.url()))
    assert plain.accepted == 0


def test_closing_does_not_wait_for_an_answer(online, person, plain):
    box = online()
    box.start(["curl", plain.url()])
    eventually(lambda: person.asked)
    box.close()
    eventually(lambda: "kidglove-questions" not in [thread.name for thread in threading.enumerate()])
    assert plain.accepted == 0
