import json
import os
import ssl
import time
from contextlib import ExitStack
from urllib.parse import parse_qsl

import pytest
import trustme
from model_apis import AnthropicApi, OpenAiApi, peer
from network.servers import ParentProxy, Server
from personal.accounts import HOSTS, Account
from support import kidglove, require


@pytest.fixture(autouse=True)
def _no_settings_of_the_machines(monkeypatch):
    starts = ("anthropic_", "claude_", "openai_", "codex_", "pip_", "uv_", "npm_", "corepack_", "go", "ssl_cert")
    for name in list(os.environ):
        if name.lower().startswith(starts) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(handler, context=None):
            stack.callback((server := Server(handler, context)).stop)
            return server

        yield start


@pytest.fixture
def mock_makers(serve, tmp_path, monkeypatch):
    """`mock_makers(agent, command)` is that agent's API and its token server, under their real names.

    The host's proxy is a mock too, which leads every name to it. So nothing leaves loopback.
    """
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*HOSTS).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(tmp_path / "ca.pem"))
    parent = serve(ParentProxy)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, parent.url("127.0.0.1"))
    with ExitStack() as stack:

        def start(agent, command="true"):
            api = stack.enter_context({"claude": AnthropicApi, "codex": OpenAiApi}[agent](command, context))
            api.account, parent.leads_to = Account(agent), api.port

            def intercept(path, headers, body):
                if path.endswith("/oauth/token"):
                    time.sleep(api.account.delay)
                    return api.account.exchange(
                        json.loads(body) if body[:1] == b"{" else dict(parse_qsl(body.decode()))
                    )
                if path.endswith("/accounts/check"):
                    routing = {
                        "workspace_backend_origin": "https://chatgpt.com",
                        "account_routing_override": "NO_CONSTRAINT",
                    }
                    return 200, {"accounts": [{"id": "account-1", **routing}]}
                is_for_model = path.partition("?")[0].endswith(api.endpoint)
                if is_for_model and headers["authorization"] != f"Bearer {api.account.access}":
                    return 401, {"type": "error", "error": {"type": "authentication_error", "message": "expired"}}
                return None

            api.intercept = intercept
            return api

        yield start


@pytest.fixture
def internet(mock_makers, monkeypatch):
    """As `mock_makers`, with the real agents on PATH."""
    monkeypatch.setenv("PATH", f"{peer('claude').parent}:{os.environ['PATH']}")
    return mock_makers


@pytest.fixture
def run(project):
    require()
    return lambda *arguments: kidglove("run", "--timeout", "80s", *arguments, cwd=project)
