"""Keys, tokens, quotas, rates and bad requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import AuthenticationException, RateLimitException, Sandbox, SandboxException
from service.serving import key_of, said

from kidglove.service.web import control, filesystem, processes, transfers
from kidglove.service.web.connect import frame

ENVD = [(method, path) for method, path, _ in (*processes.ROUTES, *filesystem.ROUTES, *transfers.ROUTES)]
CONTROL = [(method, path) for method, path, _ in control.ROUTES]


def test_every_route_needs_a_key_or_the_sandboxs_own_token(sdk, box):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key=key_of("nobody"))
    for method, path in [*CONTROL, ("GET", "/metrics")]:
        assert sdk.request(method, path.replace("{id}", box.sandbox_id)).status_code == 401, path
    others = Sandbox.create().connection_config.sandbox_headers["X-Access-Token"]
    for token in ("", others, box.traffic_access_token, key_of("default")):
        headers = {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": token}
        for method, path in [*ENVD, ("GET", "/health")]:
            answer = sdk.request(method, path, "default", headers).content
            assert b"token is missing or wrong" in answer or b"no valid key, token" in answer, path


def test_no_tenant_sees_or_touches_anothers_sandboxes_or_snapshots(sdk, box):
    rival, snapshots = sdk.options("rival"), [box.create_snapshot(), box.create_snapshot("named")]
    assert Sandbox.list(**rival).next_items() == Sandbox.list_snapshots(**rival).next_items() == []
    for method, path in (each for each in CONTROL if "{id}" in each[1]):
        answers = [sdk.request(method, path.format(id=each), "rival") for each in (box.sandbox_id, "a" * 20)]
        assert answers[0].status_code == 404 and answers[0].text == answers[1].text, path
    for name in (*(each.snapshot_id for each in snapshots), "named"):
        assert Sandbox.delete_snapshot(name, **rival) is False
        with pytest.raises(SandboxException, match="404"):
            Sandbox.create(name, **rival)
    Sandbox.create(**rival).create_snapshot("named")
    assert box.is_running() and len(Sandbox.list_snapshots().next_items()) == 2
    with pytest.raises(SandboxException, match=r"this server has base$"):
        Sandbox.create("online", **rival)
    assert sdk.request("GET", "/metrics", "rival").status_code == 403


def test_a_quota_holds_when_many_ask_at_once(sdk):
    with ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda _: sdk.request("POST", "/v2/sandboxes", "small"), range(12)))
        assert sorted(each.status_code for each in answers) == [201] * 2 + [429] * 10
        path = f"/sandboxes/{min(answers, key=lambda each: each.status_code).json()['sandboxID']}/snapshots"
        assert sorted(threads.map(lambda _: sdk.request("POST", path, "small").status_code, range(4))) == [
            *(201, 429, 429, 429)
        ]


def test_quotas(sdk):
    small = sdk.options("small") | {"retries": 0}
    first, second = Sandbox.create(**small), Sandbox.create(**small)
    with pytest.raises(RateLimitException, match="2 running"):
        Sandbox.create(**small)
    assert isinstance(first.fork()[0], RateLimitException)
    first.pause()
    third = Sandbox.create(**small)
    with pytest.raises(RateLimitException, match="2 running"):
        first.connect()
    with pytest.raises(RateLimitException, match="3 sandboxes and snapshots"):
        second.create_snapshot()
    assert third.pause()
    with pytest.raises(SandboxException, match="at most 600"):
        second.set_timeout(601)
    first.kill()
    assert Sandbox.create(**small).is_running()


def test_a_tenant_that_asks_too_fast_is_slowed_alone(sdk):
    refusal = next(each for each in (sdk.request("GET", "/snapshots", "hasty") for _ in range(200)) if each.is_error)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert sdk.request("GET", "/snapshots", "rival").is_success


def test_sharing_a_kernel_is_warned_of(server):
    assert {"base", "online"} <= set(server.logged("tenants_share_a_kernel")[0]["templates"])


def test_keys_tokens_and_variables_stay_out_of_the_logs(sdk):
    box = Sandbox.create(envs={"TOKEN": "a-tenants-own-secret"})
    assert said(box, "echo $TOKEN") == "a-tenants-own-secret\n"
    box.pause()
    sdk.request("GET", "/snapshots", "mistyped")
    state = sdk.state / "kidglove"
    logs = b"".join(path.read_bytes() for path in (sdk.log_file, *state.glob("logs/**/*.jsonl")))
    database = b"".join(path.read_bytes() for path in state.glob("service/service.db*"))
    assert box.sandbox_id.encode() in logs and box.sandbox_id.encode() in database and b"echo $TOKEN" in logs
    for secret in (key_of("default"), key_of("mistyped"), box._envd_access_token, box.traffic_access_token):
        assert secret.encode() not in logs + database
    assert b"a-tenants-own-secret" not in logs


BAD_CREATES = [
    *(b"{", b"[]", b"\xff", b"[" * 100_000, b" " * (2 << 20), b'{"timeout": 1e999}'),
    *(
        json.dumps(each).encode()
        for each in (
            *({"timeout": value} for value in (-1, 0.5, "5", True, 10**30)),
            *({"envVars": value} for value in ([], {"A": 1}, {"A=B": ""}, {"A": "\0"}, {"A": "é" * 140_000})),
            *({"metadata": value} for value in ({"a": "\ud800"}, {"a": "x" * 70_000})),
            *({"network": {"denyOut": value}} for value in ("all", [""], ["a b"], ["10.0.0.0/99"], ["a.test:80"])),
            {"network": {"maskRequestHost": "a\r\nb: c"}},
            {"templateID": 5},
            {"memoryMB": 1},
        )
    ),
]


def test_a_bad_request_gets_a_clear_refusal(sdk, box):
    for body in BAD_CREATES:
        answer = sdk.request("POST", "/v2/sandboxes", "default", content=body)
        assert answer.status_code == answer.json()["code"] == 400, body[:80]
    for query in ("limit=0", "limit=x", "state=lost", "order=up", "startedAfter=soon"):
        assert sdk.request("GET", f"/v2/sandboxes?{query}", "default").status_code == 400, query
    headers = box.connection_config.sandbox_headers | {"Content-Type": "application/connect+json"}
    start = frame({"process": {"cmd": "true"}})
    for body in (b"", start[:-1], start * 2, b"\1" + start[1:], b"\0\xff\xff\xff\xff", frame({"process": {"cmd": 1}})):
        assert b"invalid_argument" in sdk.request("POST", "/process.Process/Start", None, headers, content=body).content
    for extra in ({"tag": "x" * 2000}, {"unknown": [[]] * 300_000}):
        body = frame({"process": {"cmd": "true"}} | extra)
        assert b"invalid_argument" in sdk.request("POST", "/process.Process/Start", None, headers, content=body).content
    assert len(Sandbox.list().next_items()) == 1 and sdk.logged("fault") == []
